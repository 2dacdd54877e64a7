"""A worker process whose CUDA is simulated. The platform and the kernels' host code are real."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch._dynamo  # now, because importing it lists the real members of torch.cuda
from triton.runtime import JITFunction  # type: ignore[import-untyped]

from benchmarks.simulated_gpu import costs
from benchmarks.simulated_gpu.device import (
    Launches,
    Stream,
    Timeline,
    charge_host,
    pass_free_operations_by,
    sleep_until,
)
from benchmarks.simulated_gpu.host import FOLDER_VARIABLE, SCRIPT, TIMELINE
from chiasm_engine.config import devices
from chiasm_engine.core.plan import StepPlan
from chiasm_engine.executor import rank
from chiasm_engine.kernels.interface import Kernels
from chiasm_engine.kernels.triton import attention
from chiasm_engine.layers.vision import StagedTower
from chiasm_engine.layers.weights import Weights
from chiasm_engine.models.loading import load_tower
from chiasm_engine.models.model import Model
from chiasm_engine.platforms import choice
from chiasm_engine.protocol.generation import Token
from chiasm_engine.worker import vision, worker
from chiasm_engine.worker.sampler import Choice


class Simulation:
    def __init__(self, folder: Path) -> None:
        self._script = json.loads((folder / SCRIPT).read_text())
        self._timeline = Timeline(folder / TIMELINE)
        self._thread = threading.local()
        self._free_operations = pass_free_operations_by()

    @property
    def launches(self) -> Launches:
        """This thread's. It is entered at first use, and lasts as long as the thread."""
        if not hasattr(self._thread, "launches"):
            self._thread.launches = Launches(Stream(self._timeline))
            self._thread.launches.__enter__()
        launches: Launches = self._thread.launches
        return launches

    def cuda(self) -> dict[str, Any]:
        """What stands in for the members of `torch.cuda`."""
        idle = "graph_pool_handle empty_cache reset_peak_memory_stats synchronize set_device"
        return dict.fromkeys([*idle.split(), "set_per_process_memory_fraction"], lambda *_: 0) | {
            "memory_reserved": lambda _: 0,
            "max_memory_reserved": lambda _: 0,
            "mem_get_info": lambda _: (costs.MEMORY_BYTES, costs.MEMORY_BYTES),
            "Stream": lambda _, priority=0: Stream(self._timeline, priority),
            "current_stream": lambda: self.launches.stream,
            "set_stream": lambda stream: setattr(self.launches, "stream", stream),
            "stream": lambda stream: mock.patch.object(self.launches, "stream", stream),
            "Event": self._event,
            "CUDAGraph": lambda: SimpleNamespace(replay=self._replay),
            "graph": lambda *_, **__: contextlib.nullcontext(),
        }

    def _event(self, blocking: bool) -> SimpleNamespace:
        done_at = self.launches.stream.done_at  # it is recorded as soon as it is made
        return SimpleNamespace(record=lambda: None, synchronize=lambda: sleep_until(done_at))

    def _replay(self) -> None:
        charge_host(time.monotonic(), costs.GRAPH_LAUNCH_SECONDS)
        self.launches.stream.run(self.launches.stream.pass_seconds or 0)

    def launch_triton(self, kernel: Any, *arguments: Any) -> None:
        charge_host(time.monotonic(), costs.TRITON_LAUNCH_SECONDS)
        stream = self.launches.stream
        if kernel.__name__ == "_attend" and stream.pass_seconds:
            if arguments[-1] != attention._SINGLES.value:  # a mixed step's second launch
                stream.run(stream.pass_seconds / self._script["layers"])
        elif kernel.__name__ == "_weigh_tile":  # one of top-p's passes over the logits
            stream.run(arguments[0].nbytes / costs.MEMORY_BYTES_PER_SECOND)

    @contextlib.contextmanager
    def forward_pass(self, plan: StepPlan) -> Iterator[None]:
        rows = [(span.end, 1 + len(plan.drafts.get(span.request, ()))) for span in plan.spans]
        kv_bytes = sum(end * count for end, count in rows) * self._script["kv_bytes_per_token"]
        seconds = costs.DECODE_STEP_SECONDS + kv_bytes / costs.MEMORY_BYTES_PER_SECOND
        seconds += (plan.tokens - len(plan.spans)) * costs.PROMPT_TOKEN_SECONDS
        self.launches.stream.pass_seconds = seconds
        yield
        self.launches.stream.pass_seconds = None

    def weights(self, model: Model) -> Weights:
        shapes = {model.family.rename_tensor(k): v for k, v in self._script["shapes"].items()}
        return Weights(
            shapes,
            lambda name: torch.empty(shapes[name], dtype=torch.bfloat16, device="meta"),
            "auto",
        )

    def towers(self, model: Model, kernels: Kernels) -> dict[str, StagedTower]:
        return {"": load_tower(model.family, self.weights(model), kernels)}

    def scripted(self, _: list[list[Token]], choices: Sequence[Choice]) -> list[list[Token]]:
        """The device computes nothing, so every answer is the script's, which fits the schema."""
        answer = self._script["answer"]
        return [[Token(answer[one.position - one.state.prompt_tokens])] for one in choices]


def simulate_cuda() -> None:
    simulation = Simulation(Path(os.environ[FOLDER_VARIABLE]))
    forward, read_report = worker.Worker.forward, vars(worker)["read_report"]

    def timed_forward(self: worker.Worker, plan: StepPlan) -> None:
        with simulation.forward_pass(plan):
            forward(self, plan)

    stand_ins = {
        torch.cuda: simulation.cuda(),
        JITFunction: {"run": lambda *called, **_: simulation.launch_triton(*called)},
        devices: {"gpu_memories": lambda: [costs.MEMORY_BYTES]},
        choice: {"take_gpu": lambda _: torch.device("meta")},
        vision: {"load_towers": simulation.towers},
        worker.Worker: {"forward": timed_forward},
        worker: {
            "open_weights": simulation.weights,
            "read_report": lambda report, each: simulation.scripted(
                read_report(report, each), each
            ),
        },
    }
    for owner, members in stand_ins.items():
        mock.patch.multiple(owner, **members).start()


if __name__ == "__main__":
    simulate_cuda()
    rank.main()
