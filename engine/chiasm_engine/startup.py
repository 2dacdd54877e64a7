"""Puts a model's two halves on their devices."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

from chiasm_engine.encoder.encoder import Encoder
from chiasm_engine.engine import Engine
from chiasm_engine.executor.local import LocalExecutor
from chiasm_engine.executor.messages import Assignment
from chiasm_engine.executor.parallel import ParallelExecutor
from chiasm_engine.inputs.decoding.pool import DecoderPool
from chiasm_engine.kernels.interface import Kernels
from chiasm_engine.model import Model
from chiasm_engine.platforms.cpu import CpuPlatform
from chiasm_engine.preflight import check_hardware
from chiasm_engine.settings import EncoderSettings, HardwareSettings, LanguageSettings


@functools.cache
def _nameless_board() -> Path:
    """A file for this process to share with its ranks."""
    return Path(f"/proc/self/fd/{os.memfd_create('chiasm-cores')}")


class Starter:
    """Those that name one `core_board` lend each other the machine's cores."""

    def __init__(
        self,
        model: Model,
        hardware: HardwareSettings,
        core_board: Path | None = None,
        new_kernels: Callable[[], Kernels] | None = None,
    ) -> None:
        check_hardware(model, hardware)
        if hardware.tensor_parallel_size > 1:
            if new_kernels:
                raise ValueError("ranks in other processes choose their own kernels")
            core_board = core_board or _nameless_board()
        self._model = model
        self._hardware = hardware
        self._core_board = core_board
        self._new_kernels = new_kernels

    def engine(self, settings: LanguageSettings) -> Engine:
        model, hardware = self._model, self._hardware
        executor: LocalExecutor | ParallelExecutor
        if self._core_board and hardware.tensor_parallel_size > 1:
            job = Assignment(model.settings, hardware, settings)
            executor = ParallelExecutor(job, self._core_board)
        else:
            executor = LocalExecutor(model, self._platform(), settings)
        return Engine(model, executor, executor.limits)

    def encoder(self, decoders: DecoderPool, settings: EncoderSettings) -> Encoder:
        return Encoder(self._model, self._platform(), decoders, settings)

    def _platform(self) -> CpuPlatform:
        return CpuPlatform(self._core_board, self._new_kernels() if self._new_kernels else None)
