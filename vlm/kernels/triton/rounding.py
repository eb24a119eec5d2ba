# mypy: allow-untyped-defs
"""Rounds activations to FP8, with a scale for each token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.kernels.fp8 import FP8, FP8_LARGEST
from vlm.kernels.triton.e4m3 import narrow
from vlm.kernels.triton.target import Target


def round_rows(target: Target, x: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 values, and the float32 [rows, 1] scales that multiply them."""
    rows, width = x.shape
    values, scales = torch.empty_like(x, dtype=torch.uint8), x.new_empty(rows, 1, dtype=torch.float32)
    block = min(16384, triton.next_power_of_2(width))
    warps = min(16, max(1, block // (16 * target.warp_size)))
    _round_rows[(rows,)](
        x, values, scales, width, LARGEST=FP8_LARGEST, NATIVE=target.has_fp8, BLOCK=block, num_warps=warps
    )
    return values.view(FP8), scales


@triton.jit
def _round_rows(x, values, scales, width, LARGEST: tl.constexpr, NATIVE: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    x += row * width
    values += row * width
    # The first block, which is the whole of most rows, is read only once.
    first = tl.load(x + columns, columns < width, 0.0).to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(first)), 1e-30)
    for start in range(BLOCK, width, BLOCK):
        more = tl.load(x + start + columns, start + columns < width, 0.0).to(tl.float32)
        largest = tl.maximum(largest, tl.max(tl.abs(more)))
    gain = tl.div_rn(LARGEST, largest)
    tl.store(scales + row, largest / LARGEST)
    tl.store(values + columns, narrow(first * gain, NATIVE), columns < width)
    for start in range(BLOCK, width, BLOCK):
        more = tl.load(x + start + columns, start + columns < width, 0.0).to(tl.float32)
        tl.store(values + start + columns, narrow(more * gain, NATIVE), start + columns < width)
