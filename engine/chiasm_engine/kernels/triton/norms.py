# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""RMSNorm and LayerNorm: a row is read once, and summed in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _normalise(x, weight, bias, out, epsilon, WIDTH: tl.constexpr, TILE: tl.constexpr):
    columns = tl.arange(0, TILE)
    inside, places = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(x + places, mask=inside, other=0).to(tl.float32)
    gains = tl.load(weight + columns, mask=inside, other=0).to(tl.float32)
    if bias is not None:
        row = tl.where(inside, row - tl.sum(row, 0) / WIDTH, 0.0)
    row *= tl.math.rsqrt(tl.sum(row * row, 0) / WIDTH + epsilon) * gains
    if bias is not None:
        row += tl.load(bias + columns, mask=inside, other=0).to(tl.float32)
    tl.store(out + places, row.to(out.dtype.element_ty), mask=inside)


def normalise(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    """LayerNorm with a bias, RMSNorm without."""
    (rows, width), out = x.shape, torch.empty_like(x)
    tile = triton.next_power_of_2(width)
    warps = min(max(tile // 512, 1), 8)
    _normalise[(rows,)](x, weight, bias, out, float(epsilon), width, tile, num_warps=warps)
    return out
