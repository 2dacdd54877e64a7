"""The CPU: native kernels when they were built, and torch's own otherwise."""

import warnings
from pathlib import Path

from torch import Tensor

from chiasm_engine.config.heap import keep_freed_memory
from chiasm_engine.config.host import usable_cores
from chiasm_engine.kernels.interface import Kernels
from chiasm_engine.kernels.native.library import MISSING_WARNING, best_library
from chiasm_engine.kernels.native.ops import NativeKernels
from chiasm_engine.kernels.reference import ReferenceKernels
from chiasm_engine.kernels.static import StaticKernels
from chiasm_engine.platforms.interface import Function, Padding, Platform, Program

_KEPT_BYTES = 128 << 20  # of freed activations


def fastest_kernels(
    core_board: Path | None = None, *, fp8_cache: bool = False, for_tower: bool = False
) -> Kernels:
    """Those that name one `core_board` share the cores."""
    if library := best_library():
        return NativeKernels(
            library, usable_cores(), core_board, fp8_cache=fp8_cache, compact_weights=not for_tower
        )
    warnings.warn(MISSING_WARNING, RuntimeWarning, stacklevel=2)
    return ReferenceKernels(fp8_cache=fp8_cache)


def padding_for(kernels: Kernels) -> Padding:
    if isinstance(kernels, StaticKernels):
        return Padding.ALL
    # Here a capture costs a few milliseconds, and padding costs arithmetic.
    return Padding.NONE if isinstance(kernels, NativeKernels | ReferenceKernels) else Padding.TOKENS


class CpuPlatform(Platform):
    backend = "gloo"

    def __init__(self, kernels: Kernels | None = None) -> None:
        keep_freed_memory(_KEPT_BYTES)
        kernels = kernels or fastest_kernels()
        super().__init__(kernels, padding_for(kernels))

    def torch_threads(self) -> int:
        # Beside the native pool, torch's threads would only spin on cores that are in use.
        own_cores = max(1, usable_cores() // self.group.size)
        return 1 if isinstance(self.kernels, NativeKernels) else own_cores

    def capture(self, program: Program, *inputs: Tensor) -> Function:
        if not isinstance(self.kernels, NativeKernels):
            return super().capture(program, *inputs)
        recorded = program.prepare(*inputs)  # torch's own operations cannot be recorded
        replay = self.kernels.capture(lambda: program.compute(*recorded))

        def run(*inputs: Tensor) -> Tensor:
            for place, value in zip(recorded, program.prepare(*inputs), strict=True):
                if place is not value:
                    place.copy_(value)
            return replay()

        return run
