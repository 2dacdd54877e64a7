# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Attention over the paged cache: one kernel for prefill and decode, plain and latent.

A row is one query head of one token. The rows of a sequence that share a KV head are cut into
tiles, so that each key is read once for all of them. When that gives too few programs, as in
decode, the context is split as well, and a second kernel merges the parts. The grid depends on
tensors' shapes alone, and the kernel divides the lengths that it finds.

A step with prompts is launched twice, with tall tiles for them and with decode's tiles for the
sequences of one token. The kernel finds out which is which, so a graph serves any mix.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_engine.config.shapes import BLOCK_TOKENS, Heads, ceil_div, next_power_of_2
from chiasm_engine.kernels.interface import AttentionSpec, PagedBatch
from chiasm_engine.kernels.triton.narrow import FP8_SHRINK, widen

_BLOCK = tl.constexpr(BLOCK_TOKENS)
_SEQUENCES_AT_ONCE = tl.constexpr(256)
_MOST_SPLITS = 64
_THIN_PROGRAMS_PER_PROCESSOR = 4
_LEAST_DOT = 16
# The sequences that a launch takes: all, those of one token, or the others.
_ALL, _SINGLES, _LONGER = map(tl.constexpr, range(3))


class _Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


@triton.jit
def _sequence_of(tile, query_starts, sequences, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """Sequence s's tiles start at `its first row // ROWS + s`: enough for each, with no table."""
    begun = tl.zeros((_SEQUENCES_AT_ONCE,), tl.int32)
    for start in range(0, sequences, _SEQUENCES_AT_ONCE):
        each = start + tl.arange(0, _SEQUENCES_AT_ONCE)
        first_rows = tl.load(query_starts + each, mask=each < sequences, other=0) * GROUP
        begun += ((each < sequences) & (first_rows // ROWS + each <= tile)).to(tl.int32)
    return tl.sum(begun, 0) - 1


@triton.jit
def _is_single(token, query_starts, sequences):
    found = tl.zeros((_SEQUENCES_AT_ONCE,), tl.int32)
    for start in range(0, sequences, _SEQUENCES_AT_ONCE):
        each = start + tl.arange(0, _SEQUENCES_AT_ONCE)
        firsts = tl.load(query_starts + each, mask=each < sequences, other=-1)
        ends = tl.load(query_starts + each + 1, mask=each < sequences, other=-1)
        found += ((firsts == token) & (ends == token + 1)).to(tl.int32)
    return tl.sum(found, 0) > 0


@triton.jit
def _load_rows(starts, live, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """Masked rather than weighed by zero, because an unwritten slot may hold NaN."""
    columns = tl.arange(0, TILE)[None, :]
    mask = live[:, None]
    if WIDTH < TILE:
        mask &= columns < WIDTH
    return tl.load(starts[:, None] + columns, mask=mask, other=0)


@triton.jit(
    do_not_specialize=["sequences", "table_stride"],
    do_not_specialize_on_alignment=["query_starts", "context_lengths", "block_tables", "ahead"],
)
def _attend(
    queries, rope_queries, keys, values, out, log_totals,
    query_starts, context_lengths, block_tables, ahead, sequences, table_stride, scale,
    QUERY_STRIDE: tl.constexpr, KV: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, ROPE: tl.constexpr, DIM_TILE: tl.constexpr, ROPE_TILE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, WINDOW: tl.constexpr, TAKES: tl.constexpr,
):  # fmt: skip
    # Last first: a prompt's late tiles are its longest, and should not be left to the end.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    TOKEN_TILES: tl.constexpr = (GROUP + ROWS - 1) // ROWS
    if TAKES == _SINGLES:
        sequence = tile // TOKEN_TILES
    else:
        sequence = _sequence_of(tile, query_starts, sequences, GROUP, ROWS)
    first_token = tl.load(query_starts + sequence)
    tokens = tl.load(query_starts + sequence + 1) - first_token
    earlier = tl.load(context_lengths + sequence) - tokens
    if TAKES == _SINGLES:
        first_row = tile % TOKEN_TILES * ROWS
        is_idle = tokens != 1
    else:
        first_row = (tile - first_token * GROUP // ROWS - sequence) * ROWS
        is_idle = first_row >= tokens * GROUP
        if TAKES == _LONGER:
            is_idle |= tokens == 1
    if is_idle:
        return

    rows = first_row + tl.arange(0, ROWS)
    live = rows < tokens * GROUP
    token, head = (first_token + rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP
    out_rows = token * (KV * GROUP) + head
    q = _load_rows(queries + token * QUERY_STRIDE + head * DIM, live, DIM, DIM_TILE)
    if rope_queries is not None:
        rope_q = _load_rows(rope_queries + out_rows * ROPE, live, ROPE, ROPE_TILE)
    REGAIN: tl.constexpr = FP8_SHRINK if keys.dtype.element_ty == tl.uint8 else 1.0

    visible = earlier + tl.minimum((first_row + ROWS - 1) // GROUP + 1, tokens)
    own = earlier + rows // GROUP
    last_seen = own
    if ahead is not None:
        last_seen += tl.load(ahead + token, mask=live, other=0)
        visible = tl.max(tl.where(live, last_seen, 0), 0) + 1
    oldest, skipped = 0, 0  # the first key that any row sees, and the whole tiles before it
    if WINDOW:
        oldest = tl.maximum(earlier + first_row // GROUP - WINDOW + 1, 0)
        skipped = oldest // KEYS * KEYS
    span = ((visible - skipped + splits - 1) // splits + KEYS - 1) // KEYS * KEYS
    start = skipped + split * span
    end = tl.minimum(start + span, visible)
    last_seen = tl.minimum(last_seen, end - 1)
    table = block_tables + sequence.to(tl.int64) * table_stride
    peaks = tl.full((ROWS,), -1e30, tl.float32)  # finite, so that a row that sees nothing is 0
    totals = tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, DIM_TILE), tl.float32)
    # Counting from 0, or Triton 3.9 loses track of alignment and loads one number at a time.
    for offset in range(0, end - start, KEYS):
        positions = start + offset + tl.arange(0, KEYS)
        written = positions < end
        if WINDOW:
            written &= positions >= oldest
        blocks = tl.load(table + positions // _BLOCK, mask=written, other=0).to(tl.int64)
        at = ((blocks * KV + kv_head) * _BLOCK + positions % _BLOCK) * (DIM + ROPE)
        k = widen(_load_rows(keys + at, written, DIM, DIM_TILE), q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if rope_queries is None:
            v = widen(_load_rows(values + at, written, DIM, DIM_TILE), q.dtype)
        else:
            rope_k = widen(_load_rows(keys + at + DIM, written, ROPE, ROPE_TILE), q.dtype)
            scores = tl.dot(rope_q, tl.trans(rope_k), scores, input_precision="ieee")
            v = k
        seen = positions[None, :] <= last_seen[:, None]
        if WINDOW:
            seen &= positions[None, :] > own[:, None] - WINDOW
        scores = tl.where(seen, scores * (scale * REGAIN), -float("inf"))
        new_peaks = tl.maximum(peaks, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peaks[:, None]), tl.exp2(peaks - new_peaks)
        totals = totals * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(q.dtype), v, mixed * decay[:, None], input_precision="ieee")
        peaks = new_peaks

    totals = tl.where(totals == 0, 1.0, totals)
    mixed *= (1.0 / totals * REGAIN)[:, None]
    if TAKES == _SINGLES and log_totals is not None:  # parts for every token would be too large
        out_rows = sequence.to(tl.int64) * (KV * GROUP) + head
    parts, columns = out_rows * splits + split, tl.arange(0, DIM_TILE)[None, :]
    places = out + parts[:, None] * DIM + columns
    tl.store(places, mixed.to(out.dtype.element_ty), mask=live[:, None] & (columns < DIM))
    if log_totals is not None:
        tl.store(log_totals + parts, peaks + tl.log2(totals), mask=live)


@triton.jit(
    do_not_specialize=["sequences", "splits"],
    do_not_specialize_on_alignment=["slots", "query_starts"],
)
def _merge(
    partials, log_totals, slots, query_starts, out, sequences, splits,
    HEADS: tl.constexpr, DIM: tl.constexpr, SPLITS: tl.constexpr, TILE: tl.constexpr,
    TAKES: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if TAKES == _SINGLES:
        token = tl.load(query_starts + row // HEADS).to(tl.int64)
        has_parts = tl.load(query_starts + row // HEADS + 1) == token + 1
    else:
        token = row // HEADS
        has_parts = tl.load(slots + token) >= 0  # padding has none
        if TAKES == _LONGER:
            has_parts &= _is_single(token, query_starts, sequences) == 0
    if has_parts == 0:
        return

    each, columns = tl.arange(0, SPLITS), tl.program_id(1) * TILE + tl.arange(0, TILE)
    logs = tl.load(log_totals + row * splits + each, mask=each < splits, other=-float("inf"))
    places = partials + (row * splits + each)[:, None] * DIM + columns[None, :]
    parts = tl.load(places, mask=(each < splits)[:, None] & (columns < DIM)[None, :], other=0)
    weights = tl.exp2(logs - tl.max(logs, 0))
    mixed = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    merged = out + (token * HEADS + row % HEADS) * DIM + columns
    tl.store(merged, mixed.to(out.dtype.element_ty), mask=columns < DIM)


def _dot_width(width: int) -> int:
    return max(next_power_of_2(width), _LEAST_DOT)


def _choose_tile(decoding: bool, dim: int, dtype: torch.dtype) -> _Tile:
    """Each fits the 99 KiB of shared memory that sm_86 gives a program."""
    if dtype == torch.float32:  # no tensor cores, so sums and operands are all in registers
        return _Tile(16, 16, 8, 1) if dim > 64 else _Tile(16, 32, 4, 2)
    if dim > 128:
        return _Tile(16, 32, 4, 3) if decoding else _Tile(32, 32, 8, 3)
    return _Tile(16, 64, 4, 3) if decoding else _Tile(128, 64, 8, 3)


def attend(
    queries: Tensor,
    rope_queries: Tensor | None,
    keys: Tensor,
    values: Tensor | None,
    heads: Heads,
    spec: AttentionSpec,
    batch: PagedBatch,
    out: Tensor,
    processors: int,
) -> None:
    """With `rope_queries` there are no `values`: a key is a value and then a rotated part."""
    (tokens, stride), (sequences, most_blocks) = queries.shape, batch.block_tables.shape
    group, rope = heads.query // heads.kv, keys.shape[-1] - heads.dim
    for takes in (_ALL.value,) if tokens <= 2 * sequences else (_LONGER.value, _SINGLES.value):
        tile = _choose_tile(takes != _LONGER.value, heads.dim, queries.dtype)
        if takes == _SINGLES.value:
            most_tokens = sequences
            tiles = busy_tiles = sequences * ceil_div(group, tile.rows)
        else:
            most_tokens, full_tiles = tokens, tokens * group // tile.rows
            tiles = full_tiles + sequences
            busy_tiles = max(full_tiles, sequences if takes == _ALL.value else 1)
        thin = tile.rows == _LEAST_DOT  # a taller tile fills a processor, and its parts are large
        programs = processors * (_THIN_PROGRAMS_PER_PROCESSOR if thin else 1)
        splits = min(
            ceil_div(programs, busy_tiles * heads.kv),
            ceil_div(spec.window or most_blocks * BLOCK_TOKENS, tile.keys),
            _MOST_SPLITS,
        )
        partials, log_totals = out, None
        if splits > 1:
            shape = most_tokens * heads.query, splits, heads.dim
            partials = out.new_empty(shape, dtype=torch.float32)
            log_totals = partials.new_empty(shape[:2])
        _attend[tiles, heads.kv, splits](
            *(queries, rope_queries, keys, values, partials, log_totals, *batch[1:], spec.ahead),
            *(sequences, batch.block_tables.stride(0), spec.scale * math.log2(math.e)),
            *(stride, heads.kv, group, heads.dim, rope, _dot_width(heads.dim), _dot_width(rope)),
            *(tile.rows, tile.keys, spec.window, takes),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        if splits > 1:
            columns = min(_dot_width(heads.dim), 128)
            _merge[len(partials), ceil_div(heads.dim, columns)](
                *(partials, log_totals, batch.slots, batch.query_starts, out, sequences, splits),
                *(heads.query, heads.dim, 8 if splits <= 8 else _MOST_SPLITS, columns, takes),
            )
