"""A job's rows, from a JSON Lines file in OpenAI's batch format or from a folder of media."""

import base64
import codecs
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from chiasm.client.media import Image, Video, by_content
from chiasm_engine.errors import ChiasmError, InvalidRequestError
from chiasm_engine.validation import explain

ID_PREFIX = "batch_req_"

_CHAT = "/v1/chat/completions"
_MEDIA_SUFFIXES = frozenset(
    [
        ".jpg",
        ".jpeg",
        ".jfif",
        ".png",
        ".webp",
        ".gif",
        ".tif",
        ".tiff",
        ".bmp",
        ".avif",
        ".heic",
        ".heif",
        ".pdf",
        ".mp4",
        ".m4v",
        ".mov",
        ".webm",
        ".mkv",
        ".ts",
    ]
)
_ENCODINGS = (
    *((mark, "utf-32") for mark in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)),
    *((mark, "utf-16") for mark in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)),
    (b"", "utf-8"),
)


class Row(NamedTuple):
    id: str  # a digest of what is asked, so that a rerun knows its own results
    custom_id: str | None  # None for a line that cannot be read
    path: str
    body: Callable[[], bytes]  # raises InvalidRequestError


class _Line(msgspec.Struct, forbid_unknown_fields=True):
    custom_id: str
    body: msgspec.Raw
    url: str = _CHAT
    method: Literal["POST"] = "POST"


def _id(*facts: Any) -> str:
    return ID_PREFIX + hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:32]


def _refuse(cause: str) -> bytes:
    raise InvalidRequestError(cause)


def _numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    number = 0
    try:
        with path.open("rb") as raw:
            start = raw.read(4)
        encoding = next(name for mark, name in _ENCODINGS if start.startswith(mark))
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(file, start=1):
                # Joining files leaves their byte-order marks at the starts of lines.
                if text := line.lstrip("\ufeff").strip():
                    yield number, text
    except OSError as error:
        raise ChiasmError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise ChiasmError(f"{path}, after line {number}: it is not {encoding} text") from error


def file_rows(path: Path) -> Iterator[Row]:
    first_lines: dict[str, int] = {}
    for number, text in _numbered_lines(path):
        try:
            line = msgspec.json.decode(text.encode(), type=_Line)
        except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
            is_json = isinstance(error, msgspec.MsgspecError)
            cause = explain(error) if is_json else "it is not UTF-8, or is nested too deeply"  # type: ignore[arg-type]
            message = f"line {number}: {cause}"
            yield Row(_id(message), None, "", partial(_refuse, message))
            continue
        if (first := first_lines.setdefault(line.custom_id, number)) != number:
            raise ChiasmError(f"{path}, line {number}: its custom_id is already on line {first}")
        body = bytes(line.body)
        meaning = msgspec.Raw(msgspec.json.format(body, indent=-1))
        yield Row(
            _id(line.custom_id, line.url, meaning), line.custom_id, line.url, partial(bytes, body)
        )


def _about(file: Path, prompt: str, options: Mapping[str, Any]) -> bytes:
    media = by_content(file)
    assert isinstance(media.source, bytes)
    url = "data:;base64," + base64.b64encode(media.source).decode()
    kind = {Image: "image_url", Video: "video_url"}.get(type(media), "file")
    part = {"type": kind, kind: {"file_data" if kind == "file" else "url": url}}
    message = {"role": "user", "content": [part, {"type": "text", "text": prompt}]}
    return msgspec.json.encode({**options, "messages": [message]})


def folder_rows(folder: Path, prompt: str, options: Mapping[str, Any]) -> Iterator[Row]:
    """Every media file below it, under its relative path. Hidden files and folders are left."""
    for file in sorted(folder.rglob("*")):
        relative = file.relative_to(folder)
        is_hidden = any(name.startswith(".") for name in relative.parts)
        if file.suffix.lower() in _MEDIA_SUFFIXES and not is_hidden and not file.is_dir():
            name = os.fsencode(relative).decode(errors="backslashreplace")
            yield Row(
                _id(name, prompt, options), name, _CHAT, partial(_about, file, prompt, options)
            )
