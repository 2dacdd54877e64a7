"""The language half of every family: a pre-norm decoder in the Llama layout."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from chiasm_engine.kernels.interface import Activation, KVCache, PagedBatch, Rotation
from chiasm_engine.layers.attention import LatentAttention, SelfAttention
from chiasm_engine.layers.builder import LayerBuilder, Linear
from chiasm_engine.layers.mlp import GatedMlp, MixtureOfExperts
from chiasm_engine.layers.rotary import Rotary
from chiasm_engine.shapes import DecoderShape


class DecoderLayer:
    def __init__(self, build: LayerBuilder, shape: DecoderShape, index: int) -> None:
        width, epsilon, experts = shape.width, shape.norm_epsilon, shape.experts
        attention, mlp = build.at("self_attn"), build.at("mlp")
        self._attention_norm = build.rms_norm("input_layernorm", width, epsilon)
        self.attention = (
            LatentAttention(attention, shape, shape.latent)
            if shape.latent
            else SelfAttention(attention, shape)
        )
        self._mlp_norm = build.rms_norm("post_attention_layernorm", width, epsilon)
        self._mlp = (
            MixtureOfExperts(mlp, width, experts)
            if experts and index >= experts.first_layer
            else GatedMlp(mlp, width, shape.mlp_width)
        )

    def __call__(self, x: Tensor, rotation: Rotation, cache: KVCache, batch: PagedBatch) -> Tensor:
        x = self.attention(self._attention_norm(x), x, rotation, cache, batch)
        return self._mlp(self._mlp_norm(x), x)


class Decoder:
    """`forward` and `logits` call nothing but kernels, so that platforms can capture them."""

    def __init__(self, build: LayerBuilder, shape: DecoderShape, body: str, head: str) -> None:
        self.shape = shape
        self.rotary = Rotary(shape.rope_dim, shape.rope_theta, shape.rope_sections)
        trunk, kernels = build.at(body), build.kernels
        # The largest tensors go first, while there is room for them and their copies.
        table = trunk.matrix("embed_tokens.weight", shape.vocabulary, shape.width)
        self.embed: Callable[[Tensor], Tensor]
        if shape.tied_head:
            build.weights.skip(f"{head}.weight")
            packed = kernels.pack(table, None, Activation.IDENTITY)
            self.embed = partial(kernels.weight_rows, packed)
            self._head: Linear = partial(kernels.linear, matrix=packed)
        else:
            self.embed = partial(table.clone().index_select, 0)
            self._head = build.linear({head: shape.vocabulary}, shape.width)
        del table
        self._layers = [
            DecoderLayer(trunk.at(f"layers.{i}"), shape, i) for i in range(shape.layers)
        ]
        self._norm = trunk.rms_norm("norm", shape.width, shape.norm_epsilon)

    def new_caches(self, blocks: int) -> list[KVCache]:
        return [layer.attention.new_cache(blocks) for layer in self._layers]

    def forward(
        self, x: Tensor, rotation: Rotation, caches: Sequence[KVCache], batch: PagedBatch
    ) -> Tensor:
        for layer, cache in zip(self._layers, caches, strict=True):
            x = layer(x, rotation, cache, batch)
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self._head(self._norm(x))
