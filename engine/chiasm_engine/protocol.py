"""What the router, the language replicas and the encoders say to each other."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Literal, NamedTuple

import numpy as np
import numpy.typing as npt
from msgspec import Struct

from chiasm_engine.sampling import Sampling
from chiasm_engine.shapes import Size

Pixels = npt.NDArray[np.uint8]  # one chunk's input: [tiles or frames, height, width, 3]
Embeddings = npt.NDArray[np.float32]  # [tokens, embedding width]
FinishReason = Literal["stop", "length"]


class WholePicture(Struct, frozen=True, tag=True):
    pass


class PdfPage(Struct, frozen=True, tag=True):
    index: int
    dpi: float


class ClipFrames(Struct, frozen=True, tag=True):
    size: Size  # upright, in square pixels
    # For each frame: the packet at which decoding can start, and the frame's timestamp.
    frames: tuple[tuple[int, int], ...]
    pixel_limit: int  # a stream may change its size midway


class ListedFrames(Struct, frozen=True, tag=True):
    """The bytes are a MessagePack list of pictures."""

    indices: tuple[int, ...]


# Which of a file's pictures make up an item.
Selection = WholePicture | PdfPage | ClipFrames | ListedFrames


class Chunk(Struct, frozen=True, array_like=True):
    """Prompt positions whose embeddings the encoder can compute without the rest of the item."""

    start: int
    end: int

    @property
    def tokens(self) -> int:
        return self.end - self.start


class Grid(Struct, frozen=True, array_like=True):
    """Where an item's tokens lie, for M-RoPE: each chunk is `rows` by `columns` at one time."""

    rows: int
    columns: int
    times: tuple[int, ...]


class MediaItem(Struct, frozen=True):
    key: bytes  # covers the bytes, the selection, the recipe, the model and the caller's salt
    label: str  # names the part in errors
    recipe: bytes  # the family's own record of every effective option
    chunks: tuple[Chunk, ...]
    selection: Selection = WholePicture()
    grid: Grid | None = None


class GenerationRequest(Struct, frozen=True):
    fingerprint: str
    prompt_ids: list[int]
    media: tuple[MediaItem, ...]
    sampling: Sampling
    cache_salt: str = ""
    generated_ids: tuple[int, ...] = ()  # already sent, when a stream resumes
    grammar: str = ""  # for llguidance; the answer must match it


class Token(Struct, frozen=True, array_like=True):
    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()


class PrefillReport(Struct):
    """What it took to reach the first token. The stages overlap."""

    cached_tokens: int = 0
    decode_seconds: float = 0.0
    encode_seconds: float = 0.0
    queue_seconds: float = 0.0
    prefill_seconds: float = 0.0


class Output(Struct, omit_defaults=True):
    tokens: list[Token]
    finish_reason: FinishReason | None = None
    report: PrefillReport | None = None  # with the first token


class EncodedChunk(NamedTuple):
    chunk: int
    embeddings: Embeddings
    decode_seconds: float = 0.0
    encode_seconds: float = 0.0


# Gives an item's bytes. It is not called when a cache makes them unnecessary.
ReadMedia = Callable[[], Awaitable[bytes]]
# Streams a run of chunks of the request's item with that index, in order.
PullChunks = Callable[[int, range], AsyncGenerator[EncodedChunk, None]]
