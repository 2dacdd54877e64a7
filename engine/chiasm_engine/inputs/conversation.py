"""A conversation as every front hands it over."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

ROLES = ("system", "user", "assistant")


@dataclass(frozen=True)
class Picture:
    source: bytes | str  # the file's bytes, or a URL
    label: str  # where the part stands in the caller's request, for errors


Part = str | Picture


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
