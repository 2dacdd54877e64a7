"""The operations that models are written in. Activations are `[tokens, width]` throughout."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from chiasm_engine.shapes import BLOCK_TOKENS, Heads, Routing

KVCache = tuple[Tensor, ...]  # one layer's blocks, in a layout private to the kernels


class Activation(enum.Enum):
    """The values are those of chiasm.h."""

    IDENTITY = 0
    GELU_TANH = 1
    SWIGLU = 2  # the weight's rows are the gate projection, then the up projection
    GELU = 3
    QUICK_GELU = 4


class Matrix(NamedTuple):
    """One or more groups of weights, in a layout private to the kernels that packed them."""

    weight: Tensor
    bias: Tensor | None
    outputs: int  # of each group
    activation: Activation


class LatentInputs(NamedTuple):
    queries: Tensor  # [tokens, heads * rank], already multiplied into the latent's space
    rope_queries: Tensor  # [tokens, heads * rope_dim]
    latents: Tensor  # [tokens, rank]
    rope_keys: Tensor  # [tokens, rope_dim], shared by all heads


class Routes(NamedTuple):
    chosen: Tensor  # [tokens, active], int32, best first
    weights: Tensor  # [tokens, active]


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
    def pack_groups(self, weights: Iterable[Tensor], count: int, activation: Activation) -> Matrix:
        """The same for `count` weights of one shape, taken one at a time."""

    @abstractmethod
    def weight_rows(self, matrix: Matrix, rows: Tensor) -> Tensor:
        """Reads a packed weight back, so that a tied head can be the embedding table too."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        """`activation(x @ weight.T + bias) + residual`.

        With several groups, each takes its own stretch of the inputs and of the outputs.
        """

    @abstractmethod
    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> Routes:
        """Chooses experts by score plus `bias`, and weighs them by score alone."""

    @abstractmethod
    def experts(
        self, x: Tensor, routes: Routes, up: Matrix, down: Matrix, residual: Tensor
    ) -> Tensor:
        """`residual` plus the weighted sum of `down(up(x))` over each token's experts."""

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
    def segment_attention(
        self, qkv: Tensor, heads: Heads, lengths: Sequence[int], rotation: Rotation | None = None
    ) -> Tensor:
        """Unmasked attention within each consecutive run of tokens. May overwrite `qkv`."""

    def new_latent_cache(self, blocks: int, width: int) -> KVCache:
        return (torch.empty(blocks, BLOCK_TOKENS, width),)

    @abstractmethod
    def latent_attention(
        self,
        inputs: LatentInputs,
        scale: float,
        rotation: Rotation,
        cache: KVCache,
        batch: PagedBatch,
    ) -> Tensor:
        """As `paged_attention`, but each head gets a mixture of the latents."""

    @abstractmethod
    def sample(self, logits: Tensor, temperatures: Tensor, noise_keys: Tensor) -> Tensor:
        """Each row's `argmax(logits / temperature + noise(key, token))`.

        Temperature 0 is greedy. A row with a NaN, or whose largest logit is infinite, gives -1.
        """
