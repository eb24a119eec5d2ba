"""One interface to the fused operations, and the choice of a back end for it."""

import logging
from functools import cache

import torch

from vlm.errors import ConfigError
from vlm.kernels.cpu import CpuKernels, choose_isa
from vlm.kernels.interface import Activation, Draw, Heads, Kernels, KVCache, PagedBatch, Rotation, Weight, int8_scales
from vlm.kernels.reference import ReferenceKernels

__all__ = [
    "Activation",
    "Draw",
    "Heads",
    "KVCache",
    "Kernels",
    "PagedBatch",
    "Rotation",
    "Weight",
    "int8_scales",
    "select_kernels",
]

_NOT_BUILT = "the native CPU kernels were not built; install a C++ compiler (GCC or Clang) and reinstall vlm-engine"


def select_kernels(device: torch.device, dtype: torch.dtype, choice: str = "auto") -> Kernels:
    """The back end for a device. `choice` is auto, native or reference."""
    if choice not in ("auto", "native", "reference"):
        raise ConfigError(f"kernels must be auto, native or reference, not {choice!r}")
    if choice == "native" and device.type != "cpu":
        raise ConfigError(f"there are no native kernels for {device}")
    if choice != "reference" and device.type == "cpu":
        if isa := choose_isa():
            return CpuKernels(dtype, isa)
        if choice == "native":
            raise ConfigError(_NOT_BUILT)
        _warn_once()
    return ReferenceKernels(device, dtype)


@cache
def _warn_once() -> None:
    logging.getLogger("vlm").warning("Running on slower PyTorch kernels, because %s.", _NOT_BUILT)
