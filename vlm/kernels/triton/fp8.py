# mypy: allow-untyped-defs
"""Conversions between floats and E4M3 codes. Codes travel as uint8, as some GPUs have no such type."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.kernels.formats import FP8, FP8_LARGEST
from vlm.kernels.triton.target import Target, row_tile

# The interpreter's own casts neither round to even nor keep NaN.
_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)
_LARGEST = tl.constexpr(FP8_LARGEST)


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


def round_rows(target: Target, x: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 values, and the float32 [rows, 1] scales that multiply them."""
    rows, width = x.shape
    values, scales = torch.empty_like(x, dtype=torch.uint8), x.new_empty(rows, 1, dtype=torch.float32)
    height, block, warps = row_tile(target, width, 16384)
    _round_rows[(triton.cdiv(rows, height),)](
        x, values, scales, rows, width, NATIVE=target.has_fp8, ROWS=height, BLOCK=block, num_warps=warps
    )
    return values.view(FP8), scales


@triton.jit(do_not_specialize=["rows"])
def _round_rows(x, values, scales, rows, width, NATIVE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    at, real = row * width + columns, row < rows
    # The first block, which is the whole of most rows, is read only once.
    first = tl.load(x + at, real & (columns < width), 0.0).to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(first), 1, keep_dims=True), 1e-30)
    for start in range(BLOCK, width, BLOCK):
        more = tl.load(x + at + start, real & (start + columns < width), 0.0).to(tl.float32)
        largest = tl.maximum(largest, tl.max(tl.abs(more), 1, keep_dims=True))
    gain = tl.div_rn(tl.full([ROWS, 1], _LARGEST, tl.float32), largest)
    tl.store(scales + row, largest / _LARGEST, real)
    tl.store(values + at, narrow(first * gain, NATIVE), real & (columns < width))
    for start in range(BLOCK, width, BLOCK):
        inside = real & (start + columns < width)
        more = tl.load(x + at + start, inside, 0.0).to(tl.float32)
        tl.store(values + at + start, narrow(more * gain, NATIVE), inside)
