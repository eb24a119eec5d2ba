"""Where a sequence's tokens sit for rotary attention. Masks and KV slots go by a token's index instead."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Positions:
    listed: np.ndarray  # int64 [tokens, axes], for the sequence's first tokens
    offset: int  # each later token is at its index plus this, on every axis

    @classmethod
    def around_grids(cls, grids: Iterable[tuple[int, int, int]]) -> "Positions":
        """Axes of time, row and column. A grid is the index of its first token, its rows and its columns.

        Text advances on all three. A grid takes one moment, and text resumes after its longer side.
        """
        parts, index, offset = [np.empty((0, 3), np.int64)], 0, 0
        for first, rows, columns in grids:
            parts.append(np.arange(index, first)[:, None].repeat(3, 1) + offset)
            parts.append(np.indices((1, rows, columns)).reshape(3, -1).T + first + offset)
            index = first + rows * columns
            offset += max(rows, columns) - rows * columns
        return cls(np.concatenate(parts), offset)
