# mypy: allow-untyped-defs
"""What follows a matrix product, in one pass: the sum of partial results, the activation, the gate and the residual."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.architecture import Activation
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
    y = tl.zeros([ROWS, BLOCK], tl.float32)
    up = tl.zeros([ROWS, BLOCK], tl.float32)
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
    if residual is not None:
        y += tl.load(residual + row * width + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * width + columns, y, inside)
