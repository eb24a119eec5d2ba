"""The library's weight formats, and the packing of matrices into its panels (see `csrc/panels.h`)."""

import ctypes
import math
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from vlm.errors import ConfigError
from vlm.kernels.cpu import ops
from vlm.kernels.cpu.library import Library, Program
from vlm.kernels.cpu.memory import WeightArena
from vlm.kernels.cpu.ops import Kind, matrix_shape, pointer
from vlm.kernels.formats import ENCODINGS, FP8, Matrix, QuantizedMatrix, dtype_name, in_whole_groups, unpadded_bytes
from vlm.kernels.interface import Experts, Weight


@dataclass(frozen=True)
class Format:
    code: int  # its member of `Format` in csrc/api.h
    dtype: torch.dtype
    features_per_step: int = 1  # adjacent input features that one lane of a panel holds
    packs_floats: bool = True  # the library converts floats to it; otherwise it copies values that are already in it
    has_groups: bool = False  # a row may have several scales
    rotated: bool = False  # the library chooses the scales, after it has spread each row's outliers (csrc/int8.h)
    levels: Tensor | None = None  # of a 4-bit format (csrc/int4.h)


def _four_bit(encoding: str, rotated: bool = False) -> Format:
    levels = torch.tensor(ENCODINGS[encoding].levels, dtype=torch.int8, device="cpu")
    return Format(7, torch.uint8, features_per_step=4, packs_floats=rotated, rotated=rotated, levels=levels)


FORMATS = {
    "float32": Format(0, torch.float32),
    "bfloat16": Format(1, torch.bfloat16),
    "float16": Format(2, torch.float16),
    "int8": Format(3, torch.int8, features_per_step=4),
    "rotated int8": Format(3, torch.int8, features_per_step=4, rotated=True),
    "bfloat16x2": Format(4, torch.bfloat16, features_per_step=2),  # for BF16 dot-product instructions
    "fp8": Format(5, FP8, packs_floats=False, has_groups=True),
    "fp8x2": Format(6, FP8, features_per_step=2, packs_floats=False, has_groups=True),  # widened to bfloat16x2
    "int4": _four_bit("int4"),
    "fp4": _four_bit("fp4"),
    "normal4": _four_bit("normal4"),
    "rotated normal4": _four_bit("normal4", rotated=True),
}
_GROUP_SIZES = (128, 64, 32, 16)  # of a 4-bit matrix
_TILE_STEPS = 16  # panels for dot products are padded to a multiple of this
_MOST_INT8_COLUMNS = 2**17  # more could overflow a 32-bit sum
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Packer:
    """Packs matrices for one library, and describes the packed ones to it."""

    def __init__(self, library: Library, dtype: torch.dtype) -> None:
        self._library = library
        self._dtype = dtype
        self._arena = WeightArena()
        self._experts: WeakKeyDictionary[Experts, ctypes.Array] = WeakKeyDictionary()

    def format_of(self, matrix: Matrix) -> str:
        """The row of `FORMATS` that a matrix is stored in."""
        in_bfloat16 = self._dtype == torch.bfloat16 and self._library.has_bfloat16_dot
        if isinstance(matrix, QuantizedMatrix):
            if matrix.unrounded and f"rotated {matrix.format}" in FORMATS:
                return f"rotated {matrix.format}"
            whole_tiles = not math.gcd(matrix.group_size, matrix.group_offset) % (2 * _TILE_STEPS)
            return "fp8x2" if matrix.format == "fp8" and in_bfloat16 and whole_tiles else matrix.format
        if self._dtype == torch.float32 and matrix.dtype in FLOAT_DTYPES:
            return dtype_name(matrix.dtype)  # 16 bits convert to float32 exactly, so they can stay as they are
        return "bfloat16x2" if in_bfloat16 else dtype_name(self._dtype)

    def packed_bytes(self, matrix: Matrix) -> int:
        stored, (rows, columns) = FORMATS[self.format_of(matrix)], matrix.shape
        if isinstance(matrix, QuantizedMatrix) and matrix.levels:
            matrix, order = in_whole_groups(matrix, _GROUP_SIZES)
            tables = [part for part in (matrix.scales, matrix.zeros, matrix.factors, order) if part is not None]
            return rows * _steps(matrix.shape[1], 4) * 2 + sum(table.nbytes for table in tables)
        padding = _steps(columns, stored.features_per_step) * stored.features_per_step - columns
        return unpadded_bytes(matrix, stored.dtype) + rows * padding * stored.dtype.itemsize

    def pack(self, matrix: Matrix, bias: Tensor | None, gated: bool) -> Weight:
        rows, _ = matrix_shape("matrix", matrix.values if isinstance(matrix, QuantizedMatrix) else matrix)
        if gated and rows % 2:
            raise ValueError(f"a gated matrix must have an even number of rows, not {rows}")
        if bias is not None:
            if bias.shape != (rows,):
                raise ValueError(f"bias must have shape {(rows,)}, not {tuple(bias.shape)}")
            bias = self._write_panels(bias.to(self._dtype)[:, None], "float32", gated).data
        if isinstance(matrix, QuantizedMatrix):
            return replace((self._pack_four_bit if matrix.levels else self._pack_quantized)(matrix, gated), bias=bias)
        return replace(self._write_panels(matrix, self.format_of(matrix), gated), bias=bias)

    def describe(self, weight: Weight) -> ctypes.Structure:
        """The library's `Matrix` for a packed weight, after checking its tensors."""
        stored, outputs, gated = FORMATS[weight.format], weight.out_features, weight.gated
        if stored.levels is not None:
            return self._describe_four_bit(weight, stored.levels)
        shape = self.panels_shape(outputs, weight.in_features, gated, stored.features_per_step)
        groups = _group_count(weight.in_features, weight.group_size, weight.group_offset)
        data = pointer("weight", weight.data, shape, stored.dtype)
        scales = pointer("scales", weight.scales, self.panels_shape(outputs, groups, gated))
        grouping = weight.group_size, weight.group_offset
        return ops.Matrix(data, stored.code, outputs, weight.in_features, gated, scales, *grouping, stored.rotated)

    def bias_of(self, weight: Weight) -> int | None:
        return pointer("bias", weight.bias, self.panels_shape(weight.out_features, 1, weight.gated))

    def describe_experts(self, experts: Experts) -> ctypes.Array:
        """Every `up` projection, then every `down`. Kept, as checking hundreds takes longer than running them."""
        if experts not in self._experts:
            inner, width = experts.up[0].out_features, experts.up[0].in_features
            weights, count = [*experts.up, *experts.down], len(experts.up)
            found = [(each.out_features, each.in_features, each.gated) for each in weights]
            if found != [(inner, width, True)] * count + [(width, inner, False)] * count:
                raise ValueError("experts must have one shape, with a gated up and a plain down")
            described = (ops.Projection(self.describe(weight), self.bias_of(weight)) for weight in weights)
            self._experts[experts] = (ops.Projection * len(weights))(*described)
        return self._experts[experts]

    def panels_shape(self, outputs: int, inputs: int, gated: bool, features_per_step: int = 1) -> tuple[int, int, int]:
        """Panels, steps in each, and elements in a step. Biases and scales are packed as float32 matrices."""
        lanes = 2 * self._library.lanes
        return -(-outputs * (1 + gated) // lanes), _steps(inputs, features_per_step), lanes * features_per_step

    def _pack_quantized(self, matrix: QuantizedMatrix, gated: bool) -> Weight:
        format, (rows, columns), group_size = self.format_of(matrix), matrix.shape, matrix.group_size
        stored = FORMATS[format]
        if matrix.format == "int8" and columns > _MOST_INT8_COLUMNS:
            raise ConfigError(f"an int8 matrix may have {_MOST_INT8_COLUMNS:,} columns, not {columns:,}")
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
        if stored.rotated:
            return self._write_panels(matrix.values, format, gated, new_scales=scales)
        weight = self._write_panels(matrix.rounded().values, format, gated)
        return replace(weight, scales=scales, group_size=group_size, group_offset=offset)

    def _pack_four_bit(self, matrix: QuantizedMatrix, gated: bool) -> Weight:
        format, (rows, features) = self.format_of(matrix), matrix.shape
        stored = FORMATS[format]
        matrix, order = in_whole_groups(matrix, _GROUP_SIZES)
        shape = rows, _group_count(matrix.shape[1], matrix.group_size, 0)
        if not matrix.unrounded and matrix.values.dtype != stored.dtype:
            raise ValueError(f"{matrix.format} values must be {stored.dtype}, not {matrix.values.dtype}")
        if matrix.scales.shape != shape or (matrix.zeros is not None and matrix.zeros.shape != shape):
            raise ValueError(f"scales and zeros must have shape {shape}")

        def table(values: Tensor) -> Tensor:
            return self._write_panels(values, _table_format(values.dtype), gated).data

        weight = Weight(
            format,
            rows // (1 + gated),
            features,
            gated,
            self._arena.empty(self._codes_shape(rows // (1 + gated), matrix.shape[1], gated), stored.dtype),
            scales=table(matrix.scales),
            group_size=matrix.group_size,
            zeros=None if matrix.zeros is None else table(matrix.zeros.to(FP8)),  # which holds them exactly
            factors=None if matrix.factors is None else table(matrix.factors.float()[:, None]),
            order=order,
        )
        source = _as_source(matrix.values, stored)
        self._write(source if source.stride(1) == 1 else source.contiguous(), weight)
        return weight

    def _codes_shape(self, outputs: int, columns: int, gated: bool) -> tuple[int, int, int]:
        panels, steps, codes = self.panels_shape(outputs, columns, gated, features_per_step=4)
        return panels, steps, codes // 2

    def _describe_four_bit(self, weight: Weight, levels: Tensor) -> ctypes.Structure:
        assert weight.scales is not None
        stored, outputs, gated = FORMATS[weight.format], weight.out_features, weight.gated
        columns = weight.in_features if weight.order is None else len(weight.order)
        tables = self.panels_shape(outputs, _group_count(columns, weight.group_size, 0), gated)
        codebook = ops.Codebook(
            levels.data_ptr(),
            columns,
            pointer("order", weight.order, (columns,), torch.int32),
            weight.group_size,
            pointer("scales", weight.scales, tables, weight.scales.dtype),
            FORMATS[_table_format(weight.scales.dtype)].code,
            pointer("zeros", weight.zeros, tables, FP8),
            3 if self._dtype == torch.float32 else 1,  # three bytes hold as much of an input as float32 does
        )
        data = pointer("weight", weight.data, self._codes_shape(outputs, columns, gated), stored.dtype)
        factors = pointer("factors", weight.factors, self.panels_shape(outputs, 1, gated))
        shape = outputs, weight.in_features, gated
        return ops.Matrix(data, stored.code, *shape, factors, rotated=stored.rotated, codebook=codebook)

    def _write_panels(self, matrix: Tensor, format: str, gated: bool, new_scales: Tensor | None = None) -> Weight:
        stored = FORMATS[format]
        outputs, inputs = len(matrix) // (1 + gated), matrix.shape[1]
        data = self._arena.empty(self.panels_shape(outputs, inputs, gated, stored.features_per_step), stored.dtype)
        weight = Weight(format, outputs, inputs, gated, data, scales=new_scales)
        self._write(_as_source(matrix, stored), weight)
        return weight

    def _write(self, source: Tensor, weight: Weight) -> None:
        stored, target, found_nan = FORMATS[weight.format], self.describe(weight), ctypes.c_int64()
        code = FORMATS[dtype_name(source.dtype)].code if stored.packs_floats else stored.code
        op = ops.Pack(Kind.PACK, source.data_ptr(), code, *source.stride(), target, ctypes.addressof(found_nan))
        self._library.run(Program([op]))
        if found_nan:
            raise ConfigError(f"an FP8 matrix of shape {tuple(source.shape)} holds NaN")


def _as_source(matrix: Tensor, stored: Format) -> Tensor:
    return matrix.to("cpu", torch.float32 if stored.packs_floats and matrix.dtype not in FLOAT_DTYPES else matrix.dtype)


def _table_format(dtype: torch.dtype) -> str:
    return "fp8" if dtype == FP8 else dtype_name(dtype if dtype in FLOAT_DTYPES else torch.float32)


def _steps(columns: int, features_per_step: int) -> int:
    return columns if features_per_step == 1 else -(-columns // (features_per_step * _TILE_STEPS)) * _TILE_STEPS


def _group_count(columns: int, group_size: int, group_offset: int) -> int:
    return -(-(columns + group_offset) // group_size) if group_size else 1
