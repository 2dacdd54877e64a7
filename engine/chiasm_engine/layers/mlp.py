"""The decoder's two kinds of feed-forward layer. Each adds its output to `residual`."""

import torch
from torch import Tensor

from chiasm_engine.kernels.interface import Activation
from chiasm_engine.layers.builder import LayerBuilder
from chiasm_engine.shapes import ExpertsShape


class GatedMlp:
    def __init__(self, build: LayerBuilder, width: int, inner: int) -> None:
        self._up = build.linear(
            {"gate_proj": inner, "up_proj": inner}, width, activation=Activation.SWIGLU
        )
        self._down = build.linear({"down_proj": width}, inner)

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._down(self._up(x), residual=residual)


class MixtureOfExperts:
    def __init__(self, build: LayerBuilder, width: int, shape: ExpertsShape) -> None:
        self._kernels, self._routing = build.kernels, shape.routing
        self._gate = build.linear({"gate": shape.total}, width)
        self._bias = self._shared = None
        if shape.choice_bias:
            self._bias = build.floats("gate.e_score_correction_bias", shape.total)
        if shape.shared_width:
            self._shared = GatedMlp(build.at("shared_experts"), width, shape.shared_width)

        experts = [build.at(f"experts.{i}") for i in range(shape.total)]
        halves = ("gate_proj.weight", "up_proj.weight")
        ups = (torch.cat([e.matrix(half, shape.width, width) for half in halves]) for e in experts)
        downs = (expert.matrix("down_proj.weight", width, shape.width) for expert in experts)
        self._up = build.kernels.pack_groups(ups, shape.total, Activation.SWIGLU)
        self._down = build.kernels.pack_groups(downs, shape.total, Activation.IDENTITY)

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        if self._shared:
            residual = self._shared(x, residual)
        routes = self._kernels.route(self._gate(x), self._bias, self._routing)
        return self._kernels.experts(x, routes, self._up, self._down, residual)
