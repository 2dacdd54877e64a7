"""What a model family provides. Only `build_tower` may import torch: the router has none."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from PIL.Image import Image
from tokenizers.pre_tokenizers import PreTokenizer

from chiasm_engine.checkpoint import Checkpoint
from chiasm_engine.protocol import Pixels
from chiasm_engine.shapes import DecoderShape, Size

if TYPE_CHECKING:
    from torch import Tensor

    from chiasm_engine.layers.builder import LayerBuilder


class Layout(NamedTuple):
    """How one item enters the prompt, decided from its header alone."""

    text: str  # replaces the item's placeholder, and holds one placeholder for each embedding
    chunk_tokens: Sequence[int]
    processed_size: Size
    recipe: bytes  # all that `cut_pixels` and the tower need; it enters the cache key


class ChunkInput(NamedTuple):
    pixels: Pixels
    recipe: bytes
    chunk: int


class Tower(Protocol):
    patch_size: int

    def __call__(self, chunks: Sequence[ChunkInput]) -> Sequence["Tensor"]:
        """Each chunk's embeddings, `[tokens, width]`."""


class Family(ABC):
    image_placeholder: ClassVar[str]
    # Special tokens that are part of the language: allowed in prompts and kept in answers.
    grounding_tokens: ClassVar[tuple[str, ...]] = ()

    vision_prefixes: ClassVar[tuple[str, ...]]
    decoder_name: ClassVar[str]
    head_name: ClassVar[str] = "lm_head"

    decoder_shape: DecoderShape
    # Set where transformers splits text otherwise than the checkpoint's tokenizer.json says.
    pre_tokenizer: PreTokenizer | None = None

    @abstractmethod
    def __init__(self, checkpoint: Checkpoint) -> None: ...

    @abstractmethod
    def check_options(self, options: Mapping[str, Any]) -> None:
        """Raises InvalidRequestError for a processor option that would not be obeyed."""

    @abstractmethod
    def plan_picture(self, size: Size, options: Mapping[str, Any]) -> Layout: ...

    @staticmethod
    @abstractmethod
    def cut_pixels(picture: Image, recipe: bytes, chunks: range) -> Iterator[Pixels]:
        """Each chunk's pixels, from the upright RGB picture. Runs in a decoder process."""

    @abstractmethod
    def build_tower(self, build: "LayerBuilder") -> Tower: ...
