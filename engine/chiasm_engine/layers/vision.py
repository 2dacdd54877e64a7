"""The parts that vision towers have in common."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from chiasm_engine.kernels.interface import Activation, Kernels, Rotation
from chiasm_engine.layers.builder import LayerBuilder, Linear, Norm
from chiasm_engine.protocol import Pixels
from chiasm_engine.shapes import Heads

NORM_EPSILON = 1e-6
_MLP_ROWS = 1024


class PatchEmbedding:
    """Normalises 8-bit patches and applies the convolution, which is a plain product here."""

    def __init__(
        self, product: Linear, scale: float, mean: Sequence[float], std: Sequence[float]
    ) -> None:
        self._product = product
        self._gain = scale / torch.tensor(std)[:, None]
        self._offset = -torch.tensor(mean)[:, None] / torch.tensor(std)[:, None]

    def normalise(self, patches: Tensor) -> Tensor:
        """`[patches, 3, values]` of uint8 becomes `[patches, 3 * values]`."""
        return patches.float().mul_(self._gain).add_(self._offset).flatten(1)

    def __call__(self, patches: Tensor, positions: Tensor | None = None) -> Tensor:
        return self._product(self.normalise(patches), residual=positions)


def tile_patches(tiles: Sequence[Pixels], patch: int) -> Tensor:
    """`[tiles * rows * columns, 3, patch * patch]`. Pixels past the last whole patch are left."""
    squares = (
        torch.from_numpy(np.concatenate(tiles)).unfold(1, patch, patch).unfold(2, patch, patch)
    )
    return squares.contiguous().view(-1, 3, patch * patch)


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

    def __call__(
        self, x: Tensor, lengths: Sequence[int], rotation: Rotation | None = None
    ) -> Tensor:
        mixed = self.kernels.segment_attention(
            self.qkv(self.attention_norm(x)), self.heads, lengths, rotation
        )
        x = self.attention_out(mixed, residual=x)
        # In slices, because the inner activations are the tower's largest tensor by far.
        for rows in x.split(_MLP_ROWS):  # type: ignore[no-untyped-call]
            rows.copy_(self.mlp_down(self.mlp_up(self.mlp_norm(rows)), residual=rows))
        return x


def fused_qkv_block(
    build: LayerBuilder, width: int, heads: int, inner: int, activation: Activation
) -> VisionBlock:
    """A block under timm's names, which Qwen2-VL and DeepSeek-VL2 both use."""
    return VisionBlock(
        build.kernels,
        Heads(heads, heads, width // heads),
        build.layer_norm("norm1", width, NORM_EPSILON),
        build.linear({"attn.qkv": 3 * width}, width, bias=True),
        build.linear({"attn.proj": width}, width, bias=True),
        build.layer_norm("norm2", width, NORM_EPSILON),
        build.linear({"mlp.fc1": inner}, width, bias=True, activation=activation),
        build.linear({"mlp.fc2": width}, inner, bias=True),
    )
