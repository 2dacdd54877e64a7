"""The language half of every family: a pre-norm decoder in the Llama layout."""

from collections.abc import Sequence

from torch import Tensor

from chiasm_engine.kernels.interface import Activation, KVCache, PagedBatch, Rotation
from chiasm_engine.layers.builder import LayerBuilder
from chiasm_engine.layers.rotary import Rotary
from chiasm_engine.shapes import DecoderShape


class SelfAttention:
    def __init__(self, build: LayerBuilder, shape: DecoderShape) -> None:
        self._kernels, self._heads = build.kernels, shape.heads
        query, kv = shape.heads.query * shape.heads.dim, shape.heads.kv * shape.heads.dim
        self._qkv = build.linear({"q_proj": query, "k_proj": kv, "v_proj": kv}, shape.width)
        self._out = build.linear({"o_proj": shape.width}, query)

    def new_cache(self, blocks: int) -> KVCache:
        return self._kernels.new_kv_cache(blocks, self._heads)

    def __call__(
        self, x: Tensor, residual: Tensor, rotation: Rotation, cache: KVCache, batch: PagedBatch
    ) -> Tensor:
        mixed = self._kernels.paged_attention(self._qkv(x), self._heads, rotation, cache, batch)
        return self._out(mixed, residual=residual)


class GatedMlp:
    def __init__(self, build: LayerBuilder, width: int, inner: int) -> None:
        self._up = build.linear(
            {"gate_proj": inner, "up_proj": inner}, width, activation=Activation.SWIGLU
        )
        self._down = build.linear({"down_proj": width}, inner)

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._down(self._up(x), residual=residual)


class DecoderLayer:
    def __init__(self, build: LayerBuilder, shape: DecoderShape) -> None:
        width, epsilon = shape.width, shape.norm_epsilon
        self._attention_norm = build.rms_norm("input_layernorm", width, epsilon)
        self.attention = SelfAttention(build.at("self_attn"), shape)
        self._mlp_norm = build.rms_norm("post_attention_layernorm", width, epsilon)
        self._mlp = GatedMlp(build.at("mlp"), width, shape.mlp_width)

    def __call__(self, x: Tensor, rotation: Rotation, cache: KVCache, batch: PagedBatch) -> Tensor:
        x = self.attention(self._attention_norm(x), x, rotation, cache, batch)
        return self._mlp(self._mlp_norm(x), x)


class Decoder:
    """`forward` and `logits` call nothing but kernels, so that platforms can capture them."""

    def __init__(self, build: LayerBuilder, shape: DecoderShape, body: str, head: str) -> None:
        self.shape = shape
        self.rotary = Rotary(shape.heads.dim, shape.rope_theta)
        trunk = build.at(body)
        self._table = trunk.matrix("embed_tokens.weight", shape.vocabulary, shape.width).clone()
        self._layers = [DecoderLayer(trunk.at(f"layers.{i}"), shape) for i in range(shape.layers)]
        self._norm = trunk.rms_norm("norm", shape.width, shape.norm_epsilon)
        if shape.tied_head:
            build.weights.skip(f"{head}.weight")
            self._head = build.linear_of(self._table)
        else:
            self._head = build.linear({head: shape.vocabulary}, shape.width)

    def new_caches(self, blocks: int) -> list[KVCache]:
        return [layer.attention.new_cache(blocks) for layer in self._layers]

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._table.index_select(0, token_ids)

    def forward(
        self, x: Tensor, rotation: Rotation, caches: Sequence[KVCache], batch: PagedBatch
    ) -> Tensor:
        for layer, cache in zip(self._layers, caches, strict=True):
            x = layer(x, rotation, cache, batch)
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self._head(self._norm(x))
