# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Gumbel-max sampling. reference.py defines the noise; this must draw the same."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_engine.config.shapes import ceil_div, next_power_of_2

_TILE = 2048


@triton.jit
def _scramble(x):
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x446CA68B
    return x ^ (x >> 16)


@triton.jit
def _first_best(scores, tokens):
    best = tl.max(scores, 0)
    return best, tl.min(tl.where(scores == best, tokens, 0x7FFFFFFF), 0)


@triton.jit(do_not_specialize_on_alignment=["temperatures", "noise_keys"])
def _race_tile(
    logits, peaks, temperatures, noise_keys, scores_out, tokens_out,
    VOCABULARY: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tokens = tile * TILE + tl.arange(0, TILE)
    inside = tokens < VOCABULARY
    scores = tl.load(logits + row * VOCABULARY + tokens, mask=inside, other=0).to(tl.float32)
    scores = tl.where(inside, scores - tl.load(peaks + row).to(tl.float32), -float("inf"))
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        key = tl.load(noise_keys + row)
        bits = _scramble(tokens.to(tl.uint32) ^ key.to(tl.uint32))
        bits = _scramble(bits + (key >> 32).to(tl.uint32))
        uniform = ((bits >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608)
        scores = tl.math.div_rn(scores, temperature) - tl.log(-tl.log(uniform))
    score, token = _first_best(scores, tokens)
    tl.store(scores_out + row * tl.num_programs(1) + tile, score)
    tl.store(tokens_out + row * tl.num_programs(1) + tile, token)


@triton.jit
def _race_winners(scores, tokens, peaks, out, COUNT: tl.constexpr, TILE: tl.constexpr):
    row, tiles = tl.program_id(0), tl.arange(0, TILE)
    _, token = _first_best(
        tl.load(scores + row * COUNT + tiles, mask=tiles < COUNT, other=-float("inf")),
        tl.load(tokens + row * COUNT + tiles, mask=tiles < COUNT, other=0),
    )
    finite = tl.abs(tl.load(peaks + row).to(tl.float32)) < float("inf")
    tl.store(out + row, tl.where(finite, token, -1).to(tl.int64))


def sample(logits: Tensor, temperatures: Tensor, noise_keys: Tensor) -> Tensor:
    rows, vocabulary = logits.shape
    tiles = ceil_div(vocabulary, _TILE)
    peaks = logits.amax(dim=-1)  # NaN if any logit is
    scores = logits.new_empty(rows, tiles, dtype=torch.float32)
    tokens = logits.new_empty(rows, tiles, dtype=torch.int32)
    out = logits.new_empty(rows, dtype=torch.int64)
    _race_tile[rows, tiles](
        logits, peaks, temperatures, noise_keys, scores, tokens, vocabulary, _TILE, num_warps=8
    )
    _race_winners[(rows,)](scores, tokens, peaks, out, tiles, next_power_of_2(tiles))
    return out
