# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Conversions to and from fp8 (e4m3) and 4-bit codes, by bit operations: sm_80 has no fp8 type."""

import triton
import triton.language as tl

# With its bits moved into a half, an fp8 number comes out exact, but this many times too small.
# Callers make that good in a scale that they apply anyway.
FP8_SHRINK = tl.constexpr(256.0)


@triton.jit
def widen(values, DTYPE: tl.constexpr):
    """Bytes are read as fp8, FP8_SHRINK times too small. Anything else is left as it is."""
    if values.dtype == tl.uint8:
        # Extending the sign copies it into the exponent's top bit too.
        bits = (values.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        values = bits.to(tl.float16, bitcast=True)
        if tl.float16 != DTYPE:
            values = values.to(tl.float32).to(DTYPE)
    return values


@triton.jit
def store_narrowed(places, values, mask):
    """Stores fp32 `values`; into bytes as the nearest fp8 numbers, ties to even, saturating."""
    if places.dtype.element_ty == tl.uint8:
        size = tl.minimum(tl.abs(values), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        # The addition rounds to a multiple of 2**-9, the subnormals' step.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
        sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
        values = sign | tl.where(size < 0.015625, subnormal, normal)
    tl.store(places, values.to(places.dtype.element_ty), mask=mask)


@triton.jit
def code_minus_zero(codes, zeros):
    """Exact, in fp32. Placing a code in the mantissa of 2**23 is faster than converting it."""
    code = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
    return code - (zeros.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
