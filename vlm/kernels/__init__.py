"""One interface to the fused operations, and the choice of a back end for it."""

import logging
from functools import cache

import torch

from vlm.errors import ConfigError
from vlm.kernels.cpu import CpuKernels, choose_isa
from vlm.kernels.fp8 import FP8, FP8_LARGEST, Fp8Matrix, Matrix, join_rows
from vlm.kernels.interface import (
    Activation,
    Draw,
    Experts,
    Heads,
    Kernels,
    KVCache,
    PagedBatch,
    Rotation,
    Weight,
    row_scales,
)
from vlm.kernels.reference import ReferenceKernels

__all__ = [
    "FP8",
    "FP8_LARGEST",
    "Activation",
    "Draw",
    "Experts",
    "Fp8Matrix",
    "Heads",
    "KVCache",
    "Kernels",
    "Matrix",
    "PagedBatch",
    "Rotation",
    "Weight",
    "join_rows",
    "row_scales",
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
