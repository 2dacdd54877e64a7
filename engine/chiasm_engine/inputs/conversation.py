"""A conversation as every front hands it over."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from chiasm_engine.errors import InvalidRequestError

ROLES = ("system", "user", "assistant")
# Messages and parts together. Fronts check it before they convert anything.
MOST_PARTS = 20_000

Source = bytes | str  # a file's bytes, or a URL


@dataclass(frozen=True)
class MediaPart:
    """Its pixel limits bound the area at which the model sees each picture, page or frame."""

    _: KW_ONLY
    label: str = "the part"  # where it stands in the caller's request, for errors
    detail: str | None = None  # "low" is short for a small `max_pixels`
    min_pixels: int | None = None
    max_pixels: int | None = None


@dataclass(frozen=True)
class Picture(MediaPart):
    source: Source


@dataclass(frozen=True)
class Clip(MediaPart):
    source: Source | list[Source]  # a list is of frames, `fps` to the second
    fps: float | None = None
    max_frames: int | None = None


@dataclass(frozen=True)
class Document(MediaPart):
    source: Source
    pages: str | None = None  # such as "1-3,7,9-"
    dpi: float | None = None


Media = Picture | Clip | Document
Part = str | Media


def check_part_count(count: int) -> None:
    if count > MOST_PARTS:
        raise InvalidRequestError(f"messages: at most {MOST_PARTS} messages and parts are allowed")


@dataclass(frozen=True)
class Message:
    role: str
    parts: Sequence[Part]


@dataclass(frozen=True)
class ChatRequest:
    messages: Sequence[Message]
    sampling: Mapping[str, Any] = field(default_factory=dict)  # fields of `Sampling`
    processor_options: Mapping[str, Any] = field(default_factory=dict)
    cache_salt: str = ""
