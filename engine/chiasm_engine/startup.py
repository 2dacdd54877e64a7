"""Puts a model's two halves on their devices."""

from collections.abc import Callable
from pathlib import Path

from chiasm_engine.encoder.encoder import Encoder
from chiasm_engine.engine import Engine
from chiasm_engine.executor.local import LocalExecutor
from chiasm_engine.inputs.decoding.pool import DecoderPool
from chiasm_engine.kernels.interface import Kernels
from chiasm_engine.model import Model
from chiasm_engine.platforms.cpu import CpuPlatform
from chiasm_engine.scheduler.limits import limits_for
from chiasm_engine.settings import EncoderSettings, HardwareSettings, LanguageSettings


class Starter:
    """Those that name one `core_board` lend each other the machine's cores."""

    def __init__(
        self,
        model: Model,
        hardware: HardwareSettings,
        core_board: Path | None = None,
        new_kernels: Callable[[], Kernels] | None = None,
    ) -> None:
        self._model = model
        self._hardware = hardware
        self._core_board = core_board
        self._new_kernels = new_kernels

    def engine(self, settings: LanguageSettings) -> Engine:
        model = self._model
        limits = limits_for(settings, model.family.decoder_shape, model.max_len)
        executor = LocalExecutor(model, self._platform(), limits, eager=settings.enforce_eager)
        return Engine(model, executor, limits)

    def encoder(self, decoders: DecoderPool, settings: EncoderSettings) -> Encoder:
        return Encoder(self._model, self._platform(), decoders, settings)

    def _platform(self) -> CpuPlatform:
        return CpuPlatform(self._core_board, self._new_kernels() if self._new_kernels else None)
