# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Multiplies activations by the sigmoid or the SiLU of their gates."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_engine.config.shapes import ceil_div

_TILE = 1024


@triton.jit
def _gate(
    x, gates, out,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, SHARED: tl.constexpr, SILU: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside, places = columns < WIDTH, row * WIDTH + columns
    if SHARED:
        gate = tl.load(gates + row * STRIDE).to(tl.float32)
    else:
        gate = tl.load(gates + row * STRIDE + columns, mask=inside, other=0).to(tl.float32)
    gated = tl.load(x + places, mask=inside, other=0).to(tl.float32) * tl.sigmoid(gate)
    if SILU:
        gated *= gate
    tl.store(out + places, gated.to(out.dtype.element_ty), mask=inside)


def gate(x: Tensor, gates: Tensor, silu: bool) -> Tensor:
    (rows, width), out = x.shape, torch.empty_like(x)
    _gate[rows, ceil_div(width, _TILE)](
        x, gates, out, width, gates.stride(0), gates.shape[1] == 1, silu, _TILE
    )
    return out
