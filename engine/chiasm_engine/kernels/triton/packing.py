# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""The layout of weights on the GPU.

Values and codes are `[groups, outputs, inputs]`; scales and zeros are `[groups, stretches,
outputs]`. Any gate and up rows alternate, so that one tile holds both. A byte of 4-bit
codes pairs the two halves of a step along the inputs, so that unpacking moves nothing.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_engine.config.shapes import ceil_div
from chiasm_engine.kernels.matrix import Activation, Matrix
from chiasm_engine.kernels.quantised import Int4Weight, Weight, from_parts, join_nibbles, parts_of
from chiasm_engine.kernels.triton.narrow import FP8_SHRINK, code_minus_zero, widen

_TILE = 1024


def group_step(group_size: int) -> int:
    if group_size % 32:
        raise ValueError(f"on a GPU, groups of inputs must be a multiple of 32, not {group_size}")
    return math.gcd(group_size, 128)


def inputs_of(matrix: Matrix) -> int:
    return matrix.weight.shape[2] * (1 if matrix.zeros is None else 2)


def group_size_of(matrix: Matrix) -> int:
    return inputs_of(matrix) // (1 if matrix.scales is None else matrix.scales.shape[1])


def has_groups(matrix: Matrix) -> bool:
    """Whether its scales must be applied step by step, and not once for each sum."""
    return matrix.zeros is not None or group_size_of(matrix) < inputs_of(matrix)


def in_tile_order(rows: Tensor, activation: Activation) -> Tensor:
    if not activation.is_gated:
        return rows
    return torch.stack(rows.chunk(2), dim=1).flatten(0, 1)


def lay_out(
    weight: Weight, activation: Activation, device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    weight = from_parts([in_tile_order(part.to(device), activation) for part in parts_of(weight)])
    if isinstance(weight, Tensor):
        return [weight.to(dtype)]
    codes, *per_stretch = parts_of(weight)
    if isinstance(weight, Int4Weight):
        halves = weight.nibbles().reshape(len(codes), -1, 2, group_step(weight.group_size) // 2)
        codes = join_nibbles(*halves.unbind(2)).flatten(1)
    return [codes, *(part.T for part in per_stretch)]


@triton.jit(do_not_specialize_on_alignment=["rows"])
def _dequantise(
    weight, scales, zeros, rows, out,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUP_SIZE: tl.constexpr, STEP: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    place = tl.program_id(0).to(tl.int64)
    row = place
    if rows is not None:
        row = tl.load(rows + place).to(tl.int64)
    k = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = k < INPUTS
    at = k // GROUP_SIZE * OUTPUTS + row
    if zeros is None:
        codes = tl.load(weight + row * INPUTS + k, mask=inside, other=0)
        values = widen(codes, tl.float32) * FP8_SHRINK
    else:
        byte = k // STEP * (STEP // 2) + k % (STEP // 2)
        pairs = tl.load(weight + row * (INPUTS // 2) + byte, mask=inside, other=0).to(tl.int32)
        codes = (pairs >> (k // (STEP // 2) % 2 * 4)) & 15
        values = code_minus_zero(codes, tl.load(zeros + at, mask=inside, other=0))
    values *= tl.load(scales + at, mask=inside, other=0).to(tl.float32)
    tl.store(out + place * INPUTS + k, values.to(out.dtype.element_ty), mask=inside)


def read_rows(matrix: Matrix, rows: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Some or all rows of the first group, as plain values."""
    weight = matrix.weight[0]
    if matrix.scales is None:
        return weight if rows is None else weight.index_select(0, rows)
    inputs, group_size = inputs_of(matrix), group_size_of(matrix)
    out = weight.new_empty(len(weight if rows is None else rows), inputs, dtype=dtype)
    _dequantise[len(out), ceil_div(inputs, _TILE)](
        *(weight, matrix.scales, matrix.zeros, None if rows is None else rows.contiguous(), out),
        *(len(weight), inputs, group_size, 0 if matrix.zeros is None else group_step(group_size)),
        _TILE,
    )
    return out
