"""The GPU's weight formats. `vlm plan` imports this without Triton.

Matrices are stored row by row, unpadded, except in 4 bits. Those are cut into blocks of 128 columns, and stored as
[blocks, rows, 16] words, so that a step of a product reads long runs. Scales and zeros are [blocks, rows, groups].
A block has four planes of 32 columns: nibble `p` of its 16-bit half-word `i` is the code of column `32 * p + i`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vlm.kernels.formats import FP8, Matrix, QuantizedMatrix, dtype_name, in_whole_groups, unpadded_bytes
from vlm.kernels.interface import Weight

BLOCK_COLUMNS = 128
_GROUP_SIZES = (128, 64, 32, 16)
TABLE_FIELDS = ("data", "scales", "bias", "zeros", "factors", "order", "blocks")  # of a row of `address_table`


@dataclass(frozen=True)
class Format:
    dtype: torch.dtype
    quantized: bool = False  # so a Triton kernel multiplies by it, where cuBLAS takes the others
    fp8_inputs: bool = False  # FP8 tensor cores can multiply by it, once the inputs are rounded to FP8 too
    raw_dtype: torch.dtype | None = None  # what a kernel loads it as otherwise, if not every GPU has `dtype`
    four_bit: bool = False


FORMATS = {
    "float32": Format(torch.float32),
    "bfloat16": Format(torch.bfloat16),
    "float16": Format(torch.float16),
    "int8": Format(torch.int8, quantized=True),
    "fp8": Format(FP8, quantized=True, fp8_inputs=True, raw_dtype=torch.uint8),
    "int4": Format(torch.int32, quantized=True, four_bit=True),
    "fp4": Format(torch.int32, quantized=True, four_bit=True),
    "normal4": Format(torch.int32, quantized=True, four_bit=True),
}


def pack(device: torch.device, dtype: torch.dtype, matrix: Matrix, bias: Tensor | None, gated: bool) -> Weight:
    def place(tensor: Tensor, stored: torch.dtype) -> Tensor:
        return torch.empty(tensor.shape, dtype=stored, device=device).copy_(tensor)

    rows, columns = matrix.shape
    shape, bias = (rows // 2 if gated else rows, columns, gated), None if bias is None else place(bias, dtype)
    if isinstance(matrix, Tensor):
        return Weight(dtype_name(dtype), *shape, place(matrix, dtype), bias)
    matrix = matrix.rounded(device)
    if FORMATS[matrix.format].four_bit:
        matrix, order = _regular(matrix)
        data = _words(matrix.values, device)
        scales, zeros = (
            None if part is None else _in_blocks(part, BLOCK_COLUMNS // matrix.group_size, device)
            for part in (matrix.scales, matrix.zeros)
        )
        factors = None if matrix.factors is None else place(matrix.factors, torch.float32)
        order = None if order is None else place(order, torch.int32)
        return Weight(matrix.format, *shape, data, bias, scales, matrix.group_size, 0, zeros, factors, order)
    data = place(matrix.values.view(torch.uint8), torch.uint8).view(FORMATS[matrix.format].dtype)
    scales = place(matrix.scales, torch.float32)
    return Weight(matrix.format, *shape, data, bias, scales, matrix.group_size, matrix.group_offset)


def packed_bytes(dtype: torch.dtype, matrix: Matrix) -> int:
    if isinstance(matrix, QuantizedMatrix) and FORMATS[matrix.format].four_bit:
        matrix, order = _regular(replace(matrix, unrounded=False))
        rows, columns = matrix.shape[0], _padded(matrix.shape[1], BLOCK_COLUMNS)
        group_bytes = matrix.scales.itemsize + (matrix.zeros is not None)
        row_bytes = columns // 2 + columns // matrix.group_size * group_bytes + 4 * (matrix.factors is not None)
        return rows * row_bytes + (0 if order is None else order.nbytes)
    return unpadded_bytes(matrix, FORMATS[matrix.format].dtype if isinstance(matrix, QuantizedMatrix) else dtype)


def lookup(weight: Weight, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Not for 4-bit formats."""
    if not FORMATS[weight.format].quantized:
        return weight.data.index_select(0, rows)
    assert weight.scales is not None
    matrix = QuantizedMatrix(weight.format, weight.data, weight.scales, weight.group_size, weight.group_offset)
    return matrix[rows].dequantize().to(dtype)


def address_table(weights: Sequence[Weight]) -> Tensor:
    """The addresses of each expert's parts, so that experts need not be copied into one tensor, and its blocks."""
    parts = ([getattr(weight, name) for name in TABLE_FIELDS[:-1]] for weight in weights)
    rows = [[*(0 if part is None else part.data_ptr() for part in each), len(each[0])] for each in parts]
    return torch.tensor(rows, dtype=torch.int64, device=weights[0].data.device)


def _regular(matrix: QuantizedMatrix) -> tuple[QuantizedMatrix, Tensor | None]:
    """As `in_whole_groups`, with scales in a type that the kernels load, and an order that fills whole blocks."""
    if matrix.scales.dtype not in (torch.float32, torch.bfloat16, torch.float16, FP8):
        matrix = replace(matrix, scales=matrix.scales.float())
    width = matrix.shape[1]
    matrix, order = in_whole_groups(matrix, _GROUP_SIZES)
    if order is None and width % 16:  # such inputs cannot be loaded in vectors until they are padded
        order = torch.arange(width, dtype=torch.int32, device="cpu")
    if order is not None:
        order = torch.cat([order, order.new_full([-len(order) % BLOCK_COLUMNS], -1)])
    return matrix, order


def _words(codes: Tensor, device: torch.device) -> Tensor:
    blocks = _in_blocks(codes, BLOCK_COLUMNS, device)
    if blocks.is_meta:
        return blocks.new_empty(*blocks.shape[:2], BLOCK_COLUMNS // 8, dtype=torch.int32)
    first, second, third, fourth = blocks.chunk(4, 2)
    return torch.stack([first | second << 4, third | fourth << 4], 3).flatten(2).view(torch.int32)


def _in_blocks(part: Tensor, width: int, device: torch.device) -> Tensor:
    """[rows, columns] as [blocks, rows, width], padded with zeros. Rows come in fours, so each block starts a word."""
    part = (part.view(torch.uint8) if part.dtype == FP8 else part).to(device)  # not every GPU has FP8
    rows, columns = part.shape
    out = part.new_zeros(-(-columns // width), _padded(rows, 4), width)
    whole, rest = divmod(columns, width)
    out[:whole, :rows] = part[:, : whole * width].unflatten(1, (whole, width)).transpose(0, 1)
    out[whole:, :rows, :rest] = part[:, whole * width :]
    return out


def _padded(size: int, multiple: int) -> int:
    return size + -size % multiple
