# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""The causal convolution and its SiLU.

The first kernel treats the step as one sequence. The second redoes the first tokens of each
sequence from its history, and then renews the history, which no other program reads.
"""

import triton
import triton.language as tl
from torch import Tensor

from chiasm_engine.config.shapes import ceil_div
from chiasm_engine.kernels.interface import StateBatch

_TILE = 512


@triton.jit
def _convolve_all(
    x, weight, out,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    token, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside, total = channels < CHANNELS, tl.zeros([TILE], tl.float32)
    for tap in tl.static_range(TAPS):
        source = tl.maximum(token + tap - (TAPS - 1), 0)
        inputs = tl.load(x + source * STRIDE + channels, mask=inside, other=0).to(tl.float32)
        total += inputs * tl.load(weight + tap * CHANNELS + channels, mask=inside, other=0)
    total *= tl.sigmoid(total)
    tl.store(out + token * CHANNELS + channels, total.to(out.dtype.element_ty), mask=inside)


@triton.jit
def _input_at(x, history, at, channels, mask, STRIDE, CHANNELS, TAPS):
    """`at` counts from the sequence's first token of this step, and the history lies before it."""
    if at >= 0:
        inputs = tl.load(x + at * STRIDE + channels, mask=mask, other=0).to(tl.float32)
    else:
        inputs = tl.load(history + (at + TAPS - 1) * CHANNELS + channels, mask=mask, other=0)
    return inputs


@triton.jit
def _convolve_starts(
    x, weight, out, histories, query_starts, slots,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    sequence, channels = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    start = tl.load(query_starts + sequence).to(tl.int64)
    tokens = tl.load(query_starts + sequence + 1) - start
    if tokens == 0:
        return
    inside, own = channels < CHANNELS, x + start * STRIDE
    history = histories + tl.load(slots + sequence).to(tl.int64) * (TAPS - 1) * CHANNELS
    for token in range(tl.minimum(tokens, TAPS - 1)):
        total = tl.zeros([TILE], tl.float32)
        for tap in tl.static_range(TAPS):
            at = token + tap - (TAPS - 1)
            inputs = _input_at(own, history, at, channels, inside, STRIDE, CHANNELS, TAPS)
            total += inputs * tl.load(weight + tap * CHANNELS + channels, mask=inside, other=0)
        total *= tl.sigmoid(total)
        places = out + (start + token) * CHANNELS + channels
        tl.store(places, total.to(out.dtype.element_ty), mask=inside)
    for row in tl.static_range(TAPS - 1):  # oldest first, so that each is read before it changes
        at = tokens + row - (TAPS - 1)
        inputs = _input_at(own, history, at, channels, inside, STRIDE, CHANNELS, TAPS)
        tl.debug_barrier()
        tl.store(history + row * CHANNELS + channels, inputs, mask=inside)


def convolve(x: Tensor, weight: Tensor, histories: Tensor, batch: StateBatch) -> Tensor:
    (taps, channels), out = weight.shape, x.new_empty(x.shape)
    sizes, tiles = (x.stride(0), channels, taps, _TILE), ceil_div(channels, _TILE)
    _convolve_all[len(x), tiles](x, weight, out, *sizes)
    _convolve_starts[len(batch.slots), tiles](x, weight, out, histories, *batch, *sizes)
    return out
