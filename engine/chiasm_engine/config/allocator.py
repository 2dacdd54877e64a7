"""Tunes glibc's allocator for processes that free large arrays and soon need them again."""

import contextlib
import ctypes

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def keep_freed_memory(most_bytes: int) -> None:
    """Or else glibc would return each array to the system, only to fault it in again."""
    with contextlib.suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, most_bytes // 4)
        mallopt(_M_TRIM_THRESHOLD, most_bytes)
        mallopt(_M_TOP_PAD, most_bytes // 2)  # other threads' heaps obey only this
