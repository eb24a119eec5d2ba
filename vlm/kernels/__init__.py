"""One interface to the fused operations, and the choice of a back end for it."""

import logging
import os
from functools import cache
from importlib.util import find_spec

import torch

from vlm.architecture import Activation, Heads
from vlm.errors import ConfigError
from vlm.kernels.cpu import CpuKernels, choose_isa
from vlm.kernels.formats import FP8, FP8_LARGEST, Matrix, QuantizedMatrix, join_rows, row_scales
from vlm.kernels.interface import (
    DeltaHeads,
    DeltaRule,
    Draw,
    Experts,
    Kernels,
    KVCache,
    PagedBatch,
    Rotation,
    StateBatch,
    Weight,
)
from vlm.kernels.reference import ReferenceKernels

__all__ = [
    "FP8",
    "FP8_LARGEST",
    "Activation",
    "DeltaHeads",
    "DeltaRule",
    "Draw",
    "Experts",
    "Heads",
    "KVCache",
    "Kernels",
    "Matrix",
    "PagedBatch",
    "QuantizedMatrix",
    "Rotation",
    "StateBatch",
    "Weight",
    "join_rows",
    "row_scales",
    "select_kernels",
]

_NOT_BUILT = "the native CPU kernels were not built; install a C++ compiler (GCC or Clang) and install vlm again"


def select_kernels(device: torch.device, dtype: torch.dtype, choice: str = "auto") -> Kernels:
    """The back end for a device. `choice` is auto, native, triton or reference."""
    if choice not in ("auto", "native", "triton", "reference"):
        raise ConfigError(f"kernels must be auto, native, triton or reference, not {choice!r}")
    if choice == "native" and device.type != "cpu":
        raise ConfigError(f"there are no native kernels for {device}")
    if choice == "triton" or (choice == "auto" and device.type == "cuda"):
        return _triton(device, dtype)
    if choice != "reference" and device.type == "cpu":
        if isa := choose_isa():
            return CpuKernels(dtype, isa)
        if choice == "native":
            raise ConfigError(_NOT_BUILT)
        _warn_once()
    return ReferenceKernels(device, dtype)


def _triton(device: torch.device, dtype: torch.dtype) -> Kernels:
    if not find_spec("triton"):
        raise ConfigError(
            "the GPU kernels need Triton: pip install triton, or use kernels='reference', which is slower"
        )
    # Setting it here would be too late: Triton reads it when first imported, which transformers may cause.
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        raise ConfigError("on a CPU, the triton kernels need Triton's interpreter; start with TRITON_INTERPRET=1")
    from vlm.kernels.triton.kernels import TritonKernels

    return TritonKernels(device, dtype)


@cache
def _warn_once() -> None:
    logging.getLogger("vlm").warning("Running on slower PyTorch kernels, because %s.", _NOT_BUILT)
