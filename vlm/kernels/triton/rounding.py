# mypy: allow-untyped-defs
"""Rounds activations to FP8, with a scale for each token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.kernels.formats import FP8, FP8_LARGEST
from vlm.kernels.triton.fp8 import narrow
from vlm.kernels.triton.target import Target
from vlm.kernels.triton.tiles import row_tile

_LARGEST = tl.constexpr(FP8_LARGEST)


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
