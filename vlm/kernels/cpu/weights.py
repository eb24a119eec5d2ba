"""The library's weight formats, and the packing of matrices into its panels (see `csrc/panels.h`)."""

import ctypes
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vlm.errors import ConfigError
from vlm.kernels.cpu import ops
from vlm.kernels.cpu.library import Library, Program
from vlm.kernels.cpu.memory import WeightArena
from vlm.kernels.cpu.ops import Kind, matrix_shape, pointer
from vlm.kernels.formats import FP8, Matrix, QuantizedMatrix, dtype_name
from vlm.kernels.interface import Weight


@dataclass(frozen=True)
class Format:
    code: int  # its member of `Format` in csrc/api.h
    dtype: torch.dtype
    features_per_step: int = 1  # adjacent input features that one lane of a panel holds
    packs_floats: bool = True  # the library converts floats to it; otherwise it copies values that are already in it
    has_groups: bool = False  # a row may have several scales


FORMATS = {
    "float32": Format(0, torch.float32),
    "bfloat16": Format(1, torch.bfloat16),
    "float16": Format(2, torch.float16),
    "int8": Format(3, torch.int8, features_per_step=2),
    "bfloat16x2": Format(4, torch.bfloat16, features_per_step=2),  # for BF16 dot-product instructions
    "fp8": Format(5, FP8, packs_floats=False, has_groups=True),
}
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Packer:
    """Packs matrices for one library, and describes the packed ones to it."""

    def __init__(self, library: Library, dtype: torch.dtype) -> None:
        self._library = library
        self._dtype = dtype
        self._arena = WeightArena()

    def format_of(self, matrix: Matrix) -> str:
        """The row of `FORMATS` that a matrix is stored in."""
        if isinstance(matrix, QuantizedMatrix):
            return matrix.format
        if self._dtype == torch.float32 and matrix.dtype in FLOAT_DTYPES:
            return dtype_name(matrix.dtype)  # 16 bits convert to float32 exactly, so they can stay as they are
        if self._dtype == torch.bfloat16 and self._library.has_bfloat16_dot:
            return "bfloat16x2"
        return dtype_name(self._dtype)

    def pack(self, matrix: Matrix, bias: Tensor | None, gated: bool) -> Weight:
        rows, _ = matrix_shape("matrix", matrix.values if isinstance(matrix, QuantizedMatrix) else matrix)
        if gated and rows % 2:
            raise ValueError(f"a gated matrix must have an even number of rows, not {rows}")
        if bias is not None:
            if bias.shape != (rows,):
                raise ValueError(f"bias must have shape {(rows,)}, not {tuple(bias.shape)}")
            bias = self._write_panels(bias.to(self._dtype)[:, None], "float32", gated).data
        if isinstance(matrix, QuantizedMatrix):
            return replace(self._pack_quantized(matrix, gated), bias=bias)
        return replace(self._write_panels(matrix, self.format_of(matrix), gated), bias=bias)

    def describe(self, weight: Weight) -> ctypes.Structure:
        """The library's `Matrix` for a packed weight, after checking its tensors."""
        stored, outputs, gated = FORMATS[weight.format], weight.out_features, weight.gated
        shape = self.panels_shape(outputs, weight.in_features, gated, stored.features_per_step)
        groups = _group_count(weight.in_features, weight.group_size, weight.group_offset)
        data = pointer("weight", weight.data, shape, stored.dtype)
        scales = pointer("scales", weight.scales, self.panels_shape(outputs, groups, gated))
        return ops.Matrix(
            data, stored.code, outputs, weight.in_features, gated, scales, weight.group_size, weight.group_offset
        )

    def panels_shape(self, outputs: int, inputs: int, gated: bool, features_per_step: int = 1) -> tuple[int, int, int]:
        """Panels, steps in each, and elements in a step. Biases and scales are packed as float32 matrices."""
        lanes = 2 * self._library.lanes
        return -(-outputs * (1 + gated) // lanes), -(-inputs // features_per_step), lanes * features_per_step

    def _pack_quantized(self, matrix: QuantizedMatrix, gated: bool) -> Weight:
        stored, (rows, columns), group_size = FORMATS[matrix.format], matrix.shape, matrix.group_size
        if not matrix.unrounded and matrix.values.dtype != stored.dtype:
            raise ValueError(f"{matrix.format} values must be {stored.dtype}, not {matrix.values.dtype}")
        if group_size < 0 or matrix.group_offset < 0:
            raise ValueError("group_size and group_offset must not be negative")
        if group_size and not stored.has_groups:
            raise ValueError(f"the native CPU kernels take {matrix.format} only with one scale for each row")
        # The library wants an offset that lies inside the first group.
        skipped, offset = divmod(matrix.group_offset, group_size) if group_size and columns else (0, 0)
        groups = _group_count(columns, group_size, offset)
        scales = matrix.scales[..., skipped : skipped + groups] if group_size else matrix.scales
        if scales.shape != (rows, groups):
            raise ValueError(f"scales must have shape {(rows, skipped + groups)}, not {tuple(matrix.scales.shape)}")
        scales = self._write_panels(scales, "float32", gated).data
        if stored.packs_floats:  # which it divides by the scales and rounds
            divisors = scales if matrix.unrounded else torch.ones_like(scales)
            weight = self._write_panels(matrix.values, matrix.format, gated, divisors)
        else:
            weight = self._write_panels(matrix.rounded().values, matrix.format, gated)
        return replace(weight, scales=scales, group_size=group_size, group_offset=offset)

    def _write_panels(self, matrix: Tensor, format: str, gated: bool, divisors: Tensor | None = None) -> Weight:
        stored = FORMATS[format]
        if stored.packs_floats:
            source = matrix.to("cpu", matrix.dtype if matrix.dtype in FLOAT_DTYPES else torch.float32)
            source_code = FORMATS[dtype_name(source.dtype)].code
        else:
            source, source_code = matrix.cpu(), stored.code
        outputs, inputs = len(source) // (1 + gated), source.shape[1]
        data = self._arena.empty(self.panels_shape(outputs, inputs, gated, stored.features_per_step), stored.dtype)
        weight, found_nan = Weight(format, outputs, inputs, gated, data, scales=divisors), ctypes.c_int64()
        target = self.describe(weight)
        op = ops.Pack(Kind.PACK, source.data_ptr(), source_code, *source.stride(), target, ctypes.addressof(found_nan))
        self._library.run(Program([op]))
        if found_nan:
            raise ConfigError(f"an FP8 matrix of shape {tuple(matrix.shape)} holds NaN")
        return weight


def _group_count(columns: int, group_size: int, group_offset: int) -> int:
    return -(-(columns + group_offset) // group_size) if group_size else 1
