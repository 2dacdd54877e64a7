"""Every kernel in plain torch: the oracle for the others, and the fallback without a compiler."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from chiasm_engine.kernels.interface import (
    Activation,
    Heads,
    Kernels,
    KVCache,
    Matrix,
    PagedBatch,
    Rotation,
)
from chiasm_engine.shapes import BLOCK_TOKENS, blocks_for

_LOW_32 = 0xFFFFFFFF


def _scramble(x: Tensor) -> Tensor:
    # Both multipliers are odd and below 2**31, so the products fit in int64.
    x = (x ^ (x >> 16)) * 0x7FEB352D & _LOW_32
    x = (x ^ (x >> 15)) * 0x446CA68B & _LOW_32
    return x ^ (x >> 16)


def gumbel_noise(keys: Tensor, vocabulary: int) -> Tensor:
    """`[keys, vocabulary]` of noise, each value a function of its key and token id alone."""
    keys, tokens = keys[:, None], torch.arange(vocabulary, device=keys.device)
    bits = _scramble((_scramble(tokens ^ (keys & _LOW_32)) + (keys >> 32)) & _LOW_32)
    uniform = ((bits >> 9).float() + 0.5) * 2.0**-23
    return -torch.log(-torch.log(uniform))


def _split_heads(qkv: Tensor, heads: Heads) -> Sequence[Tensor]:
    return qkv.view(len(qkv), -1, heads.dim).split_with_sizes([heads.query, heads.kv, heads.kv], 1)


def _rotate(x: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = rotation.cos[:, None], rotation.sin[:, None]
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Takes `[tokens, heads, dim]`, and returns `[tokens, heads * dim]`."""
    q, k, v = (x.transpose(0, 1)[None] for x in (queries, keys, values))
    mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, enable_gqa=True)
    return mixed[0].transpose(0, 1).flatten(1)


class ReferenceKernels(Kernels):
    name = "torch reference"

    def pack(self, weight: Tensor, bias: Tensor | None, activation: Activation) -> Matrix:
        outputs = len(weight) // 2 if activation is Activation.SWIGLU else len(weight)
        bias = None if bias is None else bias.to(torch.float32, copy=True)
        return Matrix(weight.to(torch.float32, copy=True), bias, outputs, activation)

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        out = F.linear(x, matrix.weight, matrix.bias)
        if matrix.activation is Activation.GELU_TANH:
            out = F.gelu(out, approximate="tanh")
        elif matrix.activation is Activation.SWIGLU:
            gate, up = out.chunk(2, dim=-1)
            out = F.silu(gate) * up
        return out if residual is None else out + residual

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return F.rms_norm(x, [x.shape[-1]], weight, epsilon)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        return F.layer_norm(x, [x.shape[-1]], weight, bias, epsilon)

    def new_kv_cache(self, blocks: int, heads: Heads) -> KVCache:
        shape = (blocks, BLOCK_TOKENS, heads.kv, heads.dim)
        return KVCache(torch.empty(shape), torch.empty(shape))

    def paged_attention(
        self, qkv: Tensor, heads: Heads, rotation: Rotation, cache: KVCache, batch: PagedBatch
    ) -> Tensor:
        queries, new_keys, new_values = _split_heads(qkv, heads)
        queries = _rotate(queries, rotation)
        cache.keys.flatten(0, 1)[batch.slots] = _rotate(new_keys, rotation)
        cache.values.flatten(0, 1)[batch.slots] = new_values

        outputs = []
        spans = itertools.pairwise(batch.query_starts.tolist())
        for (start, end), length, table in zip(
            spans, batch.context_lengths.tolist(), batch.block_tables, strict=True
        ):
            blocks = table[: blocks_for(length)]
            keys, values = (half[blocks].flatten(0, 1)[:length] for half in cache)
            positions = torch.arange(length, device=qkv.device)
            visible = positions <= positions[length - (end - start) :, None]
            outputs.append(_attend(queries[start:end], keys, values, visible))
        return torch.cat(outputs)

    def segment_attention(self, qkv: Tensor, heads: Heads, lengths: Sequence[int]) -> Tensor:
        segments = qkv.split_with_sizes(list(lengths))
        return torch.cat([_attend(*_split_heads(segment, heads)) for segment in segments])

    def sample(self, logits: Tensor, temperatures: Tensor, noise_keys: Tensor) -> Tensor:
        peaks = logits.amax(dim=-1)
        scores = logits - peaks[:, None]
        if (random := temperatures > 0).any():
            noise = gumbel_noise(noise_keys[random], logits.shape[1])
            scores[random] = scores[random] / temperatures[random, None] + noise
        return torch.where(peaks.isfinite(), scores.argmax(dim=-1), -1)
