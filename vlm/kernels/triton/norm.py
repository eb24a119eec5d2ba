# mypy: allow-untyped-defs
"""RMSNorm and LayerNorm. A program holds a whole row, so it reads the row once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.kernels.triton.target import Target


def norm(target: Target, x: Tensor, scale: Tensor, shift: Tensor | None, eps: float) -> Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    if x.numel():
        rows, width = x.shape
        block = triton.next_power_of_2(width)
        warps = min(16, max(1, block // (16 * target.warp_size)))
        _norm[(rows,)](x, scale, shift, out, width, eps, BLOCK=block, num_warps=warps)
    return out


@triton.jit
def _norm(x, scale, shift, out, width, eps, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    at = tl.program_id(0).to(tl.int64) * width + columns
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    gain = tl.load(scale + columns, inside).to(tl.float32)
    if shift is not None:
        row = tl.where(inside, row - tl.sum(row) / width, 0.0)
    row *= tl.rsqrt(tl.sum(row * row) / width + eps)
    if shift is not None:
        row = row * gain + tl.load(shift + columns, inside).to(tl.float32)
    else:
        row = row.to(out.dtype.element_ty).to(tl.float32) * gain  # models were trained with this rounding
    tl.store(out + at, row, inside)
