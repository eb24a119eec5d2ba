"""Reads one rank's slices of a checkpoint into a back end's storage."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

import torch
from torch import Tensor

from vlm.errors import ConfigError
from vlm.kernels import FP8, FP8_LARGEST, Fp8Matrix, Kernels, Matrix, Weight, row_scales
from vlm.parallel.group import Group
from vlm.parallel.scales import KV_SCALES, WEIGHT_SCALES, Block, scaled_part


class TensorSource(Protocol):
    def __contains__(self, name: str) -> bool:
        """Whether a tensor, or a module with tensors, has this name."""

    def read(self, name: str, shape: tuple[int, ...] | None) -> Tensor:
        """A tensor, after checking its shape if one is given. Only the parts that are used come into memory."""


@dataclass(frozen=True)
class Loader:
    """A place in the checkpoint's tree of names, and the rank that reads there."""

    source: TensorSource
    kernels: Kernels
    group: Group
    prefix: str = ""
    rounding: Literal["int8", "fp8"] | None = None
    scale_blocks: Sequence[Block] = ()  # the rows and columns that may share one stored scale
    adjacent_pairs: bool = False  # whether queries and keys are stored with each rotary pair side by side
    _sizes: list[int] = field(default_factory=list)

    def at(self, *spellings: str) -> "Loader":
        """A child module, under the first of its spellings that the checkpoint uses."""
        if name := self._first(spellings):
            return replace(self, prefix=f"{self.prefix}{name}.")
        raise ConfigError("the checkpoint has no tensors for " + " or ".join(self.prefix + name for name in spellings))

    def has(self, name: str) -> bool:
        return self.prefix + name in self.source

    def unquantized(self, *formats: str) -> "Loader":
        """The same place, where weights are not rounded to these formats."""
        return replace(self, rounding=None) if self.rounding in formats else self

    def read(self, name: str, shape: tuple[int, ...], *parts: range) -> Tensor:
        """A tensor, or the given ranges of its leading axes."""
        tensor = self._slice(name, shape, parts)
        if tensor.dtype == FP8:
            raise ConfigError(f"the tensor {self.prefix}{name} is in FP8, which only a linear layer's weight may be")
        return tensor

    def matrix(self, shape: Block, rows: range | None = None, columns: range | None = None) -> Matrix:
        """Part of this module's weight. Its stored type decides whether it has scales, whatever the config lists."""
        rows, columns = range(shape[0]) if rows is None else rows, range(shape[1]) if columns is None else columns
        values = self._slice("weight", shape, (rows, columns))
        if values.dtype != FP8:
            return values
        if not (name := self._first(WEIGHT_SCALES)):
            raise ConfigError(f"the checkpoint has no tensor {self.prefix}weight_scale for its FP8 weight")
        name = self.prefix + name
        return scaled_part(name, values, self.source.read(name, None), shape, rows, columns, self.scale_blocks)

    def kv_scales(self, heads: int, mine: range) -> Tensor:
        """This attention module's [2, own heads] scales of keys and values, which are 1 where none are stored."""
        scales = torch.ones(2, heads)
        for row, spellings in zip(scales, KV_SCALES, strict=True):
            if (name := self._first(spellings)) and not (stored := self.source.read(self.prefix + name, None)).is_meta:
                stored = stored.float().flatten()
                if len(stored) not in (1, heads) or not (stored.isfinite() & (stored > 0)).all():
                    raise ConfigError(f"the tensor {self.prefix}{name} must hold 1 or {heads} positive scales")
                row.copy_(stored)
        return scales[:, mine.start : mine.stop].contiguous().to(self.kernels.device)

    def pack(self, matrix: Matrix, bias: Tensor | None = None, *, gated: bool = False, summed: bool = False) -> Weight:
        """`summed` says that the other ranks are packing the rest of these rows."""
        scales = None
        if self.rounding and isinstance(matrix, Tensor):
            scales = row_scales(matrix, FP8_LARGEST if self.rounding == "fp8" else 127).to(self.kernels.device)
            if summed:
                self.group.max(scales)
            if self.rounding == "fp8":
                matrix, scales = Fp8Matrix.rounded(matrix.to(self.kernels.device), scales), None
        weight = self.kernels.pack(matrix, bias, gated=gated, scales=scales)
        self._sizes.append(weight.nbytes)
        return weight

    def keep(self, tensor: Tensor) -> Tensor:
        """A copy on the device, in the activations' type."""
        kept = tensor.to(self.kernels.device, self.kernels.activation_dtype, copy=True)
        self._sizes.append(kept.nbytes)
        return kept

    @property
    def held_bytes(self) -> int:
        """The size of all that this loader and its relatives have packed or kept."""
        return sum(self._sizes)

    def _first(self, spellings: Sequence[str]) -> str | None:
        return next(filter(self.has, spellings), None)

    def _slice(self, name: str, shape: tuple[int, ...], parts: Sequence[range]) -> Tensor:
        return self.source.read(self.prefix + name, shape)[tuple(slice(part.start, part.stop) for part in parts)]
