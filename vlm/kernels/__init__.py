"""One interface to the fused operations, and the choice of a back end for it."""

import torch

from vlm.kernels.interface import Activation, Draw, Heads, Kernels, KVCache, PagedBatch, Rotation, Weight
from vlm.kernels.reference import ReferenceKernels

__all__ = ["Activation", "Draw", "Heads", "KVCache", "Kernels", "PagedBatch", "Rotation", "Weight", "select_kernels"]


def select_kernels(device: torch.device, dtype: torch.dtype, choice: str = "auto") -> Kernels:
    """The back end for a device. `choice` is auto, native or reference."""
    return ReferenceKernels(device, dtype)
