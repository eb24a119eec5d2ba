"""The facts about a GPU that decide tile sizes and number formats."""

from dataclasses import dataclass
from typing import Any, Literal

import torch


@dataclass(frozen=True)
class Target:
    backend: Literal["cuda", "hip"]
    arch: int | str  # 90 for sm_90, or "gfx942"
    processors: int
    shared_bytes: int  # the most that one block may use
    warp_size: int

    @classmethod
    def of(cls, device: torch.device) -> "Target":
        """On a CPU, Triton's interpreter takes an H100's paths."""
        if device.type != "cuda":
            return H100
        facts: Any = torch.cuda.get_device_properties(device)  # its stub lacks some fields
        if torch.version.hip:
            return cls("hip", facts.gcnArchName.partition(":")[0], facts.multi_processor_count, 65536, facts.warp_size)
        arch = 10 * facts.major + facts.minor
        return cls("cuda", arch, facts.multi_processor_count, facts.shared_memory_per_block_optin, 32)

    @property
    def has_fp8(self) -> bool:
        """Whether E4M3 is a type of the hardware, as on Ada and later. gfx942's own FP8 has another bias."""
        return self.arch >= 89 if isinstance(self.arch, int) else self.arch == "gfx950"


A100 = Target("cuda", 80, 108, 166_912, 32)
H100 = Target("cuda", 90, 132, 232_448, 32)
MI300X = Target("hip", "gfx942", 304, 65_536, 64)

_LEAST_ELEMENTS = 1024


def row_tile(target: Target, width: int, widest: int | None = None) -> tuple[int, int, int]:
    """Rows, columns and warps of a program that passes once over its rows. Narrow rows share a program."""
    columns = 1 << (min(width, widest or width) - 1).bit_length()
    rows = max(1, _LEAST_ELEMENTS // columns)
    return rows, columns, min(16, max(4, columns // (16 * target.warp_size)))
