"""A rank that notes at each step how many objects a full garbage collection would visit."""

import gc
import os
from pathlib import Path

from chiasm_engine.executor import rank
from chiasm_engine.worker.worker import Worker

if __name__ == "__main__":
    forward = Worker.forward

    def counting_forward(worker, plan):
        with Path(os.environ["OBJECT_COUNT_FILE"]).open("a") as counts:
            print(len(gc.get_objects()), file=counts)
        forward(worker, plan)

    Worker.forward = counting_forward
    rank.main()
