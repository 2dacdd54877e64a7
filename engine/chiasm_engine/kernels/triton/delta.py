# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""The gated delta rule, which updates each sequence's state in place in its slot.

`fla-core` takes and returns states by place in the batch. A captured step would have to gather
and scatter a state for every sequence of its bucket, padding included, which at least triples the
memory traffic that bounds decoding. Its chunked kernel also tunes itself at run time.

A program owns some columns of one head's state, and keeps them in registers. Both kernels are
launched for every sequence, and each leaves the other's alone, so the host never reads a length.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_engine.config.shapes import DeltaShape, ceil_div, next_power_of_2
from chiasm_engine.kernels.interface import Decay, StateBatch

_COLUMNS = 32
_MOST_SINGLE_TOKENS = 8  # a sequence with more takes them in chunks
_CHUNK_LEVELS = 4  # a chunk has 2**4 tokens; with more, registers spill


@triton.jit
def _load_gates(gates, rates, biases, rows, live, head, HEADS: tl.constexpr):
    """The logarithm of the decay, and the strength of the update. Both are 0 where not `live`."""
    places = gates + rows * 2 * HEADS + head
    strength = tl.sigmoid(tl.load(places, mask=live, other=0).to(tl.float32))
    step = tl.load(places + HEADS, mask=live, other=0).to(tl.float32) + tl.load(biases + head)
    small = tl.exp(-tl.abs(step))
    # log(1 + small) would lose the slow decays, which are the ones that add up.
    rest = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    decay = -tl.load(rates + head) * (tl.maximum(step, 0.0, tl.PropagateNan.ALL) + rest)
    return tl.where(live, decay, 0.0), tl.where(live, strength, 0.0)


@triton.jit
def _by_token(
    qkv, gates, rates, biases, states, query_starts, slots, out,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, DIM: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, MOST_SINGLE: tl.constexpr,
):  # fmt: skip
    head, sequence = tl.program_id(1), tl.program_id(2)
    start = tl.load(query_starts + sequence).to(tl.int64)
    end = tl.load(query_starts + sequence + 1).to(tl.int64)
    if (end == start) | (end - start > MOST_SINGLE):
        return
    rows, columns = tl.arange(0, ROWS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (rows < KEY_DIM)[:, None] & (columns < DIM)[None, :]
    own = states + (tl.load(slots + sequence).to(tl.int64) * HEADS + head) * KEY_DIM * DIM
    places = own + rows[:, None] * DIM + columns[None, :]
    state = tl.load(places, mask=inside, other=0)
    for token in range(start, end):
        inputs = qkv + token * (2 * KEY_HEADS * KEY_DIM + HEADS * DIM)
        queries = inputs + head // (HEADS // KEY_HEADS) * KEY_DIM + rows
        q = tl.load(queries, mask=rows < KEY_DIM, other=0).to(tl.float32)
        k = tl.load(queries + KEY_HEADS * KEY_DIM, mask=rows < KEY_DIM, other=0).to(tl.float32)
        values = inputs + 2 * KEY_HEADS * KEY_DIM + head * DIM + columns
        v = tl.load(values, mask=columns < DIM, other=0).to(tl.float32)
        q *= tl.math.rsqrt((tl.sum(q * q, 0) + 1e-6) * KEY_DIM)
        k *= tl.math.rsqrt(tl.sum(k * k, 0) + 1e-6)
        decay, strength = _load_gates(gates, rates, biases, token, token < end, head, HEADS)
        state *= tl.exp(decay)
        state += k[:, None] * (strength * (v - tl.sum(state * k[:, None], 0)))[None, :]
        mixed = tl.sum(state * q[:, None], 0).to(out.dtype.element_ty)
        tl.store(out + (token * HEADS + head) * DIM + columns, mixed, mask=columns < DIM)
    tl.store(places, state, mask=inside)


@triton.jit
def _product(a, b, TYPE: tl.constexpr):
    return tl.dot(a.to(TYPE), b.to(TYPE))


@triton.jit
def _invert(lower, TYPE: tl.constexpr, LEVELS: tl.constexpr):
    """The inverse of the identity plus `lower`, which is zero from the diagonal up.

    Each level joins pairs of inverted blocks. Unlike a power series, it has no terms that grow
    when the keys are alike.
    """
    each = tl.arange(0, 1 << LEVELS)
    apart = each[:, None] ^ each[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        corners = tl.where(apart >> level == 1, lower, 0.0)
        inverse -= _product(_product(inverse, corners, TYPE), inverse, TYPE)
    return inverse


@triton.jit
def _by_chunk(
    qkv, gates, rates, biases, states, query_starts, slots, out,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, DIM: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, MOST_SINGLE: tl.constexpr, LEVELS: tl.constexpr,
):  # fmt: skip
    """Each update depends linearly on the chunk's earlier ones: a triangular system gives all."""
    TYPE: tl.constexpr = out.dtype.element_ty
    head, sequence = tl.program_id(1), tl.program_id(2)
    start, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    if end - start <= MOST_SINGLE:
        return
    rows, columns = tl.arange(0, ROWS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (rows < KEY_DIM)[:, None] & (columns < DIM)[None, :]
    own = states + (tl.load(slots + sequence).to(tl.int64) * HEADS + head) * KEY_DIM * DIM
    state = tl.load(own + rows[:, None] * DIM + columns[None, :], mask=inside, other=0)
    each = tl.arange(0, 1 << LEVELS)
    later = each[:, None] > each[None, :]
    for first in range(start, end, 1 << LEVELS):
        tokens, live = (first + each).to(tl.int64), first + each < end
        inputs = qkv + tokens[:, None] * (2 * KEY_HEADS * KEY_DIM + HEADS * DIM)
        queries = inputs + head // (HEADS // KEY_HEADS) * KEY_DIM + rows[None, :]
        in_keys = live[:, None] & (rows < KEY_DIM)[None, :]
        in_values = live[:, None] & (columns < DIM)[None, :]
        q = tl.load(queries, mask=in_keys, other=0).to(tl.float32)
        k = tl.load(queries + KEY_HEADS * KEY_DIM, mask=in_keys, other=0).to(tl.float32)
        values = inputs + 2 * KEY_HEADS * KEY_DIM + head * DIM + columns[None, :]
        v = tl.load(values, mask=in_values, other=0)
        q = (q * tl.math.rsqrt(tl.sum(q * q, 1) + 1e-6)[:, None]).to(TYPE)
        k = (k * tl.math.rsqrt(tl.sum(k * k, 1) + 1e-6)[:, None]).to(TYPE)
        decay, strength = _load_gates(gates, rates, biases, tokens, live, head, HEADS)

        # What is left at token i of token j's update, and of the state that the chunk began with.
        so_far, total = tl.cumsum(decay, 0), tl.sum(decay, 0)
        between = tl.where(later, so_far[:, None] - so_far[None, :], 0.0)
        fading = tl.where(each[:, None] >= each[None, :], tl.exp(between), 0.0)
        kept, kept_at_end = tl.exp(so_far)[:, None], tl.exp(total - so_far)[:, None]

        overlaps = _product(k, tl.trans(k), TYPE) * fading * strength[:, None]
        inverse = _invert(tl.where(later, overlaps, 0.0), TYPE, LEVELS)
        errors = strength[:, None] * (v - kept * _product(k, state, TYPE))
        updates = _product(inverse, errors, TYPE)
        scores = _product(q, tl.trans(k), TYPE) * fading
        mixed = (kept * _product(q, state, TYPE) + _product(scores, updates, TYPE)) * KEY_DIM**-0.5
        outputs = out + (tokens[:, None] * HEADS + head) * DIM + columns[None, :]
        tl.store(outputs, mixed.to(TYPE), mask=in_values)
        state *= tl.exp(total)
        state += _product(tl.trans(k), updates * kept_at_end, TYPE)
    tl.store(own + rows[:, None] * DIM + columns[None, :], state, mask=inside)


def delta_rule(
    qkv: Tensor, gates: Tensor, decay: Decay, shape: DeltaShape, states: Tensor, batch: StateBatch
) -> Tensor:
    out = qkv.new_empty(len(qkv), shape.value_heads * shape.value_dim)
    grid = ceil_div(shape.value_dim, _COLUMNS), shape.value_heads, len(batch.slots)
    sizes = shape.key_heads, shape.value_heads, shape.key_dim, shape.value_dim
    tile = max(16, next_power_of_2(shape.key_dim)), _COLUMNS
    arguments = qkv, gates, *decay, states, *batch, out, *sizes, *tile
    if qkv.dtype == torch.float32:  # chunks pay only with tensor cores
        _by_token[grid](*arguments, 2**31 - 1, num_stages=1)
    else:
        _by_token[grid](*arguments, _MOST_SINGLE_TOKENS, num_stages=1)
        _by_chunk[grid](*arguments, _MOST_SINGLE_TOKENS, _CHUNK_LEVELS, num_stages=2)
    return out
