"""Both generations' towers. 2.5 differs in its blocks, and in attending mostly within windows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from chiasm_engine.kernels.interface import Activation, Rotation
from chiasm_engine.layers.builder import LayerBuilder
from chiasm_engine.layers.rotary import Rotary
from chiasm_engine.layers.vision import NORM_EPSILON, PatchEmbedding, VisionBlock, fused_qkv_block
from chiasm_engine.models.family import ChunkInput
from chiasm_engine.models.qwen_vl.config import ProcessorConfig, Qwen2Vision, Qwen25Vision
from chiasm_engine.protocol import Pixels
from chiasm_engine.shapes import Heads

_ROPE_THETA = 10000.0


def _gated_block(build: LayerBuilder, config: Qwen25Vision) -> VisionBlock:
    width, inner, heads = config.hidden_size, config.intermediate_size, config.num_heads
    gated = {"mlp.gate_proj": inner, "mlp.up_proj": inner}
    return VisionBlock(
        build.kernels,
        Heads(heads, heads, width // heads),
        build.rms_norm("norm1", width, NORM_EPSILON),
        build.linear({"attn.qkv": 3 * width}, width, bias=True),
        build.linear({"attn.proj": width}, width, bias=True),
        build.rms_norm("norm2", width, NORM_EPSILON),
        build.linear(gated, width, bias=True, activation=Activation.SWIGLU),
        build.linear({"mlp.down_proj": width}, inner, bias=True),
    )


def window_order(rows: int, columns: int, window: int) -> tuple[Tensor, Tensor]:
    """A grid's tokens listed window by window, and the number in each window."""
    across = -(-columns // window)
    windows = (
        torch.arange(rows)[:, None] // window * across + torch.arange(columns) // window
    ).flatten()
    return windows.argsort(stable=True), windows.bincount()


class QwenTower:
    def __init__(
        self,
        build: LayerBuilder,
        config: Qwen2Vision | Qwen25Vision,
        pixels: ProcessorConfig,
        out_width: int,
    ) -> None:
        self.patch_size = patch = config.patch_size
        self._config = config
        blocks = [build.at(f"blocks.{i}") for i in range(config.depth)]
        if isinstance(config, Qwen25Vision):
            width = config.hidden_size
            self._blocks = [_gated_block(block, config) for block in blocks]
            self._norm = build.rms_norm("merger.ln_q", width, NORM_EPSILON)
            self._windowed = set(range(config.depth)) - set(config.fullatt_block_indexes)
            self._window = max(1, config.window_size // config.token_side)
        else:
            width = config.embed_dim
            sizes = (width, config.num_heads, int(width * config.mlp_ratio))
            self._blocks = [fused_qkv_block(b, *sizes, Activation.QUICK_GELU) for b in blocks]
            self._norm = build.layer_norm("merger.ln_q", width, NORM_EPSILON)
            self._windowed, self._window = set(), 1 << 30

        kernel = (width, 3, config.temporal_patch_size, patch, patch)
        product = build.linear_of(build.matrix("patch_embed.proj.weight", *kernel).flatten(1))
        self.embed = PatchEmbedding(product, *pixels.normalisation)
        self._rotary = Rotary(width // config.num_heads // 2, _ROPE_THETA)
        merged = width * config.spatial_merge_size**2
        self._merge_up = build.linear(
            {"merger.mlp.0": merged}, merged, bias=True, activation=Activation.GELU
        )
        self._merge_down = build.linear({"merger.mlp.2": out_width}, merged, bias=True)

    def patches(self, pixels: Pixels) -> Tensor:
        """`[rows, columns, patches in a token, 3, values]` of uint8, a token at each place."""
        config, frames = self._config, torch.from_numpy(pixels)
        merge, patch, times = (
            config.spatial_merge_size,
            config.patch_size,
            config.temporal_patch_size,
        )
        rows, columns = (side // config.token_side for side in pixels.shape[1:3])
        out = torch.empty(rows, columns, merge, merge, 3, times, patch, patch, dtype=torch.uint8)
        for time in range(times):
            frame = frames[min(time, len(frames) - 1)].view(
                rows, merge, patch, columns, merge, patch, 3
            )
            out[:, :, :, :, :, time] = frame.permute(0, 3, 1, 4, 6, 2, 5)
        return out.view(rows, columns, merge**2, 3, -1)

    def _rotation(self, places: Tensor) -> Rotation:
        """From each token's row and column to its patches' angles: half by row, half by column."""
        merge = self._config.spatial_merge_size
        within = torch.cartesian_prod(torch.arange(merge), torch.arange(merge))
        cos, sin = self._rotary((places[:, None] * merge + within).view(-1, 1))
        return Rotation(*(x.view(-1, 2 * self._rotary.pairs) for x in (cos, sin)))

    def __call__(self, chunks: Sequence[ChunkInput]) -> Sequence[Tensor]:
        per_token = self._config.spatial_merge_size**2
        inputs, places, orders, windows = [], [], [], []
        for chunk in chunks:
            patches = self.patches(chunk.pixels)
            rows, columns = patches.shape[:2]
            order, counts = window_order(rows, columns, self._window)
            inputs.append(self.embed(patches.flatten(0, 1)[order].flatten(0, 1)))
            places.append(torch.stack([order // columns, order % columns], dim=1))
            orders.append(order)
            windows += (counts * per_token).tolist()

        x, rotation = torch.cat(inputs), self._rotation(torch.cat(places))
        del inputs
        wholes = [len(order) * per_token for order in orders]
        for index, block in enumerate(self._blocks):
            x = block(x, windows if index in self._windowed else wholes, rotation)
        tokens = self._merge_down(self._merge_up(self._norm(x).view(len(x) // per_token, -1)))
        by_chunk = tokens.split_with_sizes([len(order) for order in orders])
        return [part[order.argsort()] for part, order in zip(by_chunk, orders, strict=True)]
