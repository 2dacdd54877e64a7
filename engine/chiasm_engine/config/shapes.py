"""Dimensions of images and models, for code that must size things without loading torch."""

from dataclasses import dataclass
from typing import NamedTuple

BLOCK_TOKENS = 16
FLOAT_BYTES = 4
AXES = 3  # of a position: time, row and column


# GPU launches use these two as well, since Triton's own take over 2 µs a call on the host.
def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length() if count else 0


def blocks_for(tokens: int, block_tokens: int = BLOCK_TOKENS) -> int:
    return ceil_div(tokens, block_tokens)


class Size(NamedTuple):
    width: int
    height: int


class Heads(NamedTuple):
    query: int
    kv: int
    dim: int


class LatentShape(NamedTuple):
    """Multi-head latent attention. The heads' `dim` is then the part that is not rotated."""

    rank: int
    rope_dim: int
    value_dim: int


class DeltaShape(NamedTuple):
    """A gated DeltaNet layer. Consecutive value heads share a key head, and its query."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def widths(self) -> list[int]:
        """Of the queries, the keys and the values."""
        return [self.key_heads * self.key_dim] * 2 + [self.value_heads * self.value_dim]

    @property
    def state(self) -> "RecurrentState":
        """The convolution's last inputs, and a matrix for each value head."""
        history = (self.taps - 1) * sum(self.widths)
        matrices = self.value_heads * self.key_dim * self.value_dim
        return RecurrentState(
            self.key_heads, (history // self.key_heads, matrices // self.key_heads)
        )


class Yarn(NamedTuple):
    """Stretches a context: slow rotations get `factor` times slower, and fast ones stay."""

    factor: float
    trained_context: int
    fast_turns: float  # a pair that turns this often in the trained context is left as it is
    slow_turns: float  # one that turns this seldom is slowed in full
    whole_pairs: bool  # the ramp between them starts and ends on a pair
    gain: float  # of queries and keys


class Routing(NamedTuple):
    active: int  # experts for each token
    sigmoid: bool  # or else softmax
    normalise: bool  # the chosen experts' weights, to a sum of 1
    scale: float


class ExpertsShape(NamedTuple):
    first_layer: int  # those before it are dense
    total: int
    width: int
    shared_width: int
    routing: Routing
    choice_bias: bool


class PagedKV(NamedTuple):
    heads: Heads
    window: int = 0  # if set, a token sees only that many, itself included


class LatentKV(NamedTuple):
    width: int  # of the latent and its rotary key together


class SharedKV(NamedTuple):
    layer: int  # the earlier one whose keys and values this one reads


class RecurrentState(NamedTuple):
    """A sequence keeps it in place of keys and values. Ranks divide its heads."""

    heads: int
    head_sizes: tuple[int, ...]  # each head's fp32 numbers, in each of the state's tensors


LayerState = PagedKV | LatentKV | SharedKV | RecurrentState


@dataclass(frozen=True)
class LanguageShape:
    states: tuple[LayerState, ...]  # what each layer keeps between steps
    width: int
    mlp_width: int
    heads: Heads
    vocabulary: int
    context: int
    norm_epsilon: float
    rope_theta: float
    tied_head: bool
    rope_sections: tuple[int, ...] | None = None  # M-RoPE: runs of pairs, by axis in turn
    yarn: Yarn | None = None
    experts: ExpertsShape | None = None
    embeddings_per_token: int = 1  # more if the encoder also feeds later layers
    per_layer_width: int = 0  # of a second table of embeddings, for all layers together
    # If set, a chunk's tokens see ahead within it, and no chunk has more than this many.
    whole_chunk_tokens: int = 0
    extra_weights: int = 0  # in the layers' matrices, beyond what the sizes above imply

    @property
    def layers(self) -> int:
        return len(self.states)

    @property
    def embedding_width(self) -> int:
        """Of the encoder's rows."""
        return self.width * self.embeddings_per_token

    @property
    def sliding_window(self) -> int:
        return max((state.window for state in self.states if isinstance(state, PagedKV)), default=0)

    @property
    def layer_weights(self) -> int:
        """About how many numbers the layers' matrices hold."""
        attention = 2 * (self.heads.query + self.heads.kv) * self.heads.dim
        mlp_widths = self.layers * self.mlp_width
        if experts := self.experts:
            sparse_width = experts.total * experts.width + experts.shared_width
            mlp_widths += (self.layers - experts.first_layer) * (sparse_width - self.mlp_width)
        return self.width * (self.layers * attention + 3 * mlp_widths) + self.extra_weights
