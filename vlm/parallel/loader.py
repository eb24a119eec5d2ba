"""Reads one rank's slices of a checkpoint into a back end's storage."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from vlm.errors import ConfigError
from vlm.kernels import Kernels, Matrix, QuantizedMatrix, Weight, row_scales
from vlm.kernels.formats import as_floats
from vlm.parallel.group import Group
from vlm.parallel.scales import KV_SCALES
from vlm.parallel.schemes import Block, Quantization
from vlm.parallel.stored import FLOATS, StoredMatrix, TensorSource, require_type

__all__ = ["Loader", "TensorSource"]


@dataclass(frozen=True)
class Loader:
    """Reads the tensors under one prefix of a checkpoint, for one rank. `at` gives the loader of a child module."""

    source: TensorSource
    kernels: Kernels
    group: Group
    prefix: str = ""
    rounding: Literal["int8", "fp8", "int4"] | None = None  # the format that float matrices are quantized to
    quantization: Quantization = field(default_factory=Quantization)  # the checkpoint's own
    adjacent_pairs: bool = False  # whether queries and keys are stored with each rotary pair side by side
    fp8_kv_cache: bool = False
    _sizes: list[int] = field(default_factory=list)  # one list, shared with every derived loader

    def at(self, *aliases: str) -> "Loader":
        """A child module, under the first of these names that the checkpoint uses."""
        if name := self._first(aliases):
            return replace(self, prefix=f"{self.prefix}{name}.")
        raise ConfigError("the checkpoint has no tensors for " + " or ".join(self.prefix + name for name in aliases))

    def has(self, name: str) -> bool:
        return self.prefix + name in self.source

    def unquantized(self, *formats: str) -> "Loader":
        """The same loader, without its `rounding`. If formats are given, only without one of those."""
        return replace(self, rounding=None) if not formats or self.rounding in formats else self

    def in_eight_bits(self) -> "Loader":
        """The loader of a matrix that is too sensitive for four bits."""
        return replace(self, rounding="int8") if self.rounding == "int4" else self

    def read(self, name: str, shape: tuple[int, ...], *parts: range) -> Tensor:
        """A tensor, or the given ranges of its leading axes."""
        tensor = require_type(self.prefix + name, self.source.read(self.prefix + name, shape), FLOATS)
        return tensor[tuple(slice(part.start, part.stop) for part in parts)]

    def number(self, name: str, shape: tuple[int, ...], default: float) -> float:
        """The value of a tensor of one element, or `default` where only shapes are being read."""
        tensor = self.read(name, shape)
        return default if tensor.is_meta else float(tensor)

    def matrix(
        self, shape: Block, rows: range | None = None, columns: range | None = None, *, bias: bool = False
    ) -> Matrix:
        """Part of this module's weight, quantized if it is stored so. `bias` says whether the layer has one."""
        rows, columns = range(shape[0]) if rows is None else rows, range(shape[1]) if columns is None else columns
        return StoredMatrix(self.source, self.prefix, self.quantization, shape, rows, columns).read(bias)

    def floats(self, shape: Block) -> Tensor:
        """This module's whole weight as floats, even if it is stored quantized."""
        return as_floats(self.matrix(shape))

    def kv_scales(self, heads: int, own_heads: range) -> Tensor | None:
        """For an FP8 cache, this attention module's [2, own heads] scales of keys and values: as stored, or else 1."""
        if not self.fp8_kv_cache:
            return None
        scales = torch.ones(2, heads)
        for row, aliases in zip(scales, KV_SCALES, strict=True):
            if (name := self._first(aliases)) and not (stored := self.source.read(self.prefix + name, None)).is_meta:
                stored = stored.float().flatten()
                if len(stored) not in (1, heads) or not (stored.isfinite() & (stored > 0)).all():
                    raise ConfigError(f"the tensor {self.prefix}{name} must hold 1 or {heads} positive scales")
                row.copy_(stored)
        return scales[:, own_heads.start : own_heads.stop].contiguous().to(self.kernels.device)

    def pack(
        self, matrix: Matrix, bias: Tensor | None = None, *, gated: bool = False, columns: range | None = None
    ) -> Weight:
        """Give a matrix to the back end, quantized first if `rounding` says so.

        A row-parallel matrix gives its `columns`: ranks must agree on a row's scale, or on where its groups lie.
        """
        if self.rounding == "int4" and isinstance(matrix, Tensor):
            matrix = QuantizedMatrix.in_four_bits(matrix, columns.start if columns else 0)
        elif self.rounding and isinstance(matrix, Tensor):
            scales = row_scales(matrix, self.rounding).to(self.kernels.device)
            if columns is not None:
                self.group.max(scales)
            matrix = QuantizedMatrix.from_floats(self.rounding, matrix, scales)
        weight = self.kernels.pack(matrix, bias, gated=gated)
        self._sizes.append(weight.nbytes)
        return weight

    def keep(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A contiguous copy on the device, by default in the activations' type."""
        kept = tensor.to(self.kernels.device, dtype or self.kernels.activation_dtype, copy=True).contiguous()
        self._sizes.append(kept.nbytes)
        return kept

    def norm_scale(self, name: str, width: int, plus_one: bool = False) -> Tensor:
        """What a norm multiplies by. Some families store it less one."""
        stored = self.read(name, (width,))
        return self.keep(stored.float() + 1 if plus_one else stored)

    @property
    def held_bytes(self) -> int:
        """The size of everything packed or kept so far, by the root loader and all that derive from it."""
        return sum(self._sizes)

    def _first(self, aliases: Sequence[str]) -> str | None:
        return next(filter(self.has, aliases), None)
