"""A private, single-node Ray that lives exactly as long as one server."""

import contextlib
import logging
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from chiasm.deployment.environment import embedded_environment
from chiasm_engine.platforms.host import usable_cores

_OBJECT_STORE_BYTES = 2 << 30
# Ray's sockets lie this far below its folder, and a socket's path holds about 104 bytes.
_LONGEST_TEMP_PATH = 20


def _own_descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def _end(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=1)


@contextlib.contextmanager
def embedded_ray() -> Iterator[Path]:
    """Yields a folder for this run's files. It is kept, for its logs, only after an error."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray was imported before its environment was set")
    parent = tempfile.gettempdir()
    folder = Path(
        tempfile.mkdtemp("", "chiasm-", "/tmp" if len(parent) > _LONGEST_TEMP_PATH else parent)
    )
    os.environ.update(embedded_environment(folder))
    import ray

    keep_logs = False
    try:
        on_sigterm = signal.getsignal(signal.SIGTERM)
        ray.init(
            address="local",
            include_dashboard=False,
            # Replicas reserve no cores, since they lend them to each other. Ray starts an idle
            # worker for each core that it is told of.
            num_cpus=min(usable_cores(), 4),
            resources={"TPU": 0},  # looking for TPUs asks the metadata address too
            object_store_memory=min(_OBJECT_STORE_BYTES, psutil.virtual_memory().total // 8),
            logging_level=logging.ERROR,
            _temp_dir=str(folder),
        )
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray puts in a handler of its own
        yield folder
    except Exception:
        keep_logs = True
        raise
    finally:
        descendants = _own_descendants()  # listed first: an orphan is no longer ours to find
        try:
            ray.shutdown()
        finally:
            _end(descendants)
            if not keep_logs:
                shutil.rmtree(folder, ignore_errors=True)
