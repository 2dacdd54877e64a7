"""Gets the bytes that a media part refers to."""

import binascii
from urllib.parse import unquote_to_bytes

from chiasm_engine.errors import InvalidRequestError

_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def decode_base64(text: bytes) -> bytes:
    """Padded or not, wrapped or not, in either alphabet."""
    digits = text.translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error as error:
        raise InvalidRequestError("the data is not valid base64") from error


def read_source(source: bytes | str) -> bytes:
    if isinstance(source, bytes):
        return source
    header, comma, body = source.lstrip().partition(",")
    if not comma or header[:5].lower() != "data:":
        raise InvalidRequestError("only data URLs are supported")
    # The media type is ignored: the bytes decide the format.
    data = unquote_to_bytes(body.encode(errors="replace"))
    return decode_base64(data) if header.rstrip().lower().endswith(";base64") else data
