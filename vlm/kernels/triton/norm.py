# mypy: allow-untyped-defs
"""RMSNorm and LayerNorm, with the residual addition before them. A program holds whole rows, so it reads them once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.kernels.interface import Weight
from vlm.kernels.triton.fp8 import Rounded, store_scales, to_fp8
from vlm.kernels.triton.target import Target, row_tile


def norm(
    target: Target,
    x: Tensor,
    update: Tensor | None,
    scale: Tensor,
    shift: Tensor | None,
    eps: float,
    reader: Weight | None = None,
) -> tuple[Tensor, Tensor]:
    """`x + update`, written over `update`, and the norm of that. With no update, `x` and its norm.

    For a `reader`, the norm is rounded to FP8 too.
    """
    x, update = x.contiguous(), None if update is None else update.contiguous()
    out = torch.empty_like(x)
    if x.numel():
        rows, width = x.shape
        height, block, warps = row_tile(target, width)
        fp8: tuple[object, ...] = None, None, 0
        if reader:
            rounded = Rounded.empty(rows, width, x.dtype, x.device, reader)
            rounded.attach(out)
            fp8 = rounded.codes, rounded.copies, len(rounded.copies)
        _norm[(triton.cdiv(rows, height),)](
            x, update, scale, shift, out, *fp8, rows, width, eps,
            HAS_FP8=target.has_fp8, ROWS=height, BLOCK=block, num_warps=warps,
        )  # fmt: skip
    return x if update is None else update, out


@triton.jit(do_not_specialize=["copies", "rows"])
def _norm(
    x, update, scale, shift, out, codes, scales, copies, rows, width, eps,
    HAS_FP8: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (columns < width)
    y = tl.load(x + row * width + columns, inside, 0.0).to(tl.float32)
    gain = tl.load(scale + columns, columns < width).to(tl.float32)
    if update is not None:
        y += tl.load(update + row * width + columns, inside, 0.0).to(tl.float32)
        y = y.to(out.dtype.element_ty).to(tl.float32)  # as it is when it passes between pipeline stages
        tl.store(update + row * width + columns, y, inside)
    if shift is not None:
        y = tl.where(inside, y - tl.sum(y, 1, keep_dims=True) / width, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / width + eps)
    if shift is not None:
        y = y * gain + tl.load(shift + columns, columns < width).to(tl.float32)
    else:
        y = y.to(out.dtype.element_ty).to(tl.float32) * gain  # the reference rounds here too
    y = y.to(out.dtype.element_ty)
    tl.store(out + row * width + columns, y, inside)
    if codes is not None:
        exact = tl.where(inside, y.to(tl.float32), 0.0)
        factor = store_scales(scales, copies, row, rows, tl.max(tl.abs(exact), 1, keep_dims=True))
        tl.store(codes + row * width + columns, to_fp8(exact * factor, HAS_FP8), inside)
