import os
import stat
from pathlib import Path
from urllib.parse import unquote, urlsplit

from chiasm_engine.errors import InvalidRequestError

_FLAG = "--allowed-local-media-path"


def find_file(url: str, allowed: Path | None) -> tuple[Path, int]:
    """The file and its size. A refusal does not tell what exists outside the allowed folder."""
    if allowed is None:
        raise InvalidRequestError(f"this server reads no local files ({_FLAG})")
    try:
        parts = urlsplit(url)
        path = Path(os.path.realpath(unquote(parts.path)))
        if parts.netloc not in ("", "localhost") or not path.is_relative_to(allowed):
            raise InvalidRequestError(f"the file is outside the allowed folder ({_FLAG})")
        status = path.stat()
    except (OSError, ValueError) as error:
        raise InvalidRequestError("the file does not exist, or cannot be read") from error
    if not stat.S_ISREG(status.st_mode):
        raise InvalidRequestError("the path is not that of a plain file")
    return path, status.st_size


def read_file(path: Path, size: int) -> bytes:
    try:
        # The flags matter only if a link or a pipe has taken the file's place since it was found.
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            return file.read(size) or b""
    except OSError as error:
        raise InvalidRequestError("the file cannot be read") from error
