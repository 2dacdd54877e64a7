"""Loads the compiled library and mirrors `src/chiasm.h`. Imports no torch."""

import ctypes
import functools
import mmap
import os
import stat
import time
import weakref
from ctypes import c_double, c_int64, c_void_p
from pathlib import Path
from typing import Any, ClassVar

from chiasm_engine.errors import StartupError
from chiasm_engine.kernels.native.build import library_path

BOARD_BYTES = 8192
MISSING_WARNING = (
    "the native CPU kernels were not built from this source, so the slower torch reference "
    "operations will serve; install a C compiler and reinstall chiasm to get them"
)


def _fields(pointers: str, integers: str) -> list[tuple[str, Any]]:
    return [
        *((name, c_void_p) for name in pointers.split()),
        *((name, c_int64) for name in integers.split()),
    ]


class KernelArgs(ctypes.Structure):
    symbol: ClassVar[str]


class PackedMatrix(ctypes.Structure):
    _fields_ = _fields(
        "weight scales zeros bias",
        "groups depth columns panels format activation scale_depth note_words",
    )


class BatchLayout(ctypes.Structure):
    _fields_ = _fields(
        "slots query_starts context_lengths block_tables", "tokens sequences table_stride"
    )


class HeadRows(ctypes.Structure):
    _fields_ = _fields("numbers", "heads stride")


class CacheLayout(ctypes.Structure):
    _fields_ = _fields("keys values", "fp8 heads head_dim")


class LinearArgs(KernelArgs):
    symbol = "chiasm_linear"
    _fields_ = (*_fields("x residual out", "rows"), ("matrix", PackedMatrix))


class LoraTermLayout(ctypes.Structure):
    _fields_ = _fields("down up", "slot first_rank rank first_input inputs first_output outputs")


class LoraArgs(KernelArgs):
    symbol = "chiasm_add_lora"
    _fields_ = _fields("x out slots order thin terms", "count most_terms rows inputs ranks outputs")


class ActivateArgs(KernelArgs):
    symbol = "chiasm_activate"
    _fields_ = _fields("x out", "rows width activation")


class CompactArgs(KernelArgs):
    symbol = "chiasm_compact"
    _fields_ = _fields("weights out notes", "panels depth note_words")


class CompactRowsArgs(KernelArgs):
    symbol = "chiasm_compact_rows"
    _fields_ = (*_fields("rows out", "count"), ("matrix", PackedMatrix))


class RouteArgs(KernelArgs):
    symbol = "chiasm_route"
    _fields_ = (
        *_fields("logits bias chosen weights", "tokens experts active sigmoid normalise"),
        ("scale", c_double),
    )


class ExpertsArgs(KernelArgs):
    symbol = "chiasm_experts"
    _fields_ = (
        *_fields("x residual weights chosen places sorted inner out", "tokens active"),
        *(("up", PackedMatrix), ("down", PackedMatrix)),
    )


class NormArgs(KernelArgs):
    symbol = "chiasm_norm"
    _fields_ = (*_fields("x weight bias out", "rows width group stride"), ("epsilon", c_double))


class StoreArgs(KernelArgs):
    symbol = "chiasm_rotate_and_store"
    _fields_ = (
        *_fields("cos sin", "pairs"),
        *((name, HeadRows) for name in ("queries", "keys", "values")),
        *(("cache", CacheLayout), ("batch", BatchLayout)),
    )


class AttentionArgs(KernelArgs):
    symbol = "chiasm_attention"
    _fields_ = (
        *_fields("out ahead", "causal window"),
        *(("scale", c_double), ("queries", HeadRows)),
        *(("cache", CacheLayout), ("batch", BatchLayout)),
    )


class LatentAttentionArgs(KernelArgs):
    symbol = "chiasm_latent_attention"
    _fields_ = (
        *_fields(
            "queries rope_queries latents rope_keys cos sin out cache", "fp8 heads rank rope_dim"
        ),
        *(("scale", c_double), ("batch", BatchLayout)),
    )


class StateLayout(ctypes.Structure):
    _fields_ = _fields("query_starts slots", "sequences")


class ConvolveArgs(KernelArgs):
    symbol = "chiasm_convolve"
    _fields_ = (*_fields("x weight history out", "x_stride taps channels"), ("batch", StateLayout))


class DeltaRuleArgs(KernelArgs):
    symbol = "chiasm_delta_rule"
    _fields_ = (
        *_fields("qkv gates rates biases states out", "key_heads value_heads key_dim value_dim"),
        ("batch", StateLayout),
    )


class GateArgs(KernelArgs):
    symbol = "chiasm_gate"
    _fields_ = _fields("x gates out", "rows width gate_width gate_stride silu")


class SampleArgs(KernelArgs):
    symbol = "chiasm_sample"
    _fields_ = _fields("logits temperatures noise_keys out", "rows vocabulary")


class PenaliseArgs(KernelArgs):
    symbol = "chiasm_penalise"
    _fields_ = _fields("logits counts sources amounts", "rows vocabulary")


class ResizeArgs(ctypes.Structure):
    _fields_ = _fields("pixels out firsts weights scratch", "height width outputs taps")


class RecordedCall(ctypes.Structure):
    _fields_ = _fields("kernel args", "")


def open_library(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    signatures: dict[str, tuple[Any, list[Any]]] = {
        **{args.symbol: (None, [c_void_p, c_void_p]) for args in KernelArgs.__subclasses__()},
        "chiasm_replay": (None, [c_void_p, c_void_p, c_int64]),
        "chiasm_resize_across": (None, [c_void_p]),
        "chiasm_resize_down": (None, [c_void_p]),
        "chiasm_pool_create": (c_void_p, [c_int64, c_void_p]),
        "chiasm_pool_destroy": (None, [c_void_p]),
        "chiasm_pool_share": (c_int64, [c_void_p]),
        "chiasm_pool_rest": (c_int64, [c_void_p]),
        "chiasm_lanes": (c_int64, []),
        "chiasm_widest_lanes": (c_int64, []),
    }
    for symbol, (result, arguments) in signatures.items():
        function = getattr(library, symbol)
        function.restype, function.argtypes = result, arguments
    return library


@functools.cache
def best_library() -> ctypes.CDLL | None:
    """The build with the widest vectors that this processor runs, if the package has any.

    The variable that holds torch to narrower ones holds these kernels too.
    """
    most = {"default": 4, "avx2": 8}.get(os.environ.get("ATEN_CPU_CAPABILITY", ""), 16)
    try:
        widest = open_library(library_path(4)).chiasm_widest_lanes()
        return open_library(library_path(min(widest, most)))
    except (OSError, AttributeError):  # a build of older source lacks symbols
        return None


def open_core_board(path: Path) -> int:
    """A descriptor of the file that holds the core leases. It refuses to write to any other file.

    `/proc/self/fd/N` is the one link that is followed: it names what this process has open.
    """
    is_descriptor = path.parent == Path("/proc/self/fd")
    try:
        descriptor = os.open(
            path, os.O_RDWR | (0 if is_descriptor else os.O_CREAT | os.O_NOFOLLOW), 0o600
        )
    except OSError as error:
        cause = "it is a link" if path.is_symlink() else error.strerror
        raise StartupError(f"cannot use {path} for core leases: {cause}") from error
    status = os.fstat(descriptor)
    is_own = stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()
    if not is_own or status.st_nlink > 1 or status.st_size not in (0, BOARD_BYTES):
        os.close(descriptor)
        raise StartupError(f"cannot use {path} for core leases: another file is in its place")
    os.ftruncate(descriptor, BOARD_BYTES)
    return descriptor


@functools.cache
def _map_board(path: Path | None) -> mmap.mmap:
    if path is None:
        return mmap.mmap(-1, BOARD_BYTES)
    descriptor = open_core_board(path)
    try:
        return mmap.mmap(descriptor, BOARD_BYTES)
    finally:
        os.close(descriptor)


class ThreadPool:
    """Runs kernels for one Python thread at a time, without the GIL.

    Pools share their cores with those that name the same `core_board` file or, given none, with
    the other pools of this process.
    """

    def __init__(self, library: ctypes.CDLL, threads: int, core_board: Path | None = None) -> None:
        self._library = library
        board = ctypes.addressof(ctypes.c_char.from_buffer(_map_board(core_board)))
        self._pool = library.chiasm_pool_create(threads, board)
        if not self._pool:
            raise MemoryError("cannot allocate the kernel thread pool")
        # At exit a daemon thread may still be inside a kernel.
        weakref.finalize(self, library.chiasm_pool_destroy, self._pool).atexit = False

    def run(self, args: KernelArgs) -> None:
        getattr(self._library, args.symbol)(self._pool, ctypes.byref(args))

    def record(self, calls: list[KernelArgs]) -> "ctypes.Array[RecordedCall]":
        """A list for `replay`. It points into `calls`, which the caller keeps alive."""
        recorded = (RecordedCall * len(calls))()
        for entry, args in zip(recorded, calls, strict=True):
            entry.kernel = ctypes.cast(getattr(self._library, args.symbol), c_void_p)
            entry.args = ctypes.addressof(args)
        return recorded

    def replay(self, recorded: "ctypes.Array[RecordedCall]") -> None:
        self._library.chiasm_replay(self._pool, recorded, len(recorded))

    def give_way(self, seconds: float) -> None:
        """Leaves the cores to the other pools for that long, if any is working."""
        if self._library.chiasm_pool_rest(self._pool):
            time.sleep(seconds)
