from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from chiasm_engine.kernels.interface import Activation
from chiasm_engine.layers.builder import LayerBuilder
from chiasm_engine.layers.vision import NORM_EPSILON, PatchEmbedding, fused_qkv_block, tile_patches
from chiasm_engine.models.deepseek_vl2.config import Config, ProcessorConfig
from chiasm_engine.models.family import ChunkInput


class DeepseekTower:
    def __init__(self, build: LayerBuilder, config: Config, pixels: ProcessorConfig) -> None:
        vision, tower = config.vision_config, build.at("vision")
        width, patch, out_width = (
            vision.width,
            vision.patch_size,
            config.language_config.hidden_size,
        )
        self.patch_size = patch
        self._side, self._token_side = vision.image_size // patch, config.tile_side
        self._merge = config.projector_config.downsample_ratio
        build.weights.skip("vision.attn_pool.")

        product = build.linear_of(
            tower.matrix("patch_embed.proj.weight", width, 3, patch, patch).flatten(1),
            tower.floats("patch_embed.proj.bias", width),
        )
        self._embed = PatchEmbedding(product, *pixels.normalisation)
        self._positions = tower.floats("pos_embed", 1, self._side**2, width)[0]
        sizes = (width, vision.heads, int(width * vision.mlp_ratio), Activation.GELU_TANH)
        self._blocks = [
            fused_qkv_block(tower.at(f"blocks.{i}"), *sizes) for i in range(vision.layers)
        ]
        self._norm = tower.layer_norm("norm", width, NORM_EPSILON)

        inner, projector = (
            out_width * config.projector_config.mlp_ratio,
            build.at("projector.layers"),
        )
        self._project_up = projector.linear(
            {"0": inner}, width * self._merge**2, bias=True, activation=Activation.GELU
        )
        self._project_down = projector.linear({"2": out_width}, inner, bias=True)
        self._newline = build.floats("image_newline", out_width)
        self._separator = build.floats("view_seperator", out_width)  # so spelled

    def __call__(self, chunks: Sequence[ChunkInput]) -> Sequence[Tensor]:
        counts = [len(chunk.pixels) for chunk in chunks]
        tiles, side, merge = sum(counts), self._side, self._merge
        patches = tile_patches([chunk.pixels for chunk in chunks], self.patch_size)
        x = self._embed(patches, self._positions.repeat(tiles, 1))
        for block in self._blocks:
            x = block(x, [side**2] * tiles)

        padding = -side % merge
        features = F.pad(self._norm(x).view(tiles, side, side, -1), (0, 0, 0, padding, 0, padding))
        squares = features.unfold(1, merge, merge).unfold(2, merge, merge)  # channel first
        tokens = self._project_down(self._project_up(squares.flatten(3).flatten(0, 2).contiguous()))
        by_chunk = tokens.view(tiles, self._token_side, self._token_side, -1).split_with_sizes(
            counts
        )
        return [
            self._lay_out(row, chunk.chunk) for row, chunk in zip(by_chunk, chunks, strict=True)
        ]

    def _lay_out(self, tiles: Tensor, chunk: int) -> Tensor:
        """Stitches `[tiles, side, side, width]` side by side, and ends each line with a newline."""
        lines = tiles.transpose(0, 1).flatten(1, 2)
        rows = torch.cat([lines, self._newline.expand(len(lines), 1, -1)], dim=1).flatten(0, 1)
        return torch.cat([rows, self._separator[None]]) if chunk == 0 else rows
