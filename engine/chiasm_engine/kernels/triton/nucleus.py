# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Finds top-p's lowest logit without a sort, by settling its bits four at a time.

Each round weighs the tokens at or above 16 candidates, and keeps the highest candidate that still
has enough. Every sum has a fixed order within one row, so no other row can change its rounding.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_engine.config.shapes import ceil_div, next_power_of_2

_TILE = 2048
_DIGIT_BITS = 4
_DIGITS = tl.constexpr(1 << _DIGIT_BITS)
_FIRST_SHIFT = tl.constexpr(32 - _DIGIT_BITS)


@triton.jit
def _ordered(bits):
    """Makes an fp32's bits an int32 that compares as the number does. It is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit(do_not_specialize=["shift"], do_not_specialize_on_alignment=["temperatures"])
def _weigh_tile(
    logits, peaks, temperatures, bounds, masses, shift,
    VOCABULARY: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tokens, digits = tile * TILE + tl.arange(0, TILE), tl.arange(0, _DIGITS)
    places = logits + row * VOCABULARY + tokens
    scores = tl.load(places, mask=tokens < VOCABULARY, other=-float("inf"))
    weights = tl.exp((scores - tl.load(peaks + row)) / tl.load(temperatures + row))
    # A bound starts as the lowest int32, so flipping any bit raises it, the sign bit included.
    candidates = tl.load(bounds + row) ^ (digits << shift)
    kept = _ordered(scores.to(tl.int32, bitcast=True))[None, :] >= candidates[:, None]
    mass = tl.sum(tl.where(kept, weights[None, :], 0.0), 1)
    tl.store(masses + (row * tl.num_programs(1) + tile) * _DIGITS + digits, mass)


@triton.jit(do_not_specialize=["shift"], do_not_specialize_on_alignment=["top_ps"])
def _settle_digit(
    masses, top_ps, totals, bounds, raised, floors, shift, COUNT: tl.constexpr, TILE: tl.constexpr
):
    row, tiles, digits = tl.program_id(0), tl.arange(0, TILE)[:, None], tl.arange(0, _DIGITS)
    places = masses + (row * COUNT + tiles) * _DIGITS + digits[None, :]
    mass = tl.sum(tl.load(places, mask=tiles < COUNT, other=0.0), 0)
    if shift == _FIRST_SHIFT:
        total = tl.max(mass, 0)
        tl.store(totals + row, total)
    else:
        total = tl.load(totals + row)
    enough = (mass >= total * tl.load(top_ps + row)) & (mass > 0)  # a top_p of 0 keeps the best
    bound = tl.load(bounds + row) ^ (tl.max(tl.where(enough, digits, 0), 0) << shift)
    tl.store(raised + row, bound)
    tl.store(floors + row, _ordered(bound).to(tl.float32, bitcast=True))


def nucleus_floors(logits: Tensor, temperatures: Tensor, top_ps: Tensor) -> Tensor:
    rows, vocabulary = logits.shape
    tiles, peaks = ceil_div(vocabulary, _TILE), logits.amax(dim=-1)
    masses = logits.new_empty(rows, tiles, _DIGITS.value)
    totals, floors = torch.empty_like(peaks), torch.empty_like(peaks)
    bounds = torch.full_like(peaks, torch.iinfo(torch.int32).min, dtype=torch.int32)
    raised = torch.empty_like(bounds)  # apart, or one warp could read what another has stored
    for shift in range(_FIRST_SHIFT.value, -1, -_DIGIT_BITS):
        _weigh_tile[rows, tiles](
            logits, peaks, temperatures, bounds, masses, shift, vocabulary, _TILE, num_warps=8
        )
        _settle_digit[(rows,)](
            *(masses, top_ps, totals, bounds, raised, floors, shift),
            *(tiles, next_power_of_2(tiles)),
        )
        bounds, raised = raised, bounds
    return floors
