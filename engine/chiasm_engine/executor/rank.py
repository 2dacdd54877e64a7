"""A rank's process: runs the steps that its parent broadcasts, for as long as the parent lives."""

import contextlib
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

from msgspec import json, msgpack

from chiasm_engine.config.heap import collect_less_often, freeze_start_up_objects
from chiasm_engine.core.plan import Readings, StepResult
from chiasm_engine.errors import StartupError, one_line
from chiasm_engine.executor import messages
from chiasm_engine.executor.messages import Assignment, Codec, Command, RankInfo
from chiasm_engine.executor.ring import RingReader, RingWriter
from chiasm_engine.models.model import Model

_CONNECT_PATIENCE = 3  # times --rank-timeout: NCCL takes seconds to find its routes
_GIL_TURN_SECONDS = 0.0005  # the steps must not wait long behind the side thread


class _Lifeline:
    """Its thread beats and watches while the main one is deep in a kernel or a collective."""

    def __init__(self, info: RankInfo) -> None:
        self._parent_pid = info.parent_pid
        self._socket = socket.socket(fileno=info.lifeline)
        threading.Thread(target=self._beat, name="chiasm-lifeline", daemon=True).start()

    def report(self, report: messages.Report) -> None:
        try:
            self._socket.send(msgpack.encode(report))
        except OSError:
            os._exit(1)

    def watch_parent(self) -> None:
        # Not by the socket alone: a fork of the parent may hold its end open.
        if os.getppid() != self._parent_pid:
            os._exit(1)

    def _beat(self) -> NoReturn:
        beat, pause = msgpack.encode(messages.Beat()), threading.Event()
        while True:
            self.watch_parent()
            with contextlib.suppress(OSError):  # a parent that is suspended reads nothing
                self._socket.send(beat, socket.MSG_DONTWAIT)
            pause.wait(messages.BEAT_SECONDS)


def _serve(info: RankInfo, lifeline: _Lifeline) -> NoReturn:
    # Only now, with the lifeline in place, because torch takes seconds to load.
    from chiasm_engine.executor.side_thread import SideThread
    from chiasm_engine.platforms.choice import open_platform
    from chiasm_engine.worker.worker import Worker

    watch, is_first = lifeline.watch_parent, info.rank == 0
    reader, writer = RingReader(info.commands, info.rank, watch), RingWriter(info.replies, watch)
    job = Codec[Assignment](Assignment).decode(reader.receive())
    model, board = Model(job.model), Path(f"/proc/self/fd/{info.core_board}")
    open_role = partial(open_platform, model, job.hardware, core_board=board)
    platform = open_role(job.placement._replace(device_index=info.rank))
    if (ranks := info.commands.readers) > 1:
        timeout = _CONNECT_PATIENCE * job.hardware.rank_timeout
        platform.join(f"/proc/self/fd/{info.meeting_file}", info.rank, ranks, timeout)
    platform.enter_thread()
    worker = Worker(model, platform, job.language)
    if is_first:
        side = SideThread(model, worker.embeddings, partial(open_role, for_tower=True))
        calls = RingReader(info.side_calls, 0, watch, spin=False)
        serve = partial(side.serve, calls, RingWriter(info.side_answers, watch))
        threading.Thread(target=_run, args=(serve, lifeline), name="chiasm-side").start()
    freeze_start_up_objects()
    collect_less_often()
    sys.setswitchinterval(_GIL_TURN_SECONDS)
    lifeline.report(messages.Ready(worker.limits))

    commands, results = Codec[Command](Command), Codec[StepResult](StepResult)
    readings = Codec[Readings](Readings)
    while True:
        match commands.decode(reader.receive()):
            case messages.Forward(plan, released):
                for handle in released if is_first else ():
                    worker.embeddings.release(handle)
                worker.forward(plan)
            case messages.Sample(masks):
                worker.sample(masks)
            case messages.Collect() if is_first:
                writer.send(results.encode(worker.collect()))
            case messages.CollectReadings() if is_first:
                writer.send(readings.encode(worker.collect_readings()))


def _run(serve: Callable[[], NoReturn], lifeline: _Lifeline) -> NoReturn:
    try:
        serve()
    except BaseException as error:
        cause = one_line(error)
        if not isinstance(error, StartupError):
            lifeline.watch_parent()  # an orphan's broken collective is no news
            traceback.print_exc()
            cause = f"{type(error).__name__}: {cause}"
        lifeline.report(messages.Failed(cause[: messages.LONGEST_REPORT // 5]))
    os._exit(1)  # an orderly exit could wait for the other ranks


def main() -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    info = json.decode(sys.argv[1], type=RankInfo)
    lifeline = _Lifeline(info)
    _run(partial(_serve, info, lifeline), lifeline)


if __name__ == "__main__":
    main()
