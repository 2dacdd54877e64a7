"""One worker, in the engine's own process."""

from chiasm_engine.loading import load_decoder, open_weights
from chiasm_engine.model import Model
from chiasm_engine.platforms.cpu import CpuPlatform
from chiasm_engine.protocol import Token
from chiasm_engine.scheduler.limits import Limits
from chiasm_engine.scheduler.plan import StepPlan
from chiasm_engine.worker.worker import Worker


class LocalExecutor:
    def __init__(self, model: Model, platform: CpuPlatform, limits: Limits, *, eager: bool) -> None:
        self._platform = platform
        decoder = load_decoder(model.family, open_weights(model), platform.kernels)
        self._worker = Worker(decoder, platform, limits, eager=eager)

    def start(self) -> None:
        self._platform.enter_thread()

    def execute(self, plan: StepPlan) -> dict[int, Token | None]:
        return self._worker.execute(plan)

    def check_health(self) -> None:
        """The worker lives as long as this process."""

    def close(self) -> None:
        del self._worker
