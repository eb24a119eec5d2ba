# mypy: allow-untyped-defs
"""Conversions between floats and E4M3 codes. Codes travel as uint8, as some GPUs have no such type."""

import triton
import triton.language as tl

# The interpreter's own casts neither round to even nor keep NaN.
_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def widen(codes, dtype: tl.constexpr, NATIVE: tl.constexpr):
    """Exact in every float type."""
    if NATIVE and _COMPILED:
        half = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # In a float16's place, a code has 1/256 of its value, subnormals included.
        bits = codes.to(tl.uint16)
        size = bits & 0x7F
        bits = tl.where(size == 0x7F, 0x7E00, ((bits & 0x80) << 8) | (size << 7))
        half = bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
    return half if dtype == tl.float16 else half.to(tl.float32).to(dtype)


@triton.jit
def narrow(x, NATIVE: tl.constexpr):
    """From float32: clamped to +-448, then rounded to nearest even. NaN stays NaN."""
    if NATIVE and _COMPILED:
        codes = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)  # the instruction saturates
    else:
        bits = x.to(tl.int32, bitcast=True)
        size = tl.minimum(bits & 0x7FFFFFFF, 0x43E00000)  # 448
        normal = ((size + 0x7FFFF + ((size >> 20) & 1)) >> 20) - (120 << 3)
        # Floats near 2**14 are as far apart as the subnormal codes, so the addition rounds.
        subnormal = (size.to(tl.float32, bitcast=True) + 16384.0).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(size < 0x3C800000, subnormal, normal)  # 2**-6
        code = tl.where((bits & 0x7FFFFFFF) > 0x7F800000, 0x7F, code)
        codes = (code | ((bits >> 24) & 0x80)).to(tl.uint8)
    return codes
