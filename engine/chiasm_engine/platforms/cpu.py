"""The CPU: native kernels when they were built, and torch's own otherwise."""

import contextlib
import ctypes
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from chiasm_engine.host import usable_cores
from chiasm_engine.kernels.interface import Kernels
from chiasm_engine.kernels.native.library import MISSING_WARNING, best_library
from chiasm_engine.kernels.native.ops import NativeKernels
from chiasm_engine.kernels.reference import ReferenceKernels
from chiasm_engine.layers.group import Group
from chiasm_engine.platforms.collectives import ProcessGroup

Step = Callable[[], Tensor]

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _keep_freed_memory() -> None:
    """Stops glibc from unmapping each large activation, only to fault it in again next layer."""
    with contextlib.suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)


class CpuPlatform:
    """Each role has an instance of its own. Those that name one `core_board` share the cores."""

    def __init__(self, core_board: Path | None = None, kernels: Kernels | None = None) -> None:
        _keep_freed_memory()
        if kernels is None and (library := best_library()):
            kernels = NativeKernels(library, usable_cores(), core_board)
        elif kernels is None:
            warnings.warn(MISSING_WARNING, RuntimeWarning, stacklevel=2)
            kernels = ReferenceKernels()
        self.kernels: Kernels = kernels
        self.group = Group()

    def join(self, meeting_file: str, rank: int, ranks: int) -> None:
        self.group = ProcessGroup("gloo", torch.device("cpu"), meeting_file, rank, ranks)

    def enter_thread(self) -> None:
        """Called by each thread that will run the model: torch keeps these settings by thread."""
        torch.set_grad_enabled(False)
        # Beside the native pool, torch's threads would only spin on cores that are in use.
        own_cores = max(1, usable_cores() // self.group.size)
        torch.set_num_threads(1 if isinstance(self.kernels, NativeKernels) else own_cores)

    def capture(self, step: Step) -> Step:
        """A faster `step`, which reads the same input buffers each time that it is called."""
        if isinstance(self.kernels, NativeKernels) and self.group.size == 1:
            return self.kernels.capture(step)
        return step
