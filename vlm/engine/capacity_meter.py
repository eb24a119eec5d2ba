"""Measures a rank by loading it as a worker does, from tensors that have shapes and no values."""

import torch
from torch import Tensor

from vlm.checkpoint.spec import ModelSpec
from vlm.config import EngineConfig
from vlm.engine.commands import RankReport
from vlm.engine.worker.load import load_shard
from vlm.kernels import Fp8Matrix, Kernels, Matrix, Weight, select_kernels
from vlm.kernels.cpu import CpuKernels
from vlm.kernels.reference import ReferenceKernels
from vlm.kernels.triton import weights
from vlm.parallel.group import Group
from vlm.parallel.loader import TensorSource


def planned_kernels(device: torch.device, dtype: torch.dtype, choice: str) -> Kernels:
    """As `select_kernels`, but only to be measured, so the machine needs neither Triton nor a GPU."""
    if choice == "triton" or (choice == "auto" and device.type == "cuda"):
        return _TritonMeter(torch.device("meta"), dtype)
    return select_kernels(device, dtype, choice)


def measure_rank(
    config: EngineConfig, spec: ModelSpec, source: TensorSource, kernels: Kernels, rank: int
) -> RankReport:
    """What `rank` would report on these kernels, but for the native ones' padding."""
    stage, member = divmod(rank, config.tensor_parallel_size)
    meter = kernels if isinstance(kernels, _TritonMeter) else _Meter(kernels)
    return load_shard(config, spec, source, meter, _Alone(member, config.tensor_parallel_size), stage).report


class _Meter(ReferenceKernels):
    """Packs meta tensors in the types that another back end would store."""

    def __init__(self, real: Kernels) -> None:
        super().__init__(torch.device("meta"), real.dtype)
        self.activation_dtype = real.activation_dtype
        self._native = isinstance(real, CpuKernels)

    def pack(
        self, matrix: Matrix, bias: Tensor | None = None, *, gated: bool = False, scales: Tensor | None = None
    ) -> Weight:
        rows, columns = matrix.shape
        if not self._native:
            storage, scales = self.activation_dtype, None
        elif isinstance(matrix, Fp8Matrix):
            storage, scales = matrix.values.dtype, matrix.scales
        elif scales is not None:
            storage = torch.int8
        else:
            storage = min(self.dtype, matrix.dtype, key=lambda dtype: dtype.itemsize)
        data = torch.empty(rows, columns, dtype=storage, device=self.device)
        bias = None if bias is None else bias.to(self.activation_dtype)
        return Weight(rows // 2 if gated else rows, columns, gated, data, bias, scales)


class _TritonMeter(ReferenceKernels):
    """Packs meta tensors with the GPU back end's own code."""

    def describe(self) -> str:
        return "Triton"

    def pack(
        self, matrix: Matrix, bias: Tensor | None = None, *, gated: bool = False, scales: Tensor | None = None
    ) -> Weight:
        return weights.pack(self.device, self.dtype, matrix, bias, gated, scales)


class _Alone(Group):
    """A member of a group whose other ranks are not there."""

    def sum(self, tensor: Tensor) -> None:
        pass

    def max(self, tensor: Tensor) -> None:
        pass
