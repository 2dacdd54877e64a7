"""Rotary position angles."""

import torch
from torch import Tensor

from chiasm_engine.kernels.interface import Rotation


class Rotary:
    def __init__(self, dim: int, theta: float) -> None:
        self.pairs = dim // 2
        # In fp32, as the references compute them: a more exact angle would be a different one.
        self._frequencies = 1.0 / theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)

    def __call__(self, positions: Tensor) -> Rotation:
        angles = positions[:, None].float() * self._frequencies
        return Rotation(angles.cos(), angles.sin())
