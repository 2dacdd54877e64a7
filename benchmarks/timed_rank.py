"""A rank that also times its steps and collectives, for benchmarks/tensor_parallel.py."""

import os
import struct
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from chiasm_engine.executor import rank
from chiasm_engine.worker.worker import Worker

RECORD = struct.Struct("dd")  # a step's seconds on rank 0, and its seconds inside collectives
VARIABLE = "CHIASM_STEP_TIMES"


def main() -> None:
    log, waited, execute = os.open(os.environ[VARIABLE], os.O_WRONLY), [0.0], Worker.execute

    def timed(collective: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> None:
            started = time.perf_counter()
            collective(*arguments)
            waited[0] += time.perf_counter() - started

        return call

    def timed_step(worker: Worker, plan: Any) -> Any:
        started, waited[0] = time.perf_counter(), 0.0
        tokens = execute(worker, plan)
        if dist.get_rank() == 0:
            os.write(log, RECORD.pack(time.perf_counter() - started, waited[0]))
        return tokens

    dist.all_reduce, dist.all_gather = timed(dist.all_reduce), timed(dist.all_gather)
    Worker.execute = timed_step  # type: ignore[method-assign, assignment]
    rank.main()


if __name__ == "__main__":
    main()
