"""The interface, over Triton kernels and cuBLAS."""

import torch

from vlm.kernels.reference import ReferenceKernels
from vlm.kernels.triton.target import Target


class TritonKernels(ReferenceKernels):
    def __init__(self, device: torch.device, dtype: torch.dtype, target: Target | None = None) -> None:
        self.device = device
        self.dtype = self.activation_dtype = dtype
        self.target = target or Target.of(device)

    def describe(self) -> str:
        return f"Triton on {self.device}" if self.device.type == "cuda" else "Triton's interpreter"
