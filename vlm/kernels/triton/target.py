"""The properties of a GPU that decide tile sizes and number formats."""

from dataclasses import dataclass
from typing import Any, Literal

import torch


@dataclass(frozen=True)
class Target:
    backend: Literal["cuda", "hip"]
    arch: int | str  # 90 for sm_90, or "gfx942"
    processors: int  # streaming multiprocessors, or compute units
    shared_bytes: int  # the most shared memory that one thread block may use
    warp_size: int
    cautious: bool = False  # small tiles, no pipelines and the oldest tensor cores, for a kernel that failed its check

    @classmethod
    def of(cls, device: torch.device) -> "Target":
        """On a CPU, Triton's interpreter takes an H100's paths."""
        if device.type != "cuda":
            return H100
        properties: Any = torch.cuda.get_device_properties(device)  # its stub lacks some fields
        if torch.version.hip:
            return cls(
                "hip",
                properties.gcnArchName.partition(":")[0],
                properties.multi_processor_count,
                65536,
                properties.warp_size,
            )
        arch = 10 * properties.major + properties.minor
        return cls("cuda", arch, properties.multi_processor_count, properties.shared_memory_per_block_optin, 32)

    @property
    def has_fp8(self) -> bool:
        """Whether E4M3 is a type of the hardware, as on Ada and later. gfx942's own FP8 has another bias."""
        return self.arch >= 89 if isinstance(self.arch, int) else self.arch == "gfx950"

    @property
    def has_async_products(self) -> bool:
        """Whether tensor cores read shared memory themselves, as on Hopper and on Blackwell for data centres."""
        return isinstance(self.arch, int) and 90 <= self.arch < 120


A100 = Target("cuda", 80, 108, 166_912, 32)
L40S = Target("cuda", 89, 142, 101_376, 32)
H100 = Target("cuda", 90, 132, 232_448, 32)
B200 = Target("cuda", 100, 148, 232_448, 32)
RTX5090 = Target("cuda", 120, 170, 101_376, 32)
MI300X = Target("hip", "gfx942", 304, 65_536, 64)

_MIN_TILE_ELEMENTS = 1024


def row_tile(target: Target, width: int, widest: int | None = None) -> tuple[int, int, int]:
    """The rows, columns and warps of one program of an elementwise or row-wise kernel. Narrow rows share a program."""
    columns = 1 << (min(width, widest or width) - 1).bit_length()
    rows = max(1, _MIN_TILE_ELEMENTS // columns)
    return rows, columns, min(16, max(4, columns // (16 * target.warp_size)))
