"""The operations that models are written in. Activations are `[tokens, width]` throughout."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from chiasm_engine.shapes import Heads

__all__ = ["Activation", "Heads", "KVCache", "Kernels", "Matrix", "PagedBatch", "Rotation"]


class Activation(enum.Enum):
    IDENTITY = enum.auto()
    GELU_TANH = enum.auto()
    SWIGLU = enum.auto()  # the weight's rows are the gate projection, then the up projection


class Matrix(NamedTuple):
    """A linear layer's parameters, in a layout private to the kernels that packed them."""

    weight: Tensor
    bias: Tensor | None
    outputs: int
    activation: Activation


class KVCache(NamedTuple):
    """One layer's blocks, in a layout private to the kernels that allocated them."""

    keys: Tensor
    values: Tensor


class Rotation(NamedTuple):
    """Rotary angles, `[tokens, head_dim / 2]`. Element i pairs with element i + head_dim / 2."""

    cos: Tensor
    sin: Tensor


class PagedBatch(NamedTuple):
    """Where a step's tokens belong. All int32."""

    slots: Tensor  # [tokens]: block * BLOCK_TOKENS + offset
    query_starts: Tensor  # [sequences + 1]
    context_lengths: Tensor  # [sequences], this step's tokens included
    block_tables: Tensor  # [sequences, most blocks]


class Kernels(ABC):
    """An instance serves one thread at a time."""

    name: str

    @abstractmethod
    def pack(self, weight: Tensor, bias: Tensor | None, activation: Activation) -> Matrix:
        """Copies an `[outputs, inputs]` weight into the layout that `linear` reads."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        """`activation(x @ weight.T + bias) + residual`."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor: ...

    @abstractmethod
    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor: ...

    @abstractmethod
    def new_kv_cache(self, blocks: int, heads: Heads) -> KVCache:
        """Left uninitialised, so that its pages cost nothing until they are used."""

    @abstractmethod
    def paged_attention(
        self, qkv: Tensor, heads: Heads, rotation: Rotation, cache: KVCache, batch: PagedBatch
    ) -> Tensor:
        """Rotates, stores the keys and values, and attends causally. May overwrite `qkv`."""

    @abstractmethod
    def segment_attention(self, qkv: Tensor, heads: Heads, lengths: Sequence[int]) -> Tensor:
        """Unmasked attention within each consecutive run of tokens."""

    @abstractmethod
    def sample(self, logits: Tensor, temperatures: Tensor, noise_keys: Tensor) -> Tensor:
        """Each row's `argmax(logits / temperature + noise(key, token))`.

        Temperature 0 is greedy. A row with a NaN, or whose largest logit is infinite, gives -1.
        """
