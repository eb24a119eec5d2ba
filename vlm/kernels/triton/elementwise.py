# mypy: allow-untyped-defs
"""The operations that take each element by itself: sums, gates and soft caps."""

from typing import Literal

import triton
import triton.language as tl
from torch import Tensor

from vlm.kernels.interface import GateActivation
from vlm.kernels.triton.epilogue import activate
from vlm.kernels.triton.target import Target, row_tile


def elementwise(
    target: Target,
    function: Literal["add", "gate", "soft_cap"],
    x: Tensor,
    y: Tensor | None,
    activation: GateActivation | None = None,
    factor: float = 1.0,
) -> Tensor:
    out = x.new_empty(x.shape)
    if out.numel():
        rows, width = x.shape
        height, block, _ = row_tile(target, width, 1024)
        _elementwise[(triton.cdiv(rows, height) * triton.cdiv(width, block),)](
            x, y, out, rows, width, x.stride(0), 0 if y is None else y.stride(0), float(factor),
            function, activation, ONE_COLUMN=y is not None and y.shape[1] == 1, ROWS=height, BLOCK=block,
        )  # fmt: skip
    return out


@triton.jit
def _tanh(x):
    """Near zero the exponential form would lose its digits, so the series of Cephes' tanhf is used there."""
    z = tl.minimum(x * x, 1.0)
    series = (((-5.70498872745e-3 * z + 2.06390887954e-2) * z - 5.37397155531e-2) * z + 0.133314422036) * z
    return tl.where(tl.abs(x) < 0.625, (series - 0.333332819422) * z * x + x, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit(do_not_specialize=["rows"])
def _elementwise(
    x, y, out, rows, width, x_stride, y_stride, factor,
    FUNCTION: tl.constexpr, ACTIVATION: tl.constexpr, ONE_COLUMN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (columns < width)
    result = tl.load(x + row * x_stride + columns, inside, 0.0).to(tl.float32)
    if y is not None:
        other = tl.load(y + row * y_stride + (0 if ONE_COLUMN else 1) * columns, inside, 0.0).to(tl.float32)
        result = result * activate(other, ACTIVATION) if FUNCTION == "gate" else result + other
    if FUNCTION == "soft_cap":
        result = _tanh(result / factor)
    tl.store(out + row * width + columns, result * factor, inside)
