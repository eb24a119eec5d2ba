# mypy: allow-untyped-defs
"""FP8 (E4M3) conversions, and the quantization of activations. Codes travel as uint8, as some GPUs lack the type."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.kernels.formats import FP8, FP8_LARGEST
from vlm.kernels.interface import Weight
from vlm.kernels.triton.target import Target, row_tile

# The interpreter's own casts neither round to even nor keep NaN.
_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)
_LARGEST = tl.constexpr(FP8_LARGEST)


@triton.jit
def from_fp8(codes, dtype: tl.constexpr, HAS_FP8: tl.constexpr):
    """Codes as `dtype`. Every float type holds them exactly."""
    if HAS_FP8 and _COMPILED:
        half = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # Shifted into a float16's bits, a code has 1/256 of its value, subnormals included.
        bits = codes.to(tl.uint16)
        magnitude = bits & 0x7F
        bits = tl.where(magnitude == 0x7F, 0x7E00, ((bits & 0x80) << 8) | (magnitude << 7))
        half = bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
    return half if dtype == tl.float16 else half.to(tl.float32).to(dtype)


@triton.jit
def to_fp8(x, HAS_FP8: tl.constexpr):
    """Codes from float32: clamped to +-448, then rounded to nearest even. NaN stays NaN."""
    if HAS_FP8 and _COMPILED:
        codes = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)  # the instruction saturates
    else:
        bits = x.to(tl.int32, bitcast=True)
        magnitude = tl.minimum(bits & 0x7FFFFFFF, 0x43E00000)  # 448
        normal = ((magnitude + 0x7FFFF + ((magnitude >> 20) & 1)) >> 20) - (120 << 3)
        # Floats near 2**14 are as far apart as the subnormal codes, so the addition rounds.
        subnormal = (magnitude.to(tl.float32, bitcast=True) + 16384.0).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(magnitude < 0x3C800000, subnormal, normal)  # 2**-6
        code = tl.where((bits & 0x7FFFFFFF) > 0x7F800000, 0x7F, code)
        codes = (code | ((bits >> 24) & 0x80)).to(tl.uint8)
    return codes


@dataclass(frozen=True)
class Rounded:
    """Activations in FP8, with a scale for each token. Rows come in fours, as cuBLAS's block scaling needs."""

    codes: Tensor  # uint8 [padded rows, width]
    copies: Tensor  # float32 [copies, padded rows] of the scales: one, or one for each of the reader's block columns
    rows: int
    dtype: torch.dtype  # that they were rounded from

    @classmethod
    def empty(cls, rows: int, width: int, dtype: torch.dtype, device: torch.device, reader: Weight | None) -> "Rounded":
        copies = 1 if reader is None or reader.block_scales is None else reader.block_scales.shape[1]
        codes = torch.empty(rows + -rows % 4, width, dtype=torch.uint8, device=device)
        return cls(codes, codes.new_empty(copies, len(codes), dtype=torch.float32), rows, dtype)

    @property
    def values(self) -> Tensor:
        return self.codes[: self.rows].view(FP8)

    @property
    def scales(self) -> Tensor:
        """[rows, 1], which multiply the `values`."""
        return self.copies[0, : self.rows].view(-1, 1)

    def attach(self, exact: Tensor) -> None:
        """Let `quantize_per_token` find these for that very tensor, which must not change. A view has none."""
        vars(exact)["rounded"] = self


def quantize_per_token(target: Target, x: Tensor, reader: Weight | None = None) -> Rounded:
    """In a pass of its own, unless the kernel that made `x` has rounded it too."""
    if rounded := vars(x).get("rounded"):
        return rounded
    rows, width = x.shape
    out = Rounded.empty(rows, width, x.dtype, x.device, reader)
    height, block, warps = row_tile(target, width, 16384)
    _quantize_per_token[(triton.cdiv(rows, height),)](
        x, out.codes, out.copies, len(out.copies), rows, width,
        HAS_FP8=target.has_fp8, ROWS=height, BLOCK=block, num_warps=warps,
    )  # fmt: skip
    return out


@triton.jit
def store_scales(scales, copies, row, rows, largest):
    """Fill a `Rounded`'s scales from the largest magnitudes of these rows. Returns what to multiply the rows by."""
    largest = tl.maximum(largest, 1e-30)
    for first in range(0, copies, 32):
        copy = first + tl.arange(0, 32)[None, :]
        tl.store(scales + copy * (tl.cdiv(rows, 4) * 4) + row, largest / _LARGEST, (row < rows) & (copy < copies))
    return tl.div_rn(tl.full(largest.shape, _LARGEST, tl.float32), largest)


@triton.jit(do_not_specialize=["copies", "rows"])
def _quantize_per_token(
    x, values, scales, copies, rows, width, HAS_FP8: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    at, real = row * width + columns, row < rows
    # The first block, which is the whole of most rows, is read only once.
    first = tl.load(x + at, real & (columns < width), 0.0).to(tl.float32)
    largest = tl.max(tl.abs(first), 1, keep_dims=True)
    for start in range(BLOCK, width, BLOCK):
        more = tl.load(x + at + start, real & (start + columns < width), 0.0).to(tl.float32)
        largest = tl.maximum(largest, tl.max(tl.abs(more), 1, keep_dims=True))
    gain = store_scales(scales, copies, row, rows, largest)
    tl.store(values + at, to_fp8(first * gain, HAS_FP8), real & (columns < width))
    for start in range(BLOCK, width, BLOCK):
        inside = real & (start + columns < width)
        more = tl.load(x + at + start, inside, 0.0).to(tl.float32)
        tl.store(values + at + start, to_fp8(more * gain, HAS_FP8), inside)
