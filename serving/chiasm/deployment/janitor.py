"""Cleans up after a server that was killed outright.

Most of Ray dies with the server, but its two agents linger for minutes and its folder stays. This
process notes the server's descendants until its standard input closes. A server that stops in
good order ends this process first.
"""

import contextlib
import select
import shutil
import signal
import sys

import psutil

_SECONDS_BETWEEN_LOOKS = 2


def end(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):  # gone already; psutil never kills a reused id
            process.kill()
    psutil.wait_procs(processes, timeout=1)


def main(server_pid: int, folder: str) -> None:
    for stop_signal in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
        signal.signal(stop_signal, signal.SIG_IGN)
    seen: set[psutil.Process] = set()
    with contextlib.suppress(psutil.NoSuchProcess):
        server = psutil.Process(server_pid)
        while not select.select([sys.stdin], [], [], _SECONDS_BETWEEN_LOOKS)[0]:
            seen = {p for p in seen if p.is_running()} | set(server.children(recursive=True))
    end(list(seen - {psutil.Process()}))
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
