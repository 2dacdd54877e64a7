"""Refuses what the hardware settings cannot do for a model, before torch or weights are loaded."""

import sys

from chiasm_engine.errors import StartupError
from chiasm_engine.model import Model
from chiasm_engine.settings import HardwareSettings
from chiasm_engine.sharding import check_ranks


def check_hardware(model: Model, hardware: HardwareSettings) -> None:
    ranks = hardware.tensor_parallel_size
    check_ranks(model.family.decoder_shape, ranks)
    if ranks > 1 and sys.platform != "linux":
        raise StartupError("--tensor-parallel-size above 1 needs Linux")
