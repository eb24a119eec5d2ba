from collections.abc import Iterator

import pytest
import torch

from vlm.kernels.cpu import CpuKernels, available_isas
from vlm.kernels.reference import ReferenceKernels


@pytest.fixture(autouse=True)
def _seeded_with_threads_restored() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    # Tiny tensors gain nothing from threads. The tests of threading ask for more.
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=available_isas())
def isa(request) -> str:
    return request.param


@pytest.fixture(params=["float32", "bfloat16", "float16"])
def dtype(request) -> torch.dtype:
    return getattr(torch, request.param)


@pytest.fixture
def native(isa, dtype) -> CpuKernels:
    return CpuKernels(dtype, isa)


@pytest.fixture
def rounds(isa, dtype) -> bool:
    """Whether `native` rounds the inputs of its products to bfloat16."""
    return dtype == torch.bfloat16 and ("bf16" in isa or "amx" in isa)


@pytest.fixture
def reference(dtype) -> ReferenceKernels:
    return ReferenceKernels(torch.device("cpu"), dtype)


@pytest.fixture
def kernels(isa) -> CpuKernels:
    """For tests to which the storage type makes no difference."""
    return CpuKernels(torch.float32, isa)
