"""Dimensions of pictures and models, for code that must size things without loading torch."""

from dataclasses import dataclass
from typing import NamedTuple

BLOCK_TOKENS = 16
FLOAT_BYTES = 4


def blocks_for(tokens: int, block_tokens: int = BLOCK_TOKENS) -> int:
    return -(-tokens // block_tokens)


class Size(NamedTuple):
    width: int
    height: int


class Heads(NamedTuple):
    query: int
    kv: int
    dim: int


@dataclass(frozen=True)
class DecoderShape:
    layers: int
    width: int
    mlp_width: int
    heads: Heads
    vocabulary: int
    context: int
    norm_epsilon: float
    rope_theta: float
    tied_head: bool

    @property
    def kv_bytes_per_token(self) -> int:
        return self.layers * 2 * self.heads.kv * self.heads.dim * FLOAT_BYTES
