# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""What follows the sums of a product: bias, activation and residual."""

import triton
import triton.language as tl
from torch import Tensor

from chiasm_engine.config.shapes import ceil_div
from chiasm_engine.kernels.matrix import Activation

_TILE = 1024


@triton.jit
def _times_sigmoid(x, gate):
    return x / (1.0 + tl.exp(tl.minimum(-gate, 64.0)))


@triton.jit
def _gelu_tanh(x):
    # (1 + tanh(u)) / 2 is sigmoid(2u), and 1.5957691 is 2 * sqrt(2 / pi).
    return _times_sigmoid(x, 1.5957691 * x * (1.0 + 0.044715 * x * x))


@triton.jit
def finish_tile(
    sums, bias, residual, out, rows, live, tile,
    SUMS: tl.constexpr, ACTIVATION: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """`sums` is `[HEIGHT, WIDTH]` in fp32: tile number `tile` along rows that have SUMS in all."""
    columns = tile * WIDTH + tl.arange(0, WIDTH)
    if bias is not None:
        sums += tl.load(bias + columns, mask=columns < SUMS, other=0).to(tl.float32)[None, :]
    GATED: tl.constexpr = ACTIVATION == "SWIGLU" or ACTIVATION == "GEGLU"
    OUTPUTS: tl.constexpr = SUMS // 2 if GATED else SUMS
    if GATED:
        gate, up = tl.split(tl.reshape(sums, (HEIGHT, WIDTH // 2, 2)))
        sums = (_times_sigmoid(gate, gate) if ACTIVATION == "SWIGLU" else _gelu_tanh(gate)) * up
        columns = tile * (WIDTH // 2) + tl.arange(0, WIDTH // 2)
    elif ACTIVATION == "GELU_TANH":
        sums = _gelu_tanh(sums)
    elif ACTIVATION == "QUICK_GELU":
        sums = _times_sigmoid(sums, 1.702 * sums)
    elif ACTIVATION == "GELU":
        sums *= 0.5 + 0.5 * tl.math.erf(sums * 0.70710678)
    places = rows[:, None] * OUTPUTS + columns[None, :]
    mask = live[:, None] & (columns < OUTPUTS)[None, :]
    if residual is not None:
        sums += tl.load(residual + places, mask=mask, other=0).to(tl.float32)
    tl.store(out + places, sums.to(out.dtype.element_ty), mask=mask)


@triton.jit
def _finish(
    partials, bias, residual, out,
    SUMS: tl.constexpr, SPLITS: tl.constexpr, ACTIVATION: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = tile * TILE + tl.arange(0, TILE)[None, :]
    sums = tl.zeros((1, TILE), tl.float32)
    for split in tl.static_range(SPLITS):
        places = partials + (row * SPLITS + split) * SUMS + columns
        sums += tl.load(places, mask=columns < SUMS, other=0).to(tl.float32)
    rows = row + tl.arange(0, 1)
    finish_tile(sums, bias, residual, out, rows, rows >= 0, tile, SUMS, ACTIVATION, 1, TILE)


def finish(
    partials: Tensor,
    bias: Tensor | None,
    activation: Activation,
    residual: Tensor | None,
    out: Tensor,
) -> None:
    """`partials` is `[rows, splits, sums]`. The splits are added in order, so results repeat."""
    rows, splits, sums = partials.shape
    _finish[rows, ceil_div(sums, _TILE)](
        partials, bias, residual, out, sums, splits, activation.name, _TILE
    )
