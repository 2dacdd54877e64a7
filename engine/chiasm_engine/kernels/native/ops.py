"""The kernel set over the native library. This is the only place that turns tensors to pointers."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from chiasm_engine.kernels.interface import (
    Activation,
    Kernels,
    KVCache,
    LatentInputs,
    Matrix,
    PagedBatch,
    Rotation,
    Routes,
)
from chiasm_engine.kernels.native.graph import ActivationArena, RecordedGraph
from chiasm_engine.kernels.native.library import (
    AttentionArgs,
    BatchLayout,
    ExpertsArgs,
    KernelArgs,
    LatentAttentionArgs,
    LinearArgs,
    NormArgs,
    PackedMatrix,
    RouteArgs,
    SampleArgs,
    ThreadPool,
)
from chiasm_engine.kernels.native.slabs import HugePageSlabs
from chiasm_engine.shapes import BLOCK_TOKENS, Heads, Routing, blocks_for

_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


def _address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int | None:
    if tensor is None:
        return None
    if tensor.dtype != dtype or not tensor.is_contiguous():
        raise ValueError(f"native kernels take contiguous {dtype} tensors")
    return tensor.data_ptr()


def _packed(matrix: Matrix) -> PackedMatrix:
    weight = matrix.weight
    groups, panels, depth = weight.shape[:3]
    return PackedMatrix(
        *(weight.data_ptr(), _address(matrix.bias), groups, depth, matrix.outputs, panels),
        *(_FORMATS[weight.dtype], matrix.activation.value),
    )


def _layout(batch: PagedBatch) -> BatchLayout:
    pointers = (_address(indices, torch.int32) for indices in batch)
    return BatchLayout(*pointers, len(batch.slots), *batch.block_tables.shape)


def _panel_order(dtype: torch.dtype) -> tuple[int, ...]:
    """From `[panels, 2, lanes, inputs]` to the layouts that linear.c describes."""
    return (0, 3, 2, 1) if dtype == torch.bfloat16 else (0, 3, 1, 2)


class NativeKernels(Kernels):
    def __init__(self, library: ctypes.CDLL, threads: int, core_board: Path | None = None) -> None:
        self._lanes = int(library.chiasm_lanes())
        self._pool = ThreadPool(library, threads, core_board)
        self._slabs = HugePageSlabs()
        self._arena = ActivationArena()
        self._recording: list[KernelArgs] | None = None
        self.name = f"native, {self._lanes * 32}-bit vectors"

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Records `step` without running it. It may call kernels and take views, nothing else."""
        calls: list[KernelArgs] = []
        self._recording = calls
        try:
            return RecordedGraph(self._pool, calls, step(), self._arena)
        finally:
            self._recording = None

    def pack_groups(self, weights: Iterable[Tensor], count: int, activation: Activation) -> Matrix:
        gated = activation is Activation.SWIGLU
        for group, weight in enumerate(weights):
            panels = self._as_panels(weight, gated).permute(_panel_order(weight.dtype))
            if group == 0:
                packed = self._slabs.empty((count, *panels.shape), weight.dtype)
            elif weight.dtype != packed.dtype:
                raise ValueError("the weights of a group must be of one type")
            packed[group] = panels
        return Matrix(packed, None, len(weight) // (2 if gated else 1), activation)

    def pack(self, weight: Tensor, bias: Tensor | None, activation: Activation) -> Matrix:
        if bias is not None:
            bias = self._as_panels(bias.float()[:, None], activation is Activation.SWIGLU).clone(
                memory_format=torch.contiguous_format
            )
        return self.pack_groups([weight], 1, activation)._replace(bias=bias)

    def weight_rows(self, matrix: Matrix, rows: Tensor) -> Tensor:
        weight, lanes = matrix.weight[0], self._lanes
        order = _panel_order(weight.dtype)
        panels = weight.permute([order.index(axis) for axis in range(4)])
        return panels[rows // (2 * lanes), rows // lanes % 2, rows % lanes]

    def _as_panels(self, rows: Tensor, gated: bool) -> Tensor:
        parts = torch.unflatten(rows, 0, (2 if gated else 1, -1))
        # The kernel takes panels two at a time.
        if padding := -parts.shape[1] % (4 * self._lanes // len(parts)):
            parts = F.pad(parts, (0, 0, 0, padding))
        if gated:
            return torch.unflatten(parts, 1, (-1, self._lanes)).transpose(0, 1)
        return torch.unflatten(parts[0], 0, (-1, 2, self._lanes))

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        (rows, width), packed = x.shape, _packed(matrix)
        if width != (inputs := packed.groups * packed.depth):
            raise ValueError(f"the matrix takes {inputs} inputs, not {width}")
        out = self._empty(rows, packed.groups * matrix.outputs)
        self._launch(LinearArgs(_address(x), _address(residual), out.data_ptr(), rows, packed))
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return self._norm(x, weight, None, epsilon)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        return self._norm(x, weight, bias, epsilon)

    def _norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        out = self._empty(*x.shape)
        self._launch(NormArgs(*map(_address, (x, weight, bias, out)), *x.shape, epsilon))
        return out

    def new_kv_cache(self, blocks: int, heads: Heads) -> KVCache:
        return (
            torch.empty(blocks, heads.kv, heads.dim, BLOCK_TOKENS),
            torch.empty(blocks, heads.kv, -(-heads.dim // 16), BLOCK_TOKENS, 16),
        )

    def paged_attention(
        self, qkv: Tensor, heads: Heads, rotation: Rotation, cache: KVCache, batch: PagedBatch
    ) -> Tensor:
        return self._attend(qkv, heads, rotation, cache, batch, causal=True)

    def segment_attention(
        self, qkv: Tensor, heads: Heads, lengths: Sequence[int], rotation: Rotation | None = None
    ) -> Tensor:
        # Each segment becomes a sequence in a cache that lives for this call.
        counts = torch.tensor(lengths)
        blocks = torch.tensor([blocks_for(length) for length in lengths])
        starts, first_blocks = counts.cumsum(0) - counts, blocks.cumsum(0) - blocks
        gaps = (first_blocks * BLOCK_TOKENS - starts).repeat_interleave(counts)
        batch = PagedBatch(
            slots=(torch.arange(len(qkv)) + gaps).int(),
            query_starts=F.pad(counts.cumsum(0), (1, 0)).int(),
            context_lengths=counts.int(),
            block_tables=(first_blocks[:, None] + torch.arange(int(blocks.max()))).int(),
        )
        cache = self.new_kv_cache(int(blocks.sum()), heads)
        return self._attend(qkv, heads, rotation, cache, batch, causal=False)

    def _attend(
        self,
        qkv: Tensor,
        heads: Heads,
        rotation: Rotation | None,
        cache: KVCache,
        batch: PagedBatch,
        *,
        causal: bool,
    ) -> Tensor:
        tokens = qkv.shape[0]
        out = self._empty(tokens, heads.query * heads.dim)
        self._launch(
            AttentionArgs(
                *map(_address, (qkv, *(rotation or (None, None)), *cache)),
                *(out.data_ptr(), *heads, causal, _layout(batch)),
            )
        )
        return out

    def latent_attention(
        self,
        inputs: LatentInputs,
        scale: float,
        rotation: Rotation,
        cache: KVCache,
        batch: PagedBatch,
    ) -> Tensor:
        rank, rope_dim = inputs.latents.shape[1], inputs.rope_keys.shape[1]
        if rank % 4:
            raise ValueError("native kernels take latents whose width is a multiple of 4")
        out = self._empty(*inputs.queries.shape)
        pointers = map(_address, (*inputs, *rotation, *cache, out))
        heads = inputs.queries.shape[1] // rank
        self._launch(LatentAttentionArgs(*pointers, heads, rank, rope_dim, scale, _layout(batch)))
        return out

    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> Routes:
        shape = (logits.shape[0], routing.active)
        routes = Routes(self._empty(*shape).view(torch.int32), self._empty(*shape))
        pointers = _address(logits), _address(bias), *(half.data_ptr() for half in routes)
        self._launch(RouteArgs(*pointers, *logits.shape, *routing))
        return routes

    def experts(
        self, x: Tensor, routes: Routes, up: Matrix, down: Matrix, residual: Tensor
    ) -> Tensor:
        tokens, active = routes.chosen.shape
        widths = (1, down.outputs, up.outputs)
        scratch = [self._empty(tokens * active, width) for width in widths]
        out = self._empty(*x.shape)
        self._launch(
            ExpertsArgs(
                *map(_address, (x, residual, routes.weights)),
                _address(routes.chosen, torch.int32),
                *map(_address, (*scratch, out)),
                *(tokens, active, _packed(up), _packed(down)),
            )
        )
        return out

    def sample(self, logits: Tensor, temperatures: Tensor, noise_keys: Tensor) -> Tensor:
        out = torch.empty(len(logits), dtype=torch.int64)
        inputs = _address(logits), _address(temperatures), _address(noise_keys, torch.int64)
        self._pool.run(SampleArgs(*inputs, out.data_ptr(), *logits.shape))
        return out

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape) if self._recording is None else self._arena.allocate(shape)

    def _launch(self, args: KernelArgs) -> None:
        if self._recording is None:
            self._pool.run(args)
        else:
            self._recording.append(args)
