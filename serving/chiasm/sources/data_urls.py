import binascii
from urllib.parse import unquote_to_bytes

from chiasm_engine.errors import InvalidRequestError

_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
# Each call below holds the GIL, so a large file is taken in slices that let other threads run.
_SLICE = 1 << 20


def decode_base64(source: str | memoryview, start: int = 0) -> bytes:
    """Padded or not, wrapped or not, escaped or not, in either alphabet."""
    parts, carried, padded = [], b"", False
    while start < len(source):
        piece = source[start : start + _SLICE]
        text = piece.encode("ascii", "replace") if isinstance(piece, str) else piece.tobytes()
        if (escape := text.find(b"%", _SLICE - 2)) >= 0:
            text = text[:escape]
        start += len(text)
        text = unquote_to_bytes(text).translate(_FROM_URL_SAFE, b" \t\r\n")
        digits = text.rstrip(b"=")
        if b"=" in digits or (padded and digits):
            raise binascii.Error
        padded, digits = padded or digits != text, carried + digits
        whole = len(digits) // 4 * 4
        parts.append(binascii.a2b_base64(digits[:whole], strict_mode=True))
        carried = digits[whole:]
    parts.append(binascii.a2b_base64(carried + b"=" * (-len(carried) % 4), strict_mode=True))
    return b"".join(parts)


def read_data_url(url: str) -> bytes:
    """The media type is ignored: the bytes decide the format."""
    if (comma := url.find(",", 0, 1024)) < 0:
        raise InvalidRequestError("the data URL has no comma before its data")
    if not url[:comma].rstrip().lower().endswith(";base64"):
        return unquote_to_bytes(url[comma + 1 :].encode(errors="replace"))
    try:
        return decode_base64(url, comma + 1)
    except binascii.Error as error:
        raise InvalidRequestError("the data is not valid base64") from error
