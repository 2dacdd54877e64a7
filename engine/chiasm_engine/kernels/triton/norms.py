# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""RMSNorm and LayerNorm: a row is read once, and summed in fp32."""

import triton
import triton.language as tl
from torch import Tensor

from chiasm_engine.config.shapes import next_power_of_2


@triton.jit
def _normalise(
    x, weight, bias, out, epsilon, STRIDE: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr
):
    token, head, columns = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, TILE)
    inside, places = columns < WIDTH, (token * tl.num_programs(1) + head) * WIDTH + columns
    row = tl.load(x + token * STRIDE + head * WIDTH + columns, mask=inside, other=0).to(tl.float32)
    gains = tl.load(weight + columns, mask=inside, other=0).to(tl.float32)
    if bias is not None:
        row = tl.where(inside, row - tl.sum(row, 0) / WIDTH, 0.0)
    row *= tl.math.rsqrt(tl.sum(row * row, 0) / WIDTH + epsilon) * gains
    if bias is not None:
        row += tl.load(bias + columns, mask=inside, other=0).to(tl.float32)
    tl.store(out + places, row.to(out.dtype.element_ty), mask=inside)


def normalise(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    """LayerNorm with a bias, RMSNorm without. `x` is `[tokens, width]` or a view of heads."""
    x = x if x[0].is_contiguous() else x.contiguous()
    width, out = x.shape[-1], x.new_empty(x.shape)
    tile = next_power_of_2(width)
    warps = min(max(tile // 512, 1), 8)
    _normalise[len(x), x.shape[1] if x.ndim == 3 else 1](
        x, weight, bias, out, float(epsilon), x.stride(0), width, tile, num_warps=warps
    )
    return out
