"""The GPU's weight formats. Matrices are stored row by row, unpadded. `vlm plan` imports this without Triton."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vlm.kernels.formats import FP8, Matrix, QuantizedMatrix, dtype_name, unpadded_bytes
from vlm.kernels.interface import Weight


@dataclass(frozen=True)
class Format:
    dtype: torch.dtype
    quantized: bool = False  # so a Triton kernel multiplies by it, where cuBLAS takes the others
    fp8_inputs: bool = False  # FP8 tensor cores can multiply by it, once the inputs are rounded to FP8 too
    raw_dtype: torch.dtype | None = None  # what a kernel loads it as otherwise, if not every GPU has `dtype`


FORMATS = {
    "float32": Format(torch.float32),
    "bfloat16": Format(torch.bfloat16),
    "float16": Format(torch.float16),
    "int8": Format(torch.int8, quantized=True),
    "fp8": Format(FP8, quantized=True, fp8_inputs=True, raw_dtype=torch.uint8),
}


def pack(device: torch.device, dtype: torch.dtype, matrix: Matrix, bias: Tensor | None, gated: bool) -> Weight:
    def place(tensor: Tensor, stored: torch.dtype) -> Tensor:
        return torch.empty(tensor.shape, dtype=stored, device=device).copy_(tensor)

    rows, columns = matrix.shape
    shape, bias = (rows // 2 if gated else rows, columns, gated), None if bias is None else place(bias, dtype)
    if isinstance(matrix, Tensor):
        return Weight(dtype_name(dtype), *shape, place(matrix, dtype), bias)
    matrix = matrix.rounded(device)
    data = place(matrix.values.view(torch.uint8), torch.uint8).view(FORMATS[matrix.format].dtype)
    scales = place(matrix.scales, torch.float32)
    return Weight(matrix.format, *shape, data, bias, scales, matrix.group_size, matrix.group_offset)


def packed_bytes(dtype: torch.dtype, matrix: Matrix) -> int:
    return unpadded_bytes(matrix, FORMATS[matrix.format].dtype if isinstance(matrix, QuantizedMatrix) else dtype)


def lookup(weight: Weight, rows: Tensor, dtype: torch.dtype) -> Tensor:
    if not FORMATS[weight.format].quantized:
        return weight.data.index_select(0, rows)
    assert weight.scales is not None
    matrix = QuantizedMatrix(weight.format, weight.data, weight.scales, weight.group_size, weight.group_offset)
    return matrix[rows].dequantize().to(dtype)
