"""Memory for packed weights and KV caches.

A decode step reads every weight once. With 4 KiB pages, it would miss the TLB at each of them.
"""

import contextlib
import math
import mmap
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from chiasm_engine.config.shapes import ceil_div

_SLAB_BYTES = 64 << 20
_CACHE_LINE = 64


class HugePageSlabs:
    """A slab is unmapped when its last tensor dies, and its unused end is never resident."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        used = math.prod(shape) * dtype.itemsize
        size = ceil_div(used, _CACHE_LINE) * _CACHE_LINE
        if size > len(self._rest):
            slab = mmap.mmap(-1, max(size, _SLAB_BYTES), mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # a system without huge pages
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(slab, dtype=torch.uint8)
        place, self._rest = self._rest[:used], self._rest[size:]
        return place.view(dtype).view(shape)

    @contextlib.contextmanager
    def tentatively(self) -> Iterator[Callable[[], object]]:
        """Takes back what was allocated inside, unless the yielded function was called."""
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, self, "_rest", self._rest)
            yield undo.pop_all
