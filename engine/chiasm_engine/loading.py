"""Loads one half of a model's weights, and none of the other half."""

from chiasm_engine.kernels.interface import Kernels
from chiasm_engine.layers.builder import LayerBuilder
from chiasm_engine.layers.decoder import Decoder
from chiasm_engine.layers.group import Group
from chiasm_engine.layers.weights import Weights
from chiasm_engine.model import Model
from chiasm_engine.models.family import Family, Tower


def open_weights(model: Model) -> Weights:
    return Weights.from_files(
        model.checkpoint.weight_files(), model.family.rename_tensor, model.dtype
    )


def load_decoder(
    family: Family, weights: Weights, kernels: Kernels, group: Group | None = None
) -> Decoder:
    build = LayerBuilder(weights, kernels, group or Group())
    decoder = Decoder(build, family.decoder_shape, family.decoder_name, family.head_name)
    weights.expect_used(lambda name: not name.startswith(family.vision_prefixes))
    return decoder


def load_tower(family: Family, weights: Weights, kernels: Kernels) -> Tower:
    tower = family.build_tower(LayerBuilder(weights, kernels))
    weights.expect_used(lambda name: name.startswith(family.vision_prefixes))
    return tower
