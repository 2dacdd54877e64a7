# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Products in FP8 arithmetic, which are torch's own. Activations get scales as the weights have."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from chiasm_engine.config.shapes import ceil_div, next_power_of_2
from chiasm_engine.kernels.matrix import Activation, Matrix
from chiasm_engine.kernels.quantised import FP8_LARGEST
from chiasm_engine.kernels.triton.epilogue import finish
from chiasm_engine.kernels.triton.narrow import store_narrowed
from chiasm_engine.kernels.triton.packing import group_size_of, has_groups

# Up to here a product waits for memory, and rounding its inputs would gain nothing.
_MOST_THIN_ROWS = 64
_ALIGNMENT = 16  # of every dimension, for cuBLAS
_BLOCK = 128
_TILE = 1024


class Scalings(NamedTuple):
    """Those that torch has on a GPU."""

    rows: bool = False
    blocks: bool = False

    def suit(self, matrix: Matrix, rows: int) -> bool:
        groups, sums, inputs = matrix.weight.shape
        if rows <= _MOST_THIN_ROWS or matrix.scales is None or matrix.zeros is not None:
            return False
        if groups > 1 or sums % _ALIGNMENT or inputs % _ALIGNMENT:
            return False
        return self.blocks and group_size_of(matrix) == _BLOCK if has_groups(matrix) else self.rows


def scalings_of(capability: tuple[int, int], cuda_version: str) -> Scalings:
    cuda = tuple(map(int, cuda_version.split(".")))
    return Scalings(rows=capability >= (8, 9), blocks=capability[0] == 9 and cuda >= (12, 9))


@triton.jit(do_not_specialize=["tokens", "rows"])
def _quantise(
    x, codes, scales, tokens, rows,
    INPUTS: tl.constexpr, GROUP_SIZE: tl.constexpr, LARGEST: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Rows past `tokens` become zeros."""
    row, group = tl.program_id(0).to(tl.int64), tl.program_id(1)
    first, k = row * INPUTS + group * GROUP_SIZE, tl.arange(0, TILE)
    length, peaks = tl.where(row < tokens, GROUP_SIZE, 0), tl.zeros((TILE,), tl.float32)
    for start in range(0, GROUP_SIZE, TILE):
        values = tl.load(x + first + start + k, mask=start + k < length, other=0).to(tl.float32)
        # A NaN must reach the scale, because its code would saturate and pass for a number.
        peaks = tl.maximum(peaks, tl.where(values == values, tl.abs(values), float("inf")))
    scale = tl.maximum(tl.max(peaks, 0), 1e-20) / LARGEST
    tl.store(scales + group * rows + row, scale)
    for start in range(0, GROUP_SIZE, TILE):
        inside = start + k < GROUP_SIZE
        values = tl.load(x + first + start + k, mask=start + k < length, other=0)
        store_narrowed(codes + first + start + k, values.to(tl.float32) / scale, inside)


def quantise(x: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """Codes `[rows, inputs]` and scales `[groups, rows]`, with the rows padded for cuBLAS."""
    (tokens, inputs), rows = x.shape, ceil_div(len(x), _ALIGNMENT) * _ALIGNMENT
    codes = x.new_empty(rows, inputs, dtype=torch.uint8)
    scales = x.new_empty(inputs // group_size, rows, dtype=torch.float32)
    tile = min(_TILE, next_power_of_2(group_size))
    _quantise[rows, len(scales)](
        *(x, codes, scales, tokens, rows, inputs, group_size, FP8_LARGEST, tile),
        num_warps=max(1, tile // 256),
    )
    return codes, scales


def multiply(x: Tensor, matrix: Matrix, residual: Tensor | None) -> Tensor:
    assert matrix.scales is not None
    codes, scales = quantise(x, group_size_of(matrix))
    left, right = (part.view(torch.float8_e4m3fn) for part in (codes, matrix.weight[0]))
    if has_groups(matrix):
        recipe, scales, own = F.ScalingType.BlockWise1x128, scales.T, matrix.scales[0].T
    else:
        recipe, scales, own = F.ScalingType.RowWise, scales.view(-1, 1), matrix.scales[0]
    sums = F.scaled_mm(left, right.T, scales, recipe, own, recipe, output_dtype=x.dtype)[: len(x)]
    if matrix.activation is Activation.IDENTITY and matrix.bias is None and residual is None:
        return sums
    out = x.new_empty(len(x), matrix.outputs)
    finish(sums[:, None], matrix.bias, matrix.activation, residual, out)
    return out
