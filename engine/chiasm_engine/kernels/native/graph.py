"""Records the kernel calls of a step, to replay them later in one native call."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from chiasm_engine.config.shapes import next_power_of_2
from chiasm_engine.kernels.native.library import KernelArgs, ThreadPool

_LINE_BYTES = 64


class ActivationArena:
    """Memory for the intermediate tensors of recorded steps.

    A replay writes to the addresses that were recorded, so they are never given back. A buffer
    is reused once its tensor dies, which keeps a step's working set small enough to stay in
    cache. Graphs share the arena: an output is valid until the next capture or replay.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, list[npt.NDArray[np.float32]]] = defaultdict(list)
        self._addresses: set[int] = set()

    def allocate(self, shape: tuple[int, ...]) -> Tensor:
        size = math.prod(shape)
        capacity = next_power_of_2(max(size, 1))
        free = self._free[capacity]
        buffer = free.pop() if free else self._new_buffer(capacity)
        # The tensor's storage holds this view, so it outlives every torch view of the tensor.
        lease = buffer[:size].reshape(shape)
        weakref.finalize(lease, free.append, buffer)
        return torch.from_numpy(lease)

    def _new_buffer(self, capacity: int) -> npt.NDArray[np.float32]:
        memory = np.empty(capacity + _LINE_BYTES // 4, np.float32)  # torch's would be recorded
        buffer = memory[-memory.ctypes.data % _LINE_BYTES // 4 :][:capacity]
        self._addresses.add(buffer.ctypes.data)
        return buffer

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._addresses

    def release(self, tensor: Tensor) -> Tensor:
        """The same memory as `tensor`, without keeping other graphs from using it."""
        return torch.from_numpy(np.asarray(_Unowned(tensor)))


class _Unowned:
    def __init__(self, tensor: Tensor) -> None:
        self.__array_interface__ = tensor.numpy().__array_interface__


HostCall = Callable[[], object]


class HostCalls(TorchDispatchMode):
    """Records torch's own operations between the kernels, so that any model can be replayed."""

    def __init__(self, record: Callable[[HostCall], object], arena: ActivationArena) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._record, self._arena = record, arena

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else torch imports its compiler, which takes seconds

    def __torch_dispatch__(
        self, operation: Any, _: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        named, arena = named or {}, self._arena
        if operation.is_view:
            return operation(*arguments, **named)
        looks = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        if looks & set(operation.tags) and operation is not torch.ops.aten.index.Tensor:
            raise RuntimeError(f"{operation} depends on values, so it cannot be recorded")

        def with_activations(change: Callable[[Tensor], Tensor]) -> HostCall:
            changed, changed_named = tree_map_only(
                Tensor, lambda x: change(x) if arena.holds(x) else x, (arguments, named)
            )
            return partial(operation, *changed, **changed_named)

        call = with_activations(arena.release)
        if operation._schema.is_mutable:
            self._record(call)
            return named.get("out", arguments[0])
        # The kernels before it have not run. Zeros are valid indices, and give the shapes.
        trial = with_activations(torch.zeros_like)()
        outputs = tree_map_only(Tensor, self._place_for, trial)
        self._record(partial(_run_into, tree_map_only(Tensor, arena.release, outputs), call))
        return outputs

    def _place_for(self, like: Tensor) -> Tensor:
        words = self._arena.allocate((2 * (like.nbytes // 8 + 1),))
        return words.view(like.dtype).as_strided(like.shape, like.stride())


def _run_into(places: Any, call: HostCall) -> None:
    if isinstance(places, Tensor):
        places.copy_(call())  # type: ignore[arg-type]
    else:
        torch._foreach_copy_(places, call())  # type: ignore[arg-type]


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
