"""The native CPU back end. The kernels themselves are in `csrc/`."""

from vlm.kernels.cpu.kernels import CpuKernels
from vlm.kernels.cpu.library import available_isas, choose_isa

__all__ = ["CpuKernels", "available_isas", "choose_isa"]
