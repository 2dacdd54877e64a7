"""Tunes a whole process's memory allocator and garbage collector."""

import contextlib
import ctypes
import gc

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def keep_freed_memory(most_bytes: int) -> None:
    """Or else glibc would return each array to the system, only to fault it in again."""
    with contextlib.suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, most_bytes // 4)
        mallopt(_M_TRIM_THRESHOLD, most_bytes)
        mallopt(_M_TOP_PAD, most_bytes // 2)  # other threads' heaps obey only this


def collect_less_often() -> None:
    """A step's objects for many streams would each time set off a collection, and survive it.

    Real garbage still brings a full collection after about as many objects as by default.
    """
    gc.set_threshold(10_000, 2, 2)


def freeze_start_up_objects() -> None:
    """A full collection that visits all of torch's objects stops every stream for 0.15 s."""
    gc.collect()
    gc.freeze()
