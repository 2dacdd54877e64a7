"""Makes the basic layers from named weights. A layer is a function from tensors to a tensor."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from chiasm_engine.kernels.interface import Activation, Kernels
from chiasm_engine.layers.group import Group
from chiasm_engine.layers.weights import Weights
from chiasm_engine.sharding import Cut

Norm = Callable[[Tensor], Tensor]


class Linear(Protocol):
    def __call__(self, x: Tensor, /, *, residual: Tensor | None = None) -> Tensor: ...


@dataclass(frozen=True)
class LayerBuilder:
    """A dimension that is given as a `Cut` is sharded: only that stretch of it is loaded."""

    weights: Weights
    kernels: Kernels
    group: Group = field(default_factory=Group)
    prefix: str = ""

    def at(self, name: str) -> "LayerBuilder":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def matrix(self, name: str, *shape: int | Cut) -> Tensor:
        return self.weights.matrix(self.prefix + name, *shape)

    def floats(self, name: str, *shape: int | Cut) -> Tensor:
        return self.weights.floats(self.prefix + name, *shape)

    def linear(
        self,
        outputs: Mapping[str, int | Cut],
        inputs: int | Cut,
        *,
        bias: bool = False,
        activation: Activation = Activation.IDENTITY,
    ) -> Linear:
        """One product for all the named layers, whose outputs lie side by side."""
        weights = [self.matrix(f"{name}.weight", rows, inputs) for name, rows in outputs.items()]
        biases = [self.floats(f"{name}.bias", rows) for name, rows in outputs.items() if bias]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        return self.linear_of(weight, torch.cat(biases) if bias else None, activation)

    def linear_of(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Activation = Activation.IDENTITY,
    ) -> Linear:
        return partial(self.kernels.linear, matrix=self.kernels.pack(weight, bias, activation))

    def linear_by_head(self, weights: Tensor) -> Linear:
        """`[heads, outputs, inputs]`: each head's stretch of a row has a weight of its own."""
        matrix = self.kernels.pack_groups(weights.unbind(), len(weights), Activation.IDENTITY)
        return partial(self.kernels.linear, matrix=matrix)

    def rms_norm(self, name: str, width: int, epsilon: float) -> Norm:
        weight = self.floats(f"{name}.weight", width)
        return partial(self.kernels.rms_norm, weight=weight, epsilon=epsilon)

    def layer_norm(self, name: str, width: int, epsilon: float) -> Norm:
        weight, bias = (self.floats(f"{name}.{part}", width) for part in ("weight", "bias"))
        return partial(self.kernels.layer_norm, weight=weight, bias=bias, epsilon=epsilon)
