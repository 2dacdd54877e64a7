"""The kernel set for CUDA. No operation waits for the device, and no shape depends on data."""

import itertools
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.varlen import varlen_attn

from chiasm_engine.config.shapes import BLOCK_TOKENS, DeltaShape, Heads, Routing
from chiasm_engine.kernels.interface import (
    AttentionSpec,
    Decay,
    Kernels,
    KVCache,
    LatentInputs,
    PagedBatch,
    Rotation,
    Routes,
    Segments,
    StateBatch,
    split_heads,
)
from chiasm_engine.kernels.matrix import Activation, Matrix, stack_groups
from chiasm_engine.kernels.quantised import Weight
from chiasm_engine.kernels.transfers import to_device
from chiasm_engine.kernels.triton import (
    convolution,
    delta,
    experts,
    nucleus,
    packing,
    penalties,
    rotary,
    sampling,
    scaled,
)
from chiasm_engine.kernels.triton.attention import attend
from chiasm_engine.kernels.triton.epilogue import finish
from chiasm_engine.kernels.triton.gates import gate
from chiasm_engine.kernels.triton.norms import normalise
from chiasm_engine.kernels.triton.products import multiply

# From here on a product is bound by arithmetic, and cuBLAS repays a passing 16-bit copy.
_DEQUANTISE_FROM_ROWS = 512


def _attend_by_length(parts: Sequence[Tensor], lengths: Sequence[int]) -> Tensor:
    """For what flash attention does not take. Neighbours of one length make one batch."""
    outputs, start = [], 0
    for length, run in itertools.groupby(lengths):
        rows = slice(start, start := start + length * len(list(run)))
        q, k, v = (torch.unflatten(x[rows], 0, (-1, length)).transpose(1, 2) for x in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, enable_gqa=q.shape != k.shape)
        outputs.append(mixed.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)


class TritonKernels(Kernels):
    """Triton launches on the thread's current device and stream, which must be `device`'s.

    On the CPU it needs Triton's interpreter. Given `processors`, it divides work for that many.
    """

    name = "Triton"

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        *,
        fp8_cache: bool = False,
        fp8_activations: bool = False,
        processors: int | None = None,
    ) -> None:
        """`fp8_activations` allows FP8 arithmetic on FP8 weights, if the GPU has it."""
        self.scalings = scaled.Scalings()
        self.device, self.dtype, self.fp8_cache = device, dtype, fp8_cache
        if device.type == "cuda":
            gpu = torch.cuda.get_device_properties(device)
            if gpu.major < 8:
                raise ValueError(
                    f"the {gpu.name} has compute capability {gpu.major}.{gpu.minor}, "
                    "and the GPU kernels need 8.0 or more"
                )
            processors = processors or gpu.multi_processor_count
            if fp8_activations and dtype == torch.bfloat16:
                self.scalings = scaled.scalings_of(
                    (gpu.major, gpu.minor), torch.version.cuda or "0"
                )
            torch.set_float32_matmul_precision("highest")  # keeps cuBLAS from using TF32
        self._processors = processors or 1

    def _activations(self, x: Tensor) -> Tensor:
        return x.to(self.dtype).contiguous()

    def pack_groups(self, weights: Iterable[Weight], count: int, activation: Activation) -> Matrix:
        return stack_groups(
            weights,
            count,
            activation,
            partial(packing.lay_out, activation=activation, device=self.device, dtype=self.dtype),
            lambda shape, dtype: torch.empty(shape, dtype=dtype, device=self.device),
        )

    def pack(self, weight: Weight, bias: Tensor | None, activation: Activation) -> Matrix:
        if bias is not None:
            bias = packing.in_tile_order(bias, activation).to(self.device, self.dtype, copy=True)
        return self.pack_groups([weight], 1, activation)._replace(bias=bias)

    def weight_rows(self, matrix: Matrix, rows: Tensor) -> Tensor:
        return packing.read_rows(matrix, rows, self.dtype)

    def _inputs(self, x: Tensor, matrix: Matrix) -> Tensor:
        if x.shape[1] != (inputs := len(matrix.weight) * packing.inputs_of(matrix)):
            raise ValueError(f"the matrix takes {inputs} inputs, not {x.shape[1]}")
        return self._activations(x)

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        x = self._inputs(x, matrix)
        residual = None if residual is None else self._activations(residual)
        if self.scalings.suit(matrix, len(x)):
            return scaled.multiply(x, matrix, residual)
        if len(matrix.weight) > 1 or (matrix.scales is not None and len(x) < _DEQUANTISE_FROM_ROWS):
            return multiply(x, matrix, residual, self.dtype, self._processors)
        weight = packing.read_rows(matrix, None, self.dtype)
        if matrix.activation is Activation.IDENTITY:
            if residual is None:
                return F.linear(x, weight, matrix.bias)
            if matrix.bias is None:
                return torch.addmm(residual, x, weight.T)
            return F.linear(x, weight, matrix.bias).add_(residual)  # launches sooner than Triton
        out = x.new_empty(len(x), matrix.outputs)
        finish(F.linear(x, weight)[:, None], matrix.bias, matrix.activation, residual, out)
        return out

    def scores(self, x: Tensor, matrix: Matrix) -> Tensor:
        if self.dtype == torch.float32:
            return self.linear(x, matrix)
        return multiply(self._inputs(x, matrix), matrix, None, torch.float32, self._processors)

    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> Routes:
        return experts.route(logits.contiguous(), bias, routing)

    def experts(
        self, x: Tensor, routes: Routes, up: Matrix, down: Matrix, residual: Tensor
    ) -> Tensor:
        return experts.mix(self._activations(x), routes, up, down, self._activations(residual))

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return normalise(x.to(self.dtype), weight, None, epsilon)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        return normalise(self._activations(x), weight, bias, epsilon)

    def new_kv_cache(self, blocks: int, heads: Heads, *, wide: bool = False) -> KVCache:
        return self._new_pages(2, blocks, heads.kv, BLOCK_TOKENS, heads.dim, wide=wide)

    def rotate_and_store(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        rotation: Rotation,
        cache: KVCache,
        batch: PagedBatch,
    ) -> Tensor:
        return rotary.rotate_and_store(
            queries, keys, values, _contiguous(rotation), cache, batch.slots
        )

    def attend(
        self, queries: Tensor, spec: AttentionSpec, cache: KVCache, batch: PagedBatch
    ) -> Tensor:
        heads, rows = (
            Heads(queries.shape[1], cache[0].shape[1], queries.shape[2]),
            queries.flatten(1),
        )
        # In place: a program writes only the rows that it has read, and padding stays zero.
        attend(rows, None, cache[0], cache[1], heads, spec, batch, rows, self._processors)
        return rows

    def latent_attention(
        self,
        inputs: LatentInputs,
        scale: float,
        rotation: Rotation,
        cache: KVCache,
        batch: PagedBatch,
    ) -> Tensor:
        inputs = LatentInputs(*map(self._activations, inputs))
        rank, out = inputs.latents.shape[1], torch.empty_like(inputs.queries)
        rotary.rotate_and_store_latent(inputs, _contiguous(rotation), cache[0], batch.slots, out)
        heads = Heads(out.shape[1] // rank, 1, rank)
        spec = AttentionSpec(scale)
        attend(*inputs[:2], cache[0], None, heads, spec, batch, out, self._processors)
        return out

    def segments(self, lengths: Sequence[int], tokens: int | None = None) -> Segments:
        lengths = super().segments(lengths, tokens).lengths
        starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
        return Segments(lengths, to_device(starts, self.device))

    def segment_attention(
        self,
        qkv: Tensor,
        heads: Heads,
        lengths: Sequence[int] | Segments,
        rotation: Rotation | None = None,
    ) -> Tensor:
        qkv = self._activations(qkv)
        if rotation:
            rotary.rotate_in_place(qkv, heads, _contiguous(rotation))
        q, k, v = split_heads(qkv, heads)
        runs, starts = lengths if isinstance(lengths, Segments) else self.segments(lengths)
        if starts is None or not self._flash_takes(heads):
            return _attend_by_length((q, k, v), runs).flatten(1)
        mixed = varlen_attn(q, k, v, starts, starts, max(runs), max(runs))
        assert isinstance(mixed, Tensor)
        return mixed.flatten(1)

    def _flash_takes(self, heads: Heads) -> bool:
        fitting = heads.dim % 8 == 0 and heads.dim <= 256 and heads.query == heads.kv
        return fitting and self.device.type != "cpu" and self.dtype != torch.float32

    def convolve(self, x: Tensor, weight: Tensor, histories: Tensor, batch: StateBatch) -> Tensor:
        return convolution.convolve(x, weight, histories, batch)

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        decay: Decay,
        shape: DeltaShape,
        states: Tensor,
        batch: StateBatch,
    ) -> Tensor:
        qkv, gates = self._activations(qkv), self._activations(gates)
        return delta.delta_rule(qkv, gates, decay, shape, states, batch)

    def gate(self, x: Tensor, gates: Tensor, *, silu: bool = False) -> Tensor:
        return gate(self._activations(x), gates, silu)

    def penalise(self, logits: Tensor, counts: Tensor, rows: Tensor, amounts: Tensor) -> None:
        penalties.penalise(logits, counts, rows, amounts)

    def nucleus_floors(self, logits: Tensor, temperatures: Tensor, top_ps: Tensor) -> Tensor:
        return nucleus.nucleus_floors(*(x.contiguous() for x in (logits, temperatures, top_ps)))

    def sample(self, logits: Tensor, temperatures: Tensor, noise_keys: Tensor) -> Tensor:
        return sampling.sample(*(x.contiguous() for x in (logits, temperatures, noise_keys)))


def _contiguous(rotation: Rotation) -> Rotation:
    return Rotation(*(angles.contiguous() for angles in rotation))
