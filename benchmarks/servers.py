"""Starts the servers that benchmarks measure, on loopback, and ends them afterwards."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.ports import free_port

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = ("--mm-processor-kwargs", "do_image_splitting=false")
CHIASM = str(Path(sys.executable).with_name("chiasm"))
_START_TIMEOUT_SECONDS = 600


class Running(NamedTuple):
    process: psutil.Process
    url: str
    ready_seconds: float

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def pss_bytes(self) -> int:
        return sum(process.memory_full_info().pss for process in self.processes())


def _is_healthy(url: str) -> bool:
    try:
        with urllib.request.urlopen(f"{url}/health", timeout=30):
            return True
    except OSError:
        return False


@contextlib.contextmanager
def running(command: Sequence[object], port: int, **environment: str) -> Iterator[Running]:
    url, started = f"http://127.0.0.1:{port}", time.monotonic()
    arguments = [str(argument) for argument in command]
    with subprocess.Popen(arguments, env=os.environ | environment, stdout=sys.stderr) as process:
        try:
            while not _is_healthy(url):
                late = time.monotonic() - started > _START_TIMEOUT_SECONDS
                if late or process.poll() is not None:
                    raise SystemExit(f"{arguments[0]} did not start")
                time.sleep(0.2)
            yield Running(psutil.Process(process.pid), url, time.monotonic() - started)
        finally:
            process.send_signal(signal.SIGINT)


@contextlib.contextmanager
def chiasm(model: object, *flags: object) -> Iterator[tuple[Running, str]]:
    """Also gives the gRPC address."""
    http, grpc = free_port(), free_port()
    command = [CHIASM, "serve", model, "--http-port", http, "--grpc-port", grpc, *flags]
    with running(command, http) as server:
        yield server, f"127.0.0.1:{grpc}"


def peak_rss(pid: int) -> int:
    """The most that a process has had resident, in bytes. Linux only."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM"))
