"""Reads one rank's slices of a checkpoint into a back end's storage."""

from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

from torch import Tensor

from vlm.errors import ConfigError
from vlm.kernels import Kernels, Weight, int8_scales
from vlm.parallel.group import Group


class TensorSource(Protocol):
    def __contains__(self, name: str) -> bool:
        """Whether a tensor, or a module with tensors, has this name."""

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> Tensor:
        """Part of a tensor, after checking its whole shape."""


@dataclass(frozen=True)
class Loader:
    """A place in the checkpoint's tree of names, and the rank that reads there."""

    source: TensorSource
    kernels: Kernels
    group: Group
    prefix: str = ""
    quantization: Literal["int8"] | None = None
    _sizes: list[int] = field(default_factory=list)

    def at(self, *spellings: str) -> "Loader":
        """A child module, under the first of its spellings that the checkpoint uses."""
        for name in spellings:
            if self.has(name):
                return replace(self, prefix=f"{self.prefix}{name}.")
        raise ConfigError("the checkpoint has no tensors for " + " or ".join(self.prefix + name for name in spellings))

    def has(self, name: str) -> bool:
        return self.prefix + name in self.source

    def read(self, name: str, shape: tuple[int, ...], *parts: range) -> Tensor:
        """A tensor, or the given ranges of its leading axes."""
        return self.source.read(self.prefix + name, shape, tuple(slice(part.start, part.stop) for part in parts))

    def pack(self, matrix: Tensor, bias: Tensor | None = None, *, gated: bool = False, summed: bool = False) -> Weight:
        """`summed` says that the other ranks are packing the rest of these rows."""
        scales = None
        if self.quantization:
            scales = int8_scales(matrix).to(self.kernels.device)
            if summed:
                self.group.max(scales)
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
