"""Measures a rank by loading it as a worker does, from tensors that have shapes and no values."""

import msgspec
import torch
from torch import Tensor

from vlm.config import EngineConfig
from vlm.engine.plan import RankReport
from vlm.engine.shard import load_shard
from vlm.kernels import Kernels, Weight
from vlm.kernels.cpu import CpuKernels
from vlm.kernels.reference import ReferenceKernels
from vlm.models.family import Family
from vlm.parallel.group import Group
from vlm.parallel.loader import TensorSource


def measure_rank(config: EngineConfig, family: Family, source: TensorSource, kernels: Kernels, rank: int) -> RankReport:
    """What `rank` would report on these kernels, but for the native ones' padding."""
    stage, member = divmod(rank, config.tensor_parallel_size)
    meter = _Meter(kernels, int8=config.quantization == "int8")
    # The meter counts int8's scales itself: working them out on meta tensors takes most of a search's time.
    unrounded = msgspec.structs.replace(config, quantization=None)
    return load_shard(unrounded, family, source, meter, _Alone(member, config.tensor_parallel_size), stage).report


class _Meter(ReferenceKernels):
    """Packs meta tensors in the types that another back end would store."""

    def __init__(self, real: Kernels, *, int8: bool) -> None:
        super().__init__(torch.device("meta"), real.dtype)
        self.activation_dtype = real.activation_dtype
        self._native = isinstance(real, CpuKernels)
        self._int8 = int8

    def pack(
        self, matrix: Tensor, bias: Tensor | None = None, *, gated: bool = False, scales: Tensor | None = None
    ) -> Weight:
        rows, columns = matrix.shape
        if not self._native:
            storage = self.activation_dtype
        elif self._int8:
            storage, scales = torch.int8, torch.empty(rows, dtype=torch.float32, device=self.device)
        else:
            storage = min(self.dtype, matrix.dtype, key=lambda dtype: dtype.itemsize)
        bias = None if bias is None else bias.to(self.activation_dtype)
        return Weight(rows // 2 if gated else rows, columns, gated, matrix.to(storage), bias, scales)


class _Alone(Group):
    """A member of a group whose other ranks are not there."""

    def sum(self, tensor: Tensor) -> None:
        pass

    def max(self, tensor: Tensor) -> None:
        pass
