"""A GPU as a timeline: work is queued at once, takes its time, and can be waited for.

Its tensors are torch's meta tensors, which have shapes and no values. Streams share the timeline in
the order of their launches, so stream priority is not modelled.
"""

import math
import mmap
import struct
import threading
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.simulated_gpu import costs

aten = torch.ops.aten
_COMMON_VIEWS = "as_strided select.int slice.Tensor split_with_sizes t transpose.int unsqueeze view"
_CLOCK = struct.Struct("dd")  # the seconds of all work so far, and when it will be done


class Timeline:
    """In a file, so that another process can read it."""

    def __init__(self, path: Path) -> None:
        with path.open("a+b") as file:
            file.truncate(_CLOCK.size)
            self._memory = mmap.mmap(file.fileno(), _CLOCK.size)
        self._lock = threading.Lock()

    def queue(self, seconds: float, after: float) -> float:
        """Returns when the work will be done."""
        with self._lock:
            total, free_at = _CLOCK.unpack_from(self._memory)
            done_at = float(max(free_at, after, time.monotonic()) + seconds)
            _CLOCK.pack_into(self._memory, 0, total + seconds, done_at)
        return done_at

    def busy_seconds(self) -> float:
        total, free_at = _CLOCK.unpack(self._memory[:])
        return float(total - max(0.0, free_at - time.monotonic()))


def sleep_until(moment: float) -> None:
    time.sleep(max(0.0, moment - time.monotonic()))


def charge_host(since: float, seconds: float) -> None:
    """The simulation's own time counts toward the charge, and is never refunded."""
    while time.monotonic() < since + seconds:
        pass


class Stream:
    def __init__(self, timeline: Timeline, priority: int = 0) -> None:
        self._timeline = timeline
        self.done_at = 0.0
        self.runs_encoder = priority == 0
        # While a forward pass is launched: its whole time. Its kernels then have none of their own.
        self.pass_seconds: float | None = None

    def run(self, seconds: float) -> None:
        self.done_at = self._timeline.queue(seconds, self.done_at)

    def copy(self, size: int, *, blocking: bool) -> None:
        """Copies use no processors, so the device is not busy with them."""
        rate = costs.PAGEABLE_BYTES_PER_SECOND if blocking else costs.PINNED_BYTES_PER_SECOND
        self.done_at = max(self.done_at, time.monotonic()) + size / rate
        if blocking:
            sleep_until(self.done_at)

    def wait_stream(self, other: "Stream") -> None:
        self.done_at = max(self.done_at, other.done_at)


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else value


def _flops(operation: Any, arguments: tuple[Any, ...]) -> float:
    if operation in (aten.mm.default, aten.addmm.default):
        return float(2 * arguments[-2].numel() * arguments[-1].shape[1])
    if "varlen_attn" in operation.__name__:  # queries, keys, values, two of starts, the longest run
        return float(4 * arguments[0].numel() * arguments[5])
    return 0.0


def pass_free_operations_by() -> torch.library.Library:
    """Keeps views and allocations from `Launches`, where they would cost ten times their real time.

    It changes torch's dispatcher for the whole process, for as long as the result lives.
    """
    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    for name in (*_COMMON_VIEWS.split(), "empty.memory_format"):
        library.impl(name, torch.library.fallthrough_kernel, "Python")  # type: ignore[no-untyped-call]
    return library


class Launches(TorchDispatchMode):
    """Turns one thread's torch operations on the device into time on its current stream."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the guard against it takes time

    def __init__(self, stream: Stream) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.stream = stream
        self._results: dict[Any, Any] = {}  # working out a meta tensor's shape can take 100 µs

    def __torch_dispatch__(
        self, operation: Any, _: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        entered, named = time.monotonic(), named or {}
        if operation is aten.new_empty.default:  # torch's own, for meta tensors, is slow Python
            like = {"dtype": arguments[0].dtype, "device": arguments[0].device}
            return torch.empty(arguments[1], **like | named)
        first: Any = arguments[0] if arguments else None
        first = first[0] if isinstance(first, list) and first else first
        source_is_device = isinstance(first, Tensor) and first.is_meta
        target = named.get("device")
        is_device = source_is_device if target is None else target.type == "meta"
        is_free = operation.is_view or operation is aten.empty_like.default
        if is_free or not (source_is_device or is_device):
            return operation(*arguments, **named)
        if operation is aten._local_scalar_dense.default:
            raise RuntimeError("the host looked at a value on the device")

        if operation is aten.copy_.default and not arguments[1].is_meta:
            self.stream.copy(arguments[1].nbytes, blocking=not any(arguments[2:]))
            result = first
        elif operation is aten._to_copy.default and source_is_device != is_device:
            self.stream.copy(first.nbytes, blocking=not named.get("non_blocking"))
            create = torch.empty if is_device else torch.ones
            result = create(first.shape, dtype=named.get("dtype", first.dtype), device=target)
        else:
            result = self._launch(operation, arguments, named)
        charge_host(entered, costs.TORCH_LAUNCH_SECONDS)
        return result

    def _launch(self, operation: Any, arguments: Any, named: dict[str, Any]) -> Any:
        key = operation, _signature(arguments), _signature(tuple(named.values()))
        if key not in self._results:
            result = operation(*arguments, **named)
            outputs = result if isinstance(result, tuple | list) else [result]
            # As much is read as is written: an indexed operation reads only some of its input.
            moved = 2 * sum(output.nbytes for output in outputs)
            seconds = _flops(operation, arguments) / costs.ENCODER_FLOPS
            if not self.stream.runs_encoder:
                seconds = (
                    0 if "index_add" in str(operation) else moved / costs.MEMORY_BYTES_PER_SECOND
                )
            self._results[key] = seconds, list(map(_signature, outputs)), isinstance(result, Tensor)
        seconds, outputs, is_single = self._results[key]
        if self.stream.pass_seconds is None and not math.isclose(seconds, 0):
            self.stream.run(seconds)
        if operation._schema.is_mutable:
            return named.get("out", arguments[0])
        results = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in outputs]
        return results[0] if is_single else tuple(results)
