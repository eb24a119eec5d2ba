# mypy: allow-untyped-defs
"""What follows a matrix product, in one pass: the sum of partial results, the activation, the gate and the residual."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.architecture import Activation
from vlm.kernels.formats import dtype_name
from vlm.kernels.interface import Weight
from vlm.kernels.triton.fp8 import Rounded, store_scales, to_fp8
from vlm.kernels.triton.target import Target, row_tile


def epilogue(
    target: Target,
    parts: Tensor,
    dtype: torch.dtype,
    activation: Activation | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """Sum `parts` [count, rows, columns] in order, then apply the activation, the gate and the residual.

    Parts are the splits of a product, or a token's experts with their float32 `weights` [count, rows].
    May overwrite `parts`.
    """
    count, rows, columns = parts.shape
    width = columns // 2 if gated else columns
    in_place = count == 1 and not gated and parts.dtype == dtype
    out = parts[0] if in_place else parts.new_empty(rows, width, dtype=dtype)
    if out.numel():
        height, block, _ = row_tile(target, width, 1024)
        _epilogue[(triton.cdiv(rows, height) * triton.cdiv(width, block),)](
            parts, weights, residual, out, count, rows, width, activation, gated, ROWS=height, BLOCK=block
        )
    return out


def epilogue_to_fp8(
    target: Target, parts: Tensor, dtype: torch.dtype, activation: Activation | None, gated: bool, reader: Weight | None
) -> Rounded:
    """As `epilogue` and then `quantize_per_token`, without writing what lies between them. No size is zero."""
    count, rows, width = len(parts), parts.shape[1], parts.shape[2] // (2 if gated else 1)
    out = Rounded.empty(rows, width, dtype, parts.device, reader)
    height, block, warps = row_tile(target, width, 16384)
    _epilogue_to_fp8[(triton.cdiv(rows, height),)](
        parts, out.codes, out.copies, len(out.copies), count, rows, width, activation, gated,
        DTYPE=getattr(tl, dtype_name(dtype)), HAS_FP8=target.has_fp8, ROWS=height, BLOCK=block, num_warps=warps,
    )  # fmt: skip
    return out


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh(z)) / 2 is sigmoid(2z)
    elif ACTIVATION == "quick_gelu":
        x = x * tl.sigmoid(1.702 * x)
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    return x


@triton.jit(do_not_specialize=["count", "rows"])
def _epilogue(
    parts,
    weights,
    residual,
    out,
    count,
    rows,
    width,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (columns < width)
    y = _combine(parts, weights, count, rows, width, row, columns, ACTIVATION, GATED)
    if residual is not None:
        y += tl.load(residual + row * width + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * width + columns, y, inside)


@triton.jit(do_not_specialize=["copies", "count", "rows"])
def _epilogue_to_fp8(
    parts, codes, scales, copies, count, rows, width, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    DTYPE: tl.constexpr, HAS_FP8: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    # A row's blocks before its last are made again once its scale is known. Most rows have none.
    last = (width - 1) // BLOCK * BLOCK
    largest = tl.zeros([ROWS, 1], tl.float32)
    for start in range(0, last, BLOCK):
        earlier = _combine(parts, None, count, rows, width, row, start + columns, ACTIVATION, GATED).to(DTYPE)
        largest = tl.maximum(largest, tl.max(tl.abs(earlier.to(tl.float32)), 1, keep_dims=True))
    y = _combine(parts, None, count, rows, width, row, last + columns, ACTIVATION, GATED).to(DTYPE).to(tl.float32)
    gain = store_scales(scales, copies, row, rows, tl.maximum(largest, tl.max(tl.abs(y), 1, keep_dims=True)))
    codes += row * width
    tl.store(codes + last + columns, to_fp8(y * gain, HAS_FP8), (row < rows) & (last + columns < width))
    for start in range(0, last, BLOCK):
        again = _combine(parts, None, count, rows, width, row, start + columns, ACTIVATION, GATED).to(DTYPE)
        tl.store(codes + start + columns, to_fp8(again.to(tl.float32) * gain, HAS_FP8), row < rows)


@triton.jit
def _combine(parts, weights, count, rows, width, row, columns, ACTIVATION: tl.constexpr, GATED: tl.constexpr):
    """The sum of the parts, activated and gated. It is zero outside the matrix."""
    inside = (row < rows) & (columns < width)
    y = tl.zeros(inside.shape, tl.float32)
    up = tl.zeros(inside.shape, tl.float32)
    for part in range(count):
        source_row = part * rows + row
        weight = 1.0 if weights is None else tl.load(weights + source_row, row < rows, 0.0)
        at = parts + source_row * width * (2 if GATED else 1) + columns
        y += weight * tl.load(at, inside, 0.0).to(tl.float32)
        if GATED:
            up += weight * tl.load(at + width, inside, 0.0).to(tl.float32)
    y = activate(y, ACTIVATION)
    if GATED:
        y *= up
    return y
