"""Describes tensors to the native library, and checks that they lie as it expects."""

import torch
from torch import Tensor

from chiasm_engine.config.shapes import BLOCK_TOKENS, Heads, ceil_div
from chiasm_engine.kernels.interface import KVCache, PagedBatch, StateBatch
from chiasm_engine.kernels.native.library import BatchLayout, CacheLayout, HeadRows, StateLayout


def address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int | None:
    if tensor is None:
        return None
    if tensor.dtype != dtype or not tensor.is_contiguous():
        raise ValueError(f"native kernels take contiguous {dtype} tensors")
    return tensor.data_ptr()


def batch_layout(batch: PagedBatch) -> BatchLayout:
    pointers = (address(indices, torch.int32) for indices in batch)
    return BatchLayout(*pointers, len(batch.slots), *batch.block_tables.shape)


def state_layout(batch: StateBatch) -> StateLayout:
    return StateLayout(*(address(indices, torch.int32) for indices in batch), len(batch.slots))


def stretch_address(rows: Tensor) -> int:
    """For a stretch of wider rows, whose stride is passed beside it."""
    if rows.dtype != torch.float32 or (rows.stride(1) != 1 and rows.shape[1] > 1):
        raise ValueError("native kernels take rows of adjacent float32 numbers")
    return rows.data_ptr()


def cache_shapes(blocks: int, heads: Heads) -> list[tuple[int, ...]]:
    return [
        (blocks, heads.kv, heads.dim, BLOCK_TOKENS),
        (blocks, heads.kv, ceil_div(heads.dim, 16), BLOCK_TOKENS, 16),
    ]


def cache_fields(cache: KVCache) -> list[int | None]:
    """The addresses, and then whether they hold fp8."""
    fp8 = cache[0].dtype == torch.uint8
    return [*(address(pages, torch.uint8 if fp8 else torch.float32) for pages in cache), fp8]


def cache_layout(cache: KVCache) -> CacheLayout:
    return CacheLayout(*cache_fields(cache), *cache[0].shape[1:3])


def head_rows(x: Tensor | None) -> HeadRows:
    if x is None:
        return HeadRows()
    if (
        x.dtype != torch.float32
        or x.stride(2) != 1
        or (x.stride(1) != x.shape[2] and x.shape[1] > 1)
    ):
        raise ValueError("native kernels take fp32 heads that lie side by side")
    return HeadRows(x.data_ptr(), x.shape[1], x.stride(0))
