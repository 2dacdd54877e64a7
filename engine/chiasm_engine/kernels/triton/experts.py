# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Mixture of experts. Rows are sorted on the device, and only chosen experts' weights are read."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_engine.config.shapes import Routing, ceil_div, next_power_of_2
from chiasm_engine.kernels.interface import Routes
from chiasm_engine.kernels.matrix import Matrix
from chiasm_engine.kernels.triton.products import Sorted, multiply_by_expert

_TILE = 512


@triton.jit
def _route(
    logits, bias, chosen, weights, scale,
    EXPERTS: tl.constexpr, TILE: tl.constexpr, ACTIVE: tl.constexpr, SIGMOID: tl.constexpr,
    NORMALISE: tl.constexpr,
):  # fmt: skip
    token, experts = tl.program_id(0), tl.arange(0, TILE)
    real = experts < EXPERTS
    scores = tl.load(logits + token * EXPERTS + experts, mask=real, other=0).to(tl.float32)
    scores = tl.where(real, scores, -float("inf"))
    if SIGMOID:
        scores = 1.0 / (1.0 + tl.exp(-scores))
    else:
        scores = tl.exp(scores - tl.max(scores, 0))
        scores /= tl.sum(scores, 0)
    ranks = scores
    if bias is not None:
        ranks += tl.load(bias + experts, mask=real, other=0).to(tl.float32)
    # A row of NaN must still name real and different experts, or the product would read astray.
    ranks = tl.where(real, tl.where(ranks > -1e30, ranks, -1e30), -float("inf"))
    places = tl.full((TILE,), -1, tl.int32)
    for choice in range(ACTIVE):
        best = experts == tl.min(tl.where(ranks == tl.max(ranks, 0), experts, TILE), 0)
        places = tl.where(best, choice, places)
        ranks = tl.where(best, -float("inf"), ranks)
    taken = places >= 0
    if NORMALISE:
        scores /= tl.sum(tl.where(taken, scores, 0.0), 0) + 1e-20
    tl.store(chosen + token * ACTIVE + places, experts, mask=taken)
    tl.store(weights + token * ACTIVE + places, scores * scale, mask=taken)


def route(logits: Tensor, bias: Tensor | None, routing: Routing) -> Routes:
    tokens, experts = logits.shape
    routes = Routes(
        logits.new_empty(tokens, routing.active, dtype=torch.int32),
        logits.new_empty(tokens, routing.active, dtype=torch.float32),
    )
    _route[(tokens,)](
        *(logits, bias, *routes, float(routing.scale), experts, next_power_of_2(experts)),
        *(routing.active, routing.sigmoid, routing.normalise),
        num_warps=1,
    )
    return routes


@triton.jit(do_not_specialize=["tokens"])
def _sort(chosen, sorted_rows, counts, tokens, ACTIVE: tl.constexpr, TILE: tl.constexpr):
    """Each expert collects its own rows. A token chooses it at most once, so they always fit."""
    expert = tl.program_id(0)
    count = tl.zeros((), tl.int32)
    for start in range(0, tokens * ACTIVE, TILE):
        rows = start + tl.arange(0, TILE)
        mine = tl.load(chosen + rows, mask=rows < tokens * ACTIVE, other=-1) == expert
        places = count + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(sorted_rows + expert * tokens + places, rows, mask=mine)
        count += tl.sum(mine.to(tl.int32), 0)
    tl.store(counts + expert, count)


@triton.jit
def _combine(
    outputs, weights, residual, out, WIDTH: tl.constexpr, ACTIVE: tl.constexpr, TILE: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    total = tl.load(residual + token * WIDTH + columns, mask=inside, other=0).to(tl.float32)
    for choice in tl.static_range(ACTIVE):
        row = token * ACTIVE + choice
        output = tl.load(outputs + row * WIDTH + columns, mask=inside, other=0).to(tl.float32)
        total += tl.load(weights + row) * output
    tl.store(out + token * WIDTH + columns, total.to(out.dtype.element_ty), mask=inside)


def mix(x: Tensor, routes: Routes, up: Matrix, down: Matrix, residual: Tensor) -> Tensor:
    (tokens, active), experts, width = routes.chosen.shape, len(up.weight), down.outputs
    by_expert = Sorted(routes.chosen.new_empty(experts, tokens), routes.chosen.new_empty(experts))
    _sort[(experts,)](routes.chosen, *by_expert, tokens, active, _TILE)
    inner = multiply_by_expert(x, up, by_expert, tokens * active)
    outputs = multiply_by_expert(inner, down, by_expert, tokens * active)
    out = torch.empty_like(residual)
    _combine[tokens, ceil_div(width, _TILE)](
        outputs, routes.weights, residual, out, width, active, _TILE
    )
    return out
