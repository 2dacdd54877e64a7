"""Both generations' encoders. 2.5 differs in its blocks, and in attending mostly within windows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from chiasm_engine.config.shapes import Heads, ceil_div
from chiasm_engine.kernels.interface import Rotation, Segments
from chiasm_engine.kernels.matrix import Activation
from chiasm_engine.kernels.transfers import to_device
from chiasm_engine.layers.builder import LayerBuilder
from chiasm_engine.layers.rotary import Rotary
from chiasm_engine.layers.vision import (
    NORM_EPSILON,
    PatchEmbedding,
    StagedTower,
    TowerInput,
    VisionBlock,
    fused_qkv_block,
    joined_and_padded,
)
from chiasm_engine.models.qwen_vl.config import (
    ROPE_THETA,
    ProcessorConfig,
    Qwen2Vision,
    Qwen25Vision,
    VisionConfig,
)
from chiasm_engine.protocol.media import Pixels

_LEAST_BUCKET_TOKENS = 32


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
    across = ceil_div(columns, window)
    windows = (
        torch.arange(rows)[:, None] // window * across + torch.arange(columns) // window
    ).flatten()
    return windows.argsort(stable=True), windows.bincount()


class PatchGridTower(StagedTower):
    """Takes each chunk at its own size, and makes a token of each square of patches."""

    _window = 1 << 30  # its side in tokens

    def __init__(
        self,
        build: LayerBuilder,
        config: VisionConfig,
        pixels: ProcessorConfig,
        width: int,
        *,
        patch_bias: bool = False,
        rope_theta: float = ROPE_THETA,
    ) -> None:
        self.patch_size = patch = config.patch_size
        self.kernels, self._config = build.kernels, config
        self._per_token = config.spatial_merge_size**2
        self.least_bucket = _LEAST_BUCKET_TOKENS * self._per_token
        kernel = (width, 3, config.temporal_patch_size, patch, patch)
        weight = build.convolution("patch_embed.proj", *kernel)
        bias = build.floats("patch_embed.proj.bias", width) if patch_bias else None
        product = build.linear_of(weight, bias)
        self.embed = PatchEmbedding(build.kernels, product, *pixels.normalisation)
        self._rotary = Rotary(width // config.num_heads // 2, rope_theta, build.kernels.device)

    def patches(self, pixels: Pixels) -> Tensor:
        """`[rows, columns, patches in a token, 3, values]` of uint8, a token at each place."""
        config = self._config
        frames = to_device(torch.from_numpy(pixels), self.kernels.staging_device)
        merge, patch, times = (
            config.spatial_merge_size,
            config.patch_size,
            config.temporal_patch_size,
        )
        rows, columns = (side // config.token_side for side in pixels.shape[1:3])
        out = frames.new_empty(rows, columns, merge, merge, 3, times, patch, patch)
        for time, frame in enumerate(frames):
            squares = frame.view(rows, merge, patch, columns, merge, patch, 3)
            out[:, :, :, :, :, time] = squares.permute(0, 3, 1, 4, 6, 2, 5)
        for time in range(len(frames), times):  # an image, or a video's odd last frame
            out[:, :, :, :, :, time] = out[:, :, :, :, :, time - 1]
        return out.view(rows, columns, merge**2, 3, -1)

    def count_patches(self, chunk: TowerInput) -> int:
        return int(chunk.pixels.shape[1] * chunk.pixels.shape[2]) // self.patch_size**2

    def _order(self, chunk: TowerInput) -> tuple[Tensor, Tensor]:
        rows, columns = (side // self._config.token_side for side in chunk.pixels.shape[1:3])
        return window_order(rows, columns, self._window)

    def stage(
        self, chunks: Sequence[TowerInput], patches: int
    ) -> tuple[Tensor, Tensor, Tensor | Segments, Segments]:
        """Pixels, each patch's row and column, and the runs of whole chunks and of windows."""
        config, kernels, merge = self._config, self.kernels, self._config.spatial_merge_size
        within = torch.cartesian_prod(torch.arange(merge), torch.arange(merge))
        pixels, places, windows = [], [], []
        for chunk in chunks:
            grid, (order, counts) = self.patches(chunk.pixels), self._order(chunk)
            by_token = grid.flatten(0, 1)
            if len(counts) > 1:
                by_token = by_token.index_select(0, to_device(order, by_token.device))
            pixels.append(by_token.flatten(0, 1))
            tokens = torch.stack([order // grid.shape[1], order % grid.shape[1]], dim=1)
            places.append((tokens[:, None] * merge + within).flatten(0, 1).int())
            windows += (counts * self._per_token).tolist()
        values, device = config.temporal_patch_size * config.patch_size**2, kernels.device
        return (
            to_device(joined_and_padded(pixels, (patches, 3, values), torch.uint8), device),
            to_device(joined_and_padded(places, (patches, 2), torch.int32), device),
            kernels.segments(list(map(len, pixels)), patches),
            kernels.segments(windows, patches),
        )

    def _rotation(self, places: Tensor) -> Rotation:
        angles = self._rotary(places.view(-1, 1))  # half by row, half by column
        return Rotation(*(half.view(len(places), -1) for half in angles))

    def finish(self, tokens: Tensor, chunks: Sequence[TowerInput]) -> Sequence[Tensor]:
        orders = [self._order(chunk)[0] for chunk in chunks]
        counts = list(map(len, orders))
        parts = tokens[: sum(counts)].split_with_sizes(counts)
        places = [to_device(order.argsort(), tokens.device) for order in orders]
        return [part[place] for part, place in zip(parts, places, strict=True)]


class QwenTower(PatchGridTower):
    def __init__(
        self,
        build: LayerBuilder,
        config: Qwen2Vision | Qwen25Vision,
        pixels: ProcessorConfig,
        out_width: int,
    ) -> None:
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
            self._windowed = set()
        super().__init__(build, config, pixels, width)
        merged = width * config.spatial_merge_size**2
        self._merge_up = build.linear(
            {"merger.mlp.0": merged}, merged, bias=True, activation=Activation.GELU
        )
        self._merge_down = build.linear({"merger.mlp.2": out_width}, merged, bias=True)

    def compute(
        self, pixels: Tensor, places: Tensor, wholes: Segments, windows: Segments
    ) -> Tensor:
        x, rotation = self.embed(pixels), self._rotation(places)
        for index, block in enumerate(self._blocks):
            x = block(x, windows if index in self._windowed else wholes, rotation)
        return self._merge_down(self._merge_up(self._norm(x).view(len(x) // self._per_token, -1)))
