# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Rotates queries and keys, and writes keys and values to the cache, in one pass.

No sequence owns a padded token, so attention never writes its output. It is zeroed here.
"""

import triton
import triton.language as tl
from torch import Tensor

from chiasm_engine.config.shapes import BLOCK_TOKENS, Heads, ceil_div, next_power_of_2
from chiasm_engine.kernels.interface import KVCache, LatentInputs, Rotation
from chiasm_engine.kernels.triton.narrow import store_narrowed

_BLOCK = tl.constexpr(BLOCK_TOKENS)
_HEADS_AT_ONCE = 16
_ELEMENTS_AT_ONCE = 1024


@triton.jit
def _load_rotated(places, mask, cos, sin, HALF: tl.constexpr, TILE: tl.constexpr):
    """Both halves, in fp32, of the heads whose low halves are at `places`."""
    pairs = tl.arange(0, TILE)[None, :]
    c = tl.load(cos + pairs, mask=pairs < HALF, other=0).to(tl.float32)
    s = tl.load(sin + pairs, mask=pairs < HALF, other=0).to(tl.float32)
    low = tl.load(places, mask=mask, other=0).to(tl.float32)
    high = tl.load(places + HALF, mask=mask, other=0).to(tl.float32)
    return low * c - high * s, high * c + low * s


@triton.jit
def _store_halves(places, low, high, mask, HALF: tl.constexpr):
    store_narrowed(places, low, mask)
    store_narrowed(places + HALF, high, mask)


@triton.jit(do_not_specialize_on_alignment=["cos", "sin"])
def _rotate_in_place(
    qkv, cos, sin, STRIDE: tl.constexpr, TURNED: tl.constexpr, HALF: tl.constexpr,
    HEADS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head, pairs = (
        tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None],
        tl.arange(0, TILE)[None, :],
    )
    places, inside = (
        qkv + token * STRIDE + head * (2 * HALF) + pairs,
        (head < TURNED) & (pairs < HALF),
    )
    low, high = _load_rotated(places, inside, cos + token * HALF, sin + token * HALF, HALF, TILE)
    tl.debug_barrier()  # in a small tile, several warps hold the same elements
    _store_halves(places, low, high, inside, HALF)


def rotate_in_place(qkv: Tensor, heads: Heads, rotation: Rotation) -> None:
    """The whole of each query and key."""
    half, turned = heads.dim // 2, heads.query + heads.kv
    _rotate_in_place[len(qkv), ceil_div(turned, _HEADS_AT_ONCE)](
        qkv, *rotation, qkv.stride(0), turned, half, _HEADS_AT_ONCE, next_power_of_2(half)
    )


@triton.jit
def _load_turned(places, inside, cos, sin, PAIRS: tl.constexpr, TILE: tl.constexpr):
    """Whole heads in fp32, with their first `2 * PAIRS` elements rotated."""
    columns = tl.arange(0, TILE)[None, :]
    is_low, is_turned = columns < PAIRS, columns < 2 * PAIRS
    pairs = tl.where(is_low, columns, columns - PAIRS)
    c = tl.load(cos + pairs, mask=is_turned, other=1).to(tl.float32)
    s = tl.load(sin + pairs, mask=is_turned, other=0).to(tl.float32)
    own = tl.load(places, mask=inside, other=0).to(tl.float32)
    others = places + tl.where(is_low, PAIRS, -PAIRS)
    other = tl.load(others, mask=inside & is_turned, other=0).to(tl.float32)
    return own * c + tl.where(is_low, -other, other) * s


@triton.jit(do_not_specialize_on_alignment=["cos", "sin", "slots"])
def _rotate_and_store(
    queries, keys, values, cos, sin, key_pages, value_pages, slots, out,
    QUERY_STRIDE: tl.constexpr, KEY_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr,
    QUERY: tl.constexpr, KV: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr,
    HEADS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEADS
    head, columns = first + tl.arange(0, HEADS)[:, None], tl.arange(0, TILE)[None, :]
    slot, within = tl.load(slots + token).to(tl.int64), head * DIM + columns
    cos, sin, inside = cos + token * PAIRS, sin + token * PAIRS, (head < QUERY) & (columns < DIM)
    turned = _load_turned(queries + token * QUERY_STRIDE + within, inside, cos, sin, PAIRS, TILE)
    store_narrowed(out + token * (QUERY * DIM) + within, tl.where(slot >= 0, turned, 0.0), inside)
    if keys is not None:  # noqa: SIM102  # this condition is settled when compiling
        if (slot >= 0) & (first < KV):
            is_kv = (head < KV) & (columns < DIM)
            at = ((slot // _BLOCK * KV + head) * _BLOCK + slot % _BLOCK) * DIM + columns
            key = _load_turned(keys + token * KEY_STRIDE + within, is_kv, cos, sin, PAIRS, TILE)
            value = tl.load(values + token * VALUE_STRIDE + within, mask=is_kv, other=0)
            store_narrowed(key_pages + at, key, is_kv)
            store_narrowed(value_pages + at, value.to(tl.float32), is_kv)


def rotate_and_store(
    queries: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
    rotation: Rotation,
    cache: KVCache,
    slots: Tensor,
) -> Tensor:
    (tokens, heads, dim), out = queries.shape, queries.new_empty(queries.shape)
    strides = [0 if x is None else x.stride(0) for x in (queries, keys, values)]
    tile = next_power_of_2(dim)
    at_once = max(1, _ELEMENTS_AT_ONCE // tile)
    _rotate_and_store[tokens, ceil_div(heads, at_once)](
        *(queries, keys, values, *rotation, *cache, slots, out, *strides),
        *(heads, cache[0].shape[1], dim, rotation.cos.shape[1], at_once, tile),
    )
    return out


@triton.jit(do_not_specialize_on_alignment=["cos", "sin", "slots"])
def _rotate_and_store_latent(
    rope_queries, latents, rope_keys, cos, sin, cache, slots, out,
    HEADS: tl.constexpr, RANK: tl.constexpr, HALF: tl.constexpr,
    HEADS_TILE: tl.constexpr, RANK_TILE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head, pairs = tl.arange(0, HEADS_TILE)[:, None], tl.arange(0, TILE)[None, :]
    cos, sin = cos + token * HALF, sin + token * HALF
    places, inside = rope_queries + (token * HEADS + head) * (2 * HALF) + pairs, pairs < HALF
    low, high = _load_rotated(places, inside & (head < HEADS), cos, sin, HALF, TILE)
    tl.debug_barrier()  # in a small tile, several warps hold the same elements
    _store_halves(places, low, high, inside & (head < HEADS), HALF)

    slot, ranks = tl.load(slots + token).to(tl.int64), tl.arange(0, RANK_TILE)
    if slot >= 0:
        row = cache + slot * (RANK + 2 * HALF)
        latent = tl.load(latents + token * RANK + ranks, mask=ranks < RANK, other=0)
        store_narrowed(row + ranks, latent.to(tl.float32), ranks < RANK)
        key = rope_keys + token * (2 * HALF) + pairs
        key_low, key_high = _load_rotated(key, inside, cos, sin, HALF, TILE)
        _store_halves(row + RANK + pairs, key_low, key_high, inside, HALF)
    else:
        for index in range(HEADS):
            outputs = out + (token * HEADS + index) * RANK + ranks
            store_narrowed(outputs, tl.zeros((RANK_TILE,), tl.float32), ranks < RANK)


def rotate_and_store_latent(
    inputs: LatentInputs, rotation: Rotation, cache: Tensor, slots: Tensor, out: Tensor
) -> None:
    tokens, rank = inputs.latents.shape
    sizes = (inputs.queries.shape[1] // rank, rank, inputs.rope_keys.shape[1] // 2)
    _rotate_and_store_latent[(tokens,)](
        *inputs[1:], *rotation, cache, slots, out, *sizes, *map(next_power_of_2, sizes)
    )
