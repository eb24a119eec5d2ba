"""Matrices of 8-bit floats (E4M3), as they pass from a checkpoint to a back end."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_LARGEST = 448.0
_ROUNDED_AT_ONCE = 2**18  # elements, so that the float32 copy stays in a CPU's cache


@dataclass(frozen=True)
class Fp8Matrix:
    """Element `[row, k]` stands for `values[row, k] * scales[row, (k + offset) // group]`.

    Scales of a whole tensor or of blocks are repeated for each row, so that rows can be cut and joined freely.
    """

    values: Tensor  # [out, in], of any stride
    scales: Tensor  # float32 [out, groups]
    group: int = 0  # columns that share a scale; 0 if the whole row does
    offset: int = 0  # columns of the first group that belong to another rank

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def __getitem__(self, rows: Tensor) -> "Fp8Matrix":
        return replace(self, values=self.values.view(torch.uint8)[rows].view(FP8), scales=self.scales[rows])

    def widened(self) -> Tensor:
        """In float32."""
        if not self.group:
            return self.values.float().mul_(self.scales)
        groups = (torch.arange(self.shape[1], device=self.scales.device) + self.offset) // self.group
        return self.values.float().mul_(self.scales[:, groups])

    @classmethod
    def rounded(cls, matrix: Tensor, scales: Tensor) -> "Fp8Matrix":
        """`scales` has one entry for each row."""
        values, scales = torch.empty_like(matrix, dtype=FP8), scales.to(matrix.device)[:, None]
        if not matrix.is_meta:
            rows = max(1, _ROUNDED_AT_ONCE // max(1, matrix.shape[1]))
            for to, part, scale in zip(values.split(rows), matrix.split(rows), scales.split(rows), strict=True):
                to.copy_(part.div(scale).clamp_(-FP8_LARGEST, FP8_LARGEST))
        return cls(values, scales)


Matrix = Tensor | Fp8Matrix


def widened(matrix: Matrix) -> Tensor:
    return matrix.widened() if isinstance(matrix, Fp8Matrix) else matrix


def join_rows(parts: Sequence[Matrix]) -> Matrix:
    """Parts that are not all FP8, with scales for the same columns, are widened."""
    narrow = [part for part in parts if isinstance(part, Fp8Matrix)]
    if len(parts) == 1:
        return parts[0]
    if len(narrow) < len(parts) or len({(part.group, part.offset) for part in narrow}) > 1:
        return torch.cat([widened(part) for part in parts])
    values = torch.cat([part.values.view(torch.uint8) for part in narrow]).view(FP8)
    return replace(narrow[0], values=values, scales=torch.cat([part.scales for part in narrow]))
