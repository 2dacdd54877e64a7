# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""One product kernel for what cuBLAS lacks: quantised weights, groups, experts and fp32 results."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_engine.config.shapes import ceil_div, next_power_of_2
from chiasm_engine.kernels.matrix import Matrix
from chiasm_engine.kernels.triton.epilogue import finish, finish_tile
from chiasm_engine.kernels.triton.narrow import FP8_SHRINK, code_minus_zero, widen
from chiasm_engine.kernels.triton.packing import group_size_of, group_step, has_groups, inputs_of

_MOST_SPLITS = 8
_LEAST_STEPS = 3  # in a split, for loads to overlap
_PROGRAMS_PER_PROCESSOR = 4


class Sorted(NamedTuple):
    """Each expert's rows. A row is one choice of one token: `token * active + choice`."""

    rows: Tensor  # [experts, tokens]; only each expert's first `counts` mean anything
    counts: Tensor  # [experts]


class _Tile(NamedTuple):
    height: int
    width: int
    depth: int
    warps: int
    stages: int


@triton.jit
def _sum_int4(
    x, codes, scales, zeros, live, inside, first, end,
    SUMS: tl.constexpr, GROUP_STEPS: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Codes less zeros are exact in any type, and their scale is applied once a step, in fp32."""
    k = tl.arange(0, DEPTH // 2)
    sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
    at = first // GROUP_STEPS * SUMS
    scale = tl.load(scales + at, mask=inside, other=0)
    zero = tl.load(zeros + at, mask=inside, other=0)
    for step in range(first, end):
        # A step ahead, because the compiler does not pipeline loads this small.
        at = tl.minimum(step + 1, end - 1) // GROUP_STEPS * SUMS
        next_scale = tl.load(scales + at, mask=inside, other=0)
        next_zero = tl.load(zeros + at, mask=inside, other=0)
        inputs = x[:, None] + step * DEPTH + k[None, :]
        low_x = tl.load(inputs, mask=live[:, None], other=0)
        high_x = tl.load(inputs + DEPTH // 2, mask=live[:, None], other=0)
        places = codes[None, :] + step * (DEPTH // 2) + k[:, None]
        pairs = tl.load(places, mask=inside[None, :], other=0).to(tl.int32)
        low = code_minus_zero(pairs & 15, zero[None, :]).to(low_x.dtype)
        high = code_minus_zero(pairs >> 4, zero[None, :]).to(low_x.dtype)
        part = tl.dot(low_x, low, input_precision="ieee")
        part = tl.dot(high_x, high, part, input_precision="ieee")
        sums += part * scale.to(tl.float32)[None, :]
        scale, zero = next_scale, next_zero
    return sums


@triton.jit
def _sum_fp8_groups(
    x, codes, scales, live, inside, first, end,
    SUMS: tl.constexpr, GROUP_STEPS: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
    scale = tl.load(scales + first // GROUP_STEPS * SUMS, mask=inside, other=0)
    for step in range(first, end):
        at = tl.minimum(step + 1, end - 1) // GROUP_STEPS * SUMS
        next_scale = tl.load(scales + at, mask=inside, other=0)
        k = step * DEPTH + tl.arange(0, DEPTH)
        inputs = tl.load(x[:, None] + k[None, :], mask=live[:, None], other=0)
        weights = tl.load(codes[None, :] + k[:, None], mask=inside[None, :], other=0)
        part = tl.dot(inputs, widen(weights, inputs.dtype), input_precision="ieee")
        sums += part * (scale * FP8_SHRINK)[None, :]
        scale = next_scale
    return sums


@triton.jit
def _sum_plain(
    x, weight, live, inside, first, end,
    INPUTS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for step in range(first, end):
        k = step * DEPTH + tl.arange(0, DEPTH)
        x_mask, weight_mask = live[:, None], inside[None, :]
        if INPUTS % DEPTH != 0:
            x_mask &= (k < INPUTS)[None, :]
            weight_mask &= (k < INPUTS)[:, None]
        inputs = tl.load(x[:, None] + k[None, :], mask=x_mask, other=0)
        weights = tl.load(weight[None, :] + k[:, None], mask=weight_mask, other=0)
        sums = tl.dot(inputs, widen(weights, inputs.dtype), sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    x, weight, scales, zeros, bias, residual, out, sorted_rows, counts, tokens,
    GROUPS: tl.constexpr, GROUPS_TILE: tl.constexpr, SUMS: tl.constexpr, INPUTS: tl.constexpr,
    GROUP_SIZE: tl.constexpr, ACTIVATION: tl.constexpr, ROWS_PER_INPUT: tl.constexpr,
    SPLITS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    row_tile, tile, split = tl.program_id(0), tl.program_id(1), tl.program_id(2) % SPLITS
    if sorted_rows is None:
        group = tl.program_id(2) // SPLITS
        token = row_tile * HEIGHT + tl.arange(0, HEIGHT)
        live = token < tokens
        rows = token.to(tl.int64) * GROUPS + group
    else:
        # Experts take whole tiles, one after another. The grid is large enough for any routing.
        experts = tl.arange(0, GROUPS_TILE)
        tiles = (tl.load(counts + experts, mask=experts < GROUPS, other=0) + HEIGHT - 1) // HEIGHT
        earlier = tl.cumsum(tiles, 0) <= row_tile
        group = tl.sum(earlier.to(tl.int32), 0)
        if group >= GROUPS:
            return
        place = (row_tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * HEIGHT + tl.arange(0, HEIGHT)
        live = place < tl.load(counts + group)
        rows = tl.load(sorted_rows + group * tokens + place, mask=live, other=0).to(tl.int64)

    columns = tile * WIDTH + tl.arange(0, WIDTH)
    inside = columns < SUMS
    weight_rows = group.to(tl.int64) * SUMS + columns
    inputs = x + rows // ROWS_PER_INPUT * INPUTS
    STEPS: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    first, end = split * STEPS // SPLITS, (split + 1) * STEPS // SPLITS
    at = group.to(tl.int64) * (INPUTS // GROUP_SIZE * SUMS) + columns
    if zeros is not None:
        sums = _sum_int4(
            inputs, weight + weight_rows * (INPUTS // 2), scales + at, zeros + at,
            live, inside, first, end, SUMS, GROUP_SIZE // DEPTH, HEIGHT, WIDTH, DEPTH,
        )  # fmt: skip
    elif GROUP_SIZE < INPUTS:
        sums = _sum_fp8_groups(
            inputs, weight + weight_rows * INPUTS, scales + at,
            live, inside, first, end, SUMS, GROUP_SIZE // DEPTH, HEIGHT, WIDTH, DEPTH,
        )  # fmt: skip
    else:
        sums = _sum_plain(
            inputs, weight + weight_rows * INPUTS,
            live, inside, first, end, INPUTS, HEIGHT, WIDTH, DEPTH,
        )  # fmt: skip
        if scales is not None:
            sums *= (tl.load(scales + weight_rows, mask=inside, other=0) * FP8_SHRINK)[None, :]
    finish_tile(
        sums, bias, residual, out, rows * SPLITS + split, live, tile,
        SUMS, ACTIVATION, HEIGHT, WIDTH,
    )  # fmt: skip


def _choose_tile(rows: int, matrix: Matrix, dtype: torch.dtype) -> _Tile:
    """Each fits the 99 KiB of shared memory that sm_86 gives a program."""
    grouped = has_groups(matrix)
    if dtype == torch.float32:  # no tensor cores, so sums and operands are all in registers
        tile = _Tile(16, 16, 32, 8, 2) if grouped else _Tile(16, 64, 32, 4, 2)
    elif rows <= 16:
        tile = _Tile(16, 64, 128, 4, 4)
    elif rows <= 128 or grouped:
        tile = _Tile(64, 64, 64, 4, 3 if grouped else 4)
    else:
        tile = _Tile(128, 128, 64, 8, 3)
    return tile._replace(depth=group_step(group_size_of(matrix))) if grouped else tile


def _launch(
    grid: tuple[int, int, int],
    tensors: tuple[Tensor, Tensor | None, Tensor | None, Tensor],
    matrix: Matrix,
    tile: _Tile,
    splits: int = 1,
    experts: Sorted | None = None,
    rows_per_input: int = 1,
) -> None:
    (x, bias, residual, out), (groups, sums) = tensors, matrix.weight.shape[:2]
    _multiply[grid](
        *(x, matrix.weight, matrix.scales, matrix.zeros, bias, residual, out),
        *((*experts, experts.rows.shape[1]) if experts else (None, None, len(x))),
        *(groups, next_power_of_2(groups), sums, inputs_of(matrix), group_size_of(matrix)),
        matrix.activation.name if splits == 1 else "IDENTITY",
        *(rows_per_input, splits, tile.height, tile.width, tile.depth),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _count_splits(programs: int, steps: int, processors: int) -> int:
    """A power of two. A thin product has too few tiles to keep the memory busy."""
    most = min(_MOST_SPLITS, steps // _LEAST_STEPS)
    wanted = next_power_of_2(ceil_div(processors * _PROGRAMS_PER_PROCESSOR, programs))
    return min(wanted, 1 << max(most.bit_length() - 1, 0))


def multiply(
    x: Tensor, matrix: Matrix, residual: Tensor | None, dtype: torch.dtype, processors: int
) -> Tensor:
    tokens, (groups, sums) = len(x), matrix.weight.shape[:2]
    tile = _choose_tile(tokens, matrix, x.dtype)
    down, across = ceil_div(tokens, tile.height), ceil_div(sums, tile.width)
    out = x.new_empty(tokens, groups * matrix.outputs, dtype=dtype)
    splits = 1
    if down == 1 and tile.height <= 64:
        splits = _count_splits(across * groups, inputs_of(matrix) // tile.depth, processors)
    if splits == 1:
        _launch((down, across, groups), (x, matrix.bias, residual, out), matrix, tile)
    else:
        partials = x.new_empty(tokens * groups, splits, sums, dtype=torch.float32)
        _launch((down, across, groups * splits), (x, None, None, partials), matrix, tile, splits)
        finish(partials, matrix.bias, matrix.activation, residual, out)
    return out


def multiply_by_expert(x: Tensor, matrix: Matrix, experts: Sorted, rows: int) -> Tensor:
    """`x` has a row for each token, or one for each of the `rows` choices."""
    groups, sums = matrix.weight.shape[:2]
    tile = _choose_tile(ceil_div(rows, groups), matrix, x.dtype)
    most_tiles = min(rows, rows // tile.height + groups)
    out = x.new_empty(rows, matrix.outputs)
    grid = (most_tiles, ceil_div(sums, tile.width), 1)
    _launch(grid, (x, None, None, out), matrix, tile, 1, experts, rows // len(x))
    return out
