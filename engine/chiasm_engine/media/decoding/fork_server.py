"""Loads the decoders' libraries once, and forks a decoder whenever its parent asks for one.

A new interpreter would take half a second of a core, and several at once would stall the streams.

Each request holds two sockets: the decoder's own, and a line on which this process writes the
decoder's pid. Once the parent shuts that line, the decoder is killed and its status is written too.
"""

import contextlib
import ctypes
import gc
import os
import selectors
import signal
import socket
import sys
import traceback
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

from PIL import Image

from chiasm_engine.config.heap import keep_freed_memory
from chiasm_engine.media.decoding import jobs, process

_PR_SET_PDEATHSIG = 1
_NICENESS = 10  # many decoders together must leave the steps their cores
_KEPT_BYTES = 48 << 20  # faulting in fresh memory takes as long as decoding a JPEG into it

_libc = ctypes.CDLL(None)


def _become_decoder(descriptor: int, inherited: Iterable[socket.socket]) -> NoReturn:
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # nobody else could end one that hangs
        for other in inherited:
            other.close()
        os.nice(_NICENESS)
        keep_freed_memory(_KEPT_BYTES)
        with contextlib.suppress(OSError):  # short of memory, lose one request and not a replica
            Path("/proc/self/oom_score_adj").write_text("1000")
        process.serve(socket.socket(fileno=descriptor))
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _report(line: socket.socket, number: int) -> None:
    with contextlib.suppress(OSError):  # the parent no longer cares
        line.send(jobs.PID_OR_STATUS.pack(number))


def _end(line: socket.socket, pid: int) -> None:
    os.kill(pid, signal.SIGKILL)  # one that has died already keeps its status
    with line:
        _report(line, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _fork(requests: socket.socket, descriptors: list[int], pids: dict[socket.socket, int]) -> None:
    """If the host has no room for a process, only this decoder's sockets close."""
    line = socket.socket(fileno=descriptors[1])
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # until both sides can handle it
    try:
        if not (pid := os.fork()):
            _become_decoder(descriptors[0], [requests, line, *pids])
        pids[line] = pid
        _report(line, pid)
    except OSError:
        traceback.print_exc()
        line.close()
    finally:
        os.close(descriptors[0])
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _serve(requests: socket.socket, pids: dict[socket.socket, int]) -> None:
    while True:
        with selectors.PollSelector() as selector:
            for one in (requests, *pids):
                selector.register(one, selectors.EVENT_READ, one)
            ready = selector.select()[0][0].data
        if ready is not requests:
            _end(ready, pids.pop(ready))
        elif descriptors := socket.recv_fds(requests, 1, 2)[1]:
            _fork(requests, descriptors, pids)
        else:
            return


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, statuses would be lost
    warnings.simplefilter("ignore")
    Image.init()
    Image.MAX_IMAGE_PIXELS = None  # probing checks the server's own limit
    gc.freeze()  # so that a collection after each job has little to look at, and copies no pages
    pids: dict[socket.socket, int] = {}
    requests = socket.socket(fileno=int(sys.argv[1]))
    try:
        with contextlib.suppress(ConnectionError):
            _serve(requests, pids)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        # First, so that a retry starts another server. The newest fork may still hold it open.
        requests.shutdown(socket.SHUT_RDWR)
        for line, pid in pids.items():
            _end(line, pid)


if __name__ == "__main__":
    main()
