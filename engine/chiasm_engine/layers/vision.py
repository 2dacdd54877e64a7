"""The parts that vision towers have in common."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from chiasm_engine.kernels.interface import Heads, Kernels
from chiasm_engine.layers.builder import Linear, Norm
from chiasm_engine.protocol import Pixels


class Normaliser:
    """Turns 8-bit RGB into the tower's input, by a table with the reference's own rounding."""

    def __init__(self, scale: float, mean: Sequence[float], std: Sequence[float]) -> None:
        levels = (torch.arange(256, dtype=torch.float64) * scale).float()
        self._tables = ((levels - torch.tensor(mean)[:, None]) / torch.tensor(std)[:, None]).numpy()

    def __call__(self, pixels: Pixels) -> Tensor:
        """`[..., height, width, 3]` becomes `[3, ..., height, width]`."""
        out = torch.empty(3, *pixels.shape[:-1])
        for channel, table in enumerate(self._tables):
            table.take(pixels[..., channel], out=out[channel].numpy(), mode="wrap")
        return out


def patchify(tiles: Tensor, patch: int) -> Tensor:
    """`[3, tiles, height, width]` becomes `[tiles * rows * columns, 3 * patch * patch]`.

    As in a strided convolution, pixels past the last whole patch are left out.
    """
    patches = tiles.unfold(2, patch, patch).unfold(3, patch, patch)
    return patches.permute(1, 2, 3, 0, 4, 5).reshape(-1, 3 * patch * patch).contiguous()


@dataclass(frozen=True)
class VisionBlock:
    """A pre-norm transformer block. Families differ in its parts and in their names."""

    kernels: Kernels
    heads: Heads
    attention_norm: Norm
    qkv: Linear
    attention_out: Linear
    mlp_norm: Norm
    mlp_up: Linear
    mlp_down: Linear

    def __call__(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        qkv = self.qkv(self.attention_norm(x))
        x = self.attention_out(self.kernels.segment_attention(qkv, self.heads, lengths), residual=x)
        return self.mlp_down(self.mlp_up(self.mlp_norm(x)), residual=x)
