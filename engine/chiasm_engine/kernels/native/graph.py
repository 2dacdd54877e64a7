"""Records the kernel calls of a step, to replay them later in one native call."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from chiasm_engine.kernels.native.library import KernelArgs, ThreadPool


class ActivationArena:
    """Memory for the intermediate tensors of recorded steps.

    A replay writes to the addresses that were recorded, so they are never given back. A buffer
    is reused once its tensor dies, which keeps a step's working set small enough to stay in
    cache. Graphs share the arena: an output is valid until the next capture or replay.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, list[npt.NDArray[np.float32]]] = defaultdict(list)

    def allocate(self, shape: tuple[int, ...]) -> Tensor:
        size = math.prod(shape)
        capacity = 1 << (size - 1).bit_length()
        free = self._free[capacity]
        buffer = free.pop() if free else torch.empty(capacity).numpy()
        # The tensor's storage holds this view, so it outlives every torch view of the tensor.
        lease = buffer[:size].reshape(shape)
        weakref.finalize(lease, free.append, buffer)
        return torch.from_numpy(lease)

    def release(self, tensor: Tensor) -> Tensor:
        """The same memory as `tensor`, without keeping other graphs from using it."""
        return torch.from_numpy(np.asarray(_Unowned(tensor)))


class _Unowned:
    def __init__(self, tensor: Tensor) -> None:
        self.__array_interface__ = tensor.numpy().__array_interface__


HostCall = Callable[[], object]


class RecordedGraph:
    """One native call for each run of kernels between the host's calls."""

    def __init__(
        self,
        pool: ThreadPool,
        calls: list[KernelArgs | HostCall],
        output: Tensor,
        arena: ActivationArena,
    ) -> None:
        self._steps: list[HostCall] = []
        kernels: list[KernelArgs] = []
        for call in (*calls, None):
            if isinstance(call, KernelArgs):
                kernels.append(call)
                continue
            self._steps.append(partial(pool.replay, pool.record(kernels)))
            self._steps += [call] if call else []
            kernels = []
        self._output = arena.release(output)
        self._keep_alive = (calls, arena)

    def __call__(self) -> Tensor:
        for step in self._steps:
            step()
        return self._output
