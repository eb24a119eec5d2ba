"""How matrices are stored: row by row, unpadded, 8-bit ones in 8 bits. Free of Triton, so that a plan can use it."""

import torch
from torch import Tensor

from vlm.kernels.formats import FP8, Fp8Matrix, Matrix
from vlm.kernels.interface import Weight


def pack(
    device: torch.device, dtype: torch.dtype, matrix: Matrix, bias: Tensor | None, gated: bool, scales: Tensor | None
) -> Weight:
    def place(tensor: Tensor, stored: torch.dtype) -> Tensor:
        return torch.empty(tensor.shape, dtype=stored, device=device).copy_(tensor)

    rows, columns = matrix.shape
    group = offset = 0
    if isinstance(matrix, Fp8Matrix):
        data = place(matrix.values.view(torch.uint8), torch.uint8).view(FP8)
        scales, group, offset = place(matrix.scales, torch.float32), matrix.group, matrix.offset
    elif scales is None:
        data = place(matrix, dtype)
    else:
        scales = place(scales[:, None], torch.float32)
        data = place(matrix, torch.float32).div_(scales).round_().clamp_(-127, 127).to(torch.int8)
    bias = None if bias is None else place(bias, dtype)
    return Weight(rows // 2 if gated else rows, columns, gated, data, bias, scales, group, offset)


def lookup(weight: Weight, rows: Tensor, dtype: torch.dtype) -> Tensor:
    if weight.scales is None:
        return weight.data.index_select(0, rows)
    if weight.data.dtype == FP8:
        return Fp8Matrix(weight.data, weight.scales, weight.group, weight.offset)[rows].widened().to(dtype)
    return (weight.data[rows] * weight.scales[rows]).to(dtype)
