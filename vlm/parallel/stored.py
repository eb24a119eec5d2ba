"""Converts part of a module's stored weight, in any published layout, to floats or to a QuantizedMatrix."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from vlm.errors import ConfigError
from vlm.kernels import FP8, Matrix, QuantizedMatrix
from vlm.parallel.nibbles import unpack_columns, unpack_rows
from vlm.parallel.scales import QUANTIZED_LEAVES, WEIGHT_SCALES
from vlm.parallel.schemes import Block, Quantization, Scheme

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INDICES = (torch.int32, torch.int64)
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)
_NAMES = {torch.int8: "I8", torch.uint8: "U8", torch.int32: "I32", torch.int64: "I64", FP8: "F8_E4M3"}
_NAMES |= dict(zip(FLOATS, ("F32", "BF16", "F16", "F64"), strict=True))
STORED_TYPES = {name: dtype for dtype, name in _NAMES.items()}  # as safetensors spells them


class TensorSource(Protocol):
    def __contains__(self, name: str) -> bool:
        """Whether a tensor, or a module with tensors, has this name."""

    def read(self, name: str, shape: tuple[int, ...] | None) -> Tensor:
        """A tensor, after checking its shape if one is given. Only the parts that are used come into memory."""


class LoadedTensors(dict[str, Tensor]):
    """A TensorSource of tensors that are at hand."""

    def read(self, name: str, shape: tuple[int, ...] | None) -> Tensor:
        if name not in self:
            raise ConfigError(f"the checkpoint has no tensor {name}")
        if shape not in (None, stored := self[name].shape):
            raise ConfigError(f"the tensor {name} has shape {list(stored)}, but the config needs {list(shape or ())}")
        return self[name]


def unstacked(source: TensorSource, module: str, count: int, transposed: bool) -> Iterator[LoadedTensors]:
    """For each of `count` experts, its part of the stacked tensors of `module`, under a single module's names."""
    stacks = {}
    for leaf in QUANTIZED_LEAVES if f"{module}.weight_packed" in source else ("weight", *QUANTIZED_LEAVES):
        # As compressed-tensors, ModelOpt and transformers spell it.
        spellings = f"{module}.{leaf}", f"{module}_{leaf}", module + leaf.removeprefix("weight")
        if name := next((name for name in spellings if name in source), None):
            stack = source.read(name, None)
            stack = stack.expand(count) if stack.dim() == 0 else stack  # one scale for all the experts
            if len(stack) != count:
                raise ConfigError(f"the tensor {name} must have a part for each of {count} experts")
            stacks[f"{module}.{leaf}"] = stack.mT if transposed and stack.dim() == 3 else stack
    for index in range(count):
        yield LoadedTensors({name: stack[index] for name, stack in stacks.items()})


def require_type(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> Tensor:
    if tensor.dtype not in dtypes:
        allowed = " or ".join(_NAMES[dtype] for dtype in dtypes)
        raise ConfigError(f"the tensor {name} is stored as {_NAMES[tensor.dtype]}, but must be {allowed}")
    return tensor


@cache
def scattered_groups(width: int, size: int) -> Tensor:
    """A stand-in for activation order's group of each column."""
    return torch.randperm(width, generator=torch.Generator().manual_seed(0), device="cpu") // size


@dataclass(frozen=True)
class StoredMatrix:
    """Some `rows` and `columns` of the weight of the module at `prefix`. Meta tensors give a meta matrix."""

    source: TensorSource
    prefix: str
    quantization: Quantization
    shape: Block
    rows: range
    columns: range

    def read(self, has_bias: bool = False) -> Matrix:
        """The tensors' names and types decide the layout. The config need only allow it."""
        if self._has("qweight") or self._has("qzeros"):
            return self._awq_or_gptq(has_bias)
        if self._has("weight_packed"):
            in_fp4 = self._is_bytes("weight_packed")
            return self._nvfp4("weight_packed", "weight_global_scale") if in_fp4 else self._compressed_int4()
        if self._has("weight_scale_2") or (self._has("weight_scale") and self._is_bytes("weight")):
            return self._nvfp4("weight", "weight_scale_2")
        return self._unpacked()

    def _unpacked(self) -> Matrix:
        values = _part(self._tensor("weight", (*FLOATS, FP8, torch.int8), self.shape), self.rows, self.columns)
        if values.dtype in FLOATS:
            return values
        format = "fp8" if values.dtype == FP8 else "int8"
        if not (schemes := self.quantization.of_format(format)) and format == "int8":
            raise self._error("weight", "is stored as I8, but the config names no int8 scheme")
        leaf = next(filter(self._has, WEIGHT_SCALES), WEIGHT_SCALES[0])
        matrix = self._scaled(format, values, leaf, self._tensor(leaf, FLOATS), schemes)
        if self._has("weight_zero_point"):
            self._require_symmetric("weight_zero_point", self.source.read(self.prefix + "weight_zero_point", None))
        matrix = replace(matrix, scales=matrix.scales.float())
        return matrix if matrix.scales.shape[1] > 1 else replace(matrix, group_size=0, group_offset=0)

    def _compressed_int4(self) -> QuantizedMatrix:
        height, width = self.shape
        schemes = self._schemes("int4", "weight_packed")
        words = self._tensor("weight_packed", (torch.int32,), (height, -(-width // 8)))
        self._check_stated_shape()
        scales, zeros = self._tensor("weight_scale", FLOATS), None
        codes = unpack_columns(words, self.rows, self.columns)
        matrix = self._scaled("int4", codes, "weight_scale", scales, schemes, "weight_g_idx")
        if self._has(leaf := "weight_zero_point") or not any(scheme.symmetric for scheme in schemes):
            groups = self._own_groups(matrix)
            if self._tensor(leaf, (torch.int32, torch.int8)).dtype == torch.int32:
                words = self._tensor(leaf, (torch.int32,), (-(-height // 8), *scales.shape[1:]))
                zeros = _centred(unpack_rows(words.view(len(words), -1), self.rows, groups))
            else:  # of a whole tensor, or from before the library packed them
                zeros = self._tensor(leaf, (torch.int8,), tuple(scales.shape))
                zeros = _part(_as_table(zeros).expand(height, -1), self.rows, groups)
                if not zeros.is_meta and ((zeros < -8) | (zeros > 7)).any():
                    raise self._error(leaf, "holds a zero point outside -8 to 7")
        return self._with_zeros(matrix, leaf, zeros, schemes)

    def _awq_or_gptq(self, has_bias: bool) -> QuantizedMatrix:
        (height, width), method = self.shape, self.quantization.method
        if method not in ("awq", "gptq"):
            raise self._error("qweight", "is in AWQ's or GPTQ's layout, but the config names neither")
        schemes, nibbles = self.quantization.schemes, _AWQ_NIBBLES if method == "awq" else range(8)
        if method == "awq":
            words = self._tensor("qweight", (torch.int32,), (width, -(-height // 8)))
            codes = unpack_rows(words.T, self.rows, self.columns, nibbles)
        else:
            words = self._tensor("qweight", (torch.int32,), (-(-width // 8), height))
            codes = unpack_columns(words.T, self.rows, self.columns)
        scales, zeros = self._tensor("scales", FLOATS), None
        counts = [-(-width // scheme.block[1]) if scheme.block else 1 for scheme in schemes]
        count = next((count for count in counts if scales.shape == (count, height)), counts[0])
        scales = self._tensor("scales", FLOATS, (count, height))
        matrix = self._scaled("int4", codes, "scales", scales.T, schemes, "g_idx" if method == "gptq" else None)
        if self._has("qzeros") or method == "gptq" or not schemes[0].symmetric:
            words = self._tensor("qzeros", (torch.int32,), (count, -(-height // 8)))
            if self.quantization.zeros_less_one and not words.is_meta:
                words = words + 0x11111111  # gptqmodel subtracts from whole words, so a zero of 0 has borrowed
            zeros = _centred(unpack_rows(words.T, self.rows, self._own_groups(matrix), nibbles))
        if not has_bias and self._has("bias"):  # AutoGPTQ gave every layer one
            bias = self._tensor("bias", FLOATS, (height,))
            if not bias.is_meta and bias.any():
                raise self._error("bias", "is not zero, but the config gives this layer no bias")
        return self._with_zeros(matrix, "qzeros", zeros, schemes)

    def _nvfp4(self, leaf: str, global_leaf: str) -> QuantizedMatrix:
        height, width = self.shape
        schemes = self._schemes("fp4", leaf)
        codes = unpack_columns(self._tensor(leaf, (torch.uint8,), (height, -(-width // 2))), self.rows, self.columns)
        scales = self._tensor("weight_scale", (FP8, *FLOATS), (height, -(-width // 16)))
        matrix = self._scaled("fp4", codes, "weight_scale", scales, schemes)
        # An expert's gate and up may be stored as one matrix, each with its own.
        stored = self._tensor(global_leaf, FLOATS)
        if stored.numel() not in (1, 2) or height % stored.numel():
            raise self._error(global_leaf, f"has shape {list(stored.shape)}, but must hold one scale")
        if stored.is_meta:
            return replace(matrix, factors=stored.new_empty(len(self.rows), dtype=torch.float32))
        # compressed-tensors divides by it, and ModelOpt multiplies. The format's levels are twice FP4's values.
        factors = 0.5 / stored.float() if global_leaf == "weight_global_scale" else 0.5 * stored.float()
        if not (stored.isfinite() & factors.isfinite()).all():
            raise self._error(global_leaf, "gives a scale that is not finite")
        factors = factors.flatten().repeat_interleave(height // stored.numel())
        return replace(matrix, factors=factors[self.rows.start : self.rows.stop])

    def _scaled(
        self,
        format: str,
        values: Tensor,
        leaf: str,
        scales: Tensor,
        schemes: Sequence[Scheme],
        index: str | None = None,
    ) -> QuantizedMatrix:
        """`values` are already sliced. `scales` is the whole of the tensor `leaf`, and `index` names the g_idx."""
        table, (height, width) = _as_table(scales), self.shape
        blocks = [self.shape, (1, width), *(scheme.block for scheme in schemes if scheme.block)]
        block = next((b for b in blocks if table.shape == (-(-height // b[0]), -(-width // b[1]))), None)
        if block is None:
            cause = f"which is no scale for the tensor, the rows or the config's blocks of a {height} x {width} matrix"
            raise self._error(leaf, f"has shape {list(scales.shape)}, {cause}")
        size, count = block[1], table.shape[1]
        matrix = QuantizedMatrix(format, values, table, size if count > 1 and self.columns else 0)
        if index and (groups := self._column_groups(index, size, count, schemes)) is not None:
            matrix = replace(matrix, column_groups=groups)
        elif matrix.group_size:
            matrix = replace(matrix, group_offset=self.columns.start % size)
        own = self._own_groups(matrix)
        dtype = torch.float32 if table.dtype == torch.float64 else table.dtype
        if table.is_meta:
            return replace(matrix, scales=table.new_empty(len(self.rows), len(own), dtype=dtype))
        if block[0] == 1:
            table = _part(table, self.rows, own).to(dtype).contiguous()
        else:
            table = table[torch.arange(self.rows.start, self.rows.stop) // block[0], own.start : own.stop].to(dtype)
        if not table.float().isfinite().all():
            raise self._error(leaf, "holds a scale that is not finite")
        return replace(matrix, scales=table)

    def _own_groups(self, matrix: QuantizedMatrix) -> range:
        """Those that have one of this rank's columns, or may have."""
        if not (size := matrix.group_size):
            return range(1)
        columns = self.columns if matrix.column_groups is None else range(self.shape[1])
        return range(columns.start // size, -(-columns.stop // size))

    def _column_groups(self, leaf: str, size: int, count: int, schemes: Sequence[Scheme]) -> Tensor | None:
        """The group of each of this rank's columns, or None if the groups are in order."""
        width, own = self.shape[1], slice(self.columns.start, self.columns.stop)
        act_order = [scheme.act_order for scheme in schemes if scheme.block == (1, size) and count > 1]
        if not self._has(leaf) and not (act_order and all(act_order)):
            return None
        groups = self._tensor(leaf, _INDICES, (width,))
        if groups.is_meta:
            return scattered_groups(width, size)[own] if any(act_order) and self.columns else None
        groups = groups.long()
        # compressed-tensors leaves it at -1 if no calibration has ordered the columns.
        if torch.equal(groups, torch.arange(width) // size) or (leaf == "weight_g_idx" and (groups == -1).all()):
            return None
        if groups.min() < 0 or groups.max() >= count:
            raise self._error(leaf, f"names a group outside 0 to {count - 1}")
        return groups[own] if self.columns else None

    def _with_zeros(
        self, matrix: QuantizedMatrix, leaf: str, zeros: Tensor | None, schemes: Sequence[Scheme]
    ) -> QuantizedMatrix:
        if zeros is not None and all(scheme.symmetric for scheme in schemes):
            self._require_symmetric(leaf, zeros)
            return matrix
        return replace(matrix, zeros=zeros)

    def _require_symmetric(self, leaf: str, zeros: Tensor) -> None:
        if not zeros.is_meta and zeros.float().any():
            raise self._error(leaf, "holds a zero point off the centre, but the config's scheme is symmetric")

    def _check_stated_shape(self) -> None:
        if self._has("weight_shape") and not (stated := self._tensor("weight_shape", _INDICES)).is_meta:
            (height, width), sizes = self.shape, stated.tolist()
            if sizes not in ([height, width], [height // 2, width] * 2):  # an expert's gate and up have one each
                raise self._error("weight_shape", f"holds {sizes}, but the config needs {[height, width]}")

    def _schemes(self, format: str, leaf: str) -> list[Scheme]:
        if not (schemes := self.quantization.of_format(format)):
            raise self._error(leaf, f"is packed as {format}, but the config names no such scheme")
        return schemes

    def _is_bytes(self, leaf: str) -> bool:
        return self.source.read(self.prefix + leaf, None).dtype == torch.uint8

    def _has(self, leaf: str) -> bool:
        return self.prefix + leaf in self.source

    def _tensor(self, leaf: str, dtypes: Sequence[torch.dtype], shape: tuple[int, ...] | None = None) -> Tensor:
        return require_type(self.prefix + leaf, self.source.read(self.prefix + leaf, shape), dtypes)

    def _error(self, leaf: str, fault: str) -> ConfigError:
        return ConfigError(f"the tensor {self.prefix}{leaf} {fault}")


def _part(tensor: Tensor, rows: range, columns: range) -> Tensor:
    return tensor[rows.start : rows.stop, columns.start : columns.stop]


def _as_table(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, 1) if tensor.dim() < 2 else tensor


def _centred(codes: Tensor) -> Tensor:
    return codes.view(torch.int8) if codes.is_meta else codes.view(torch.int8) - 8
