"""Where a sequence's tokens sit for rotary attention. Masks and KV slots go by a token's index instead."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Positions:
    listed: np.ndarray  # int64 [tokens, axes], for the sequence's first tokens
    offset: int  # each later token is at its index plus this, on every axis

    @classmethod
    def around_grids(cls, grids: Iterable[tuple[int, int, int, int | None]]) -> "Positions":
        """Axes of time, row and column. A grid is the index of its first token, its rows, its columns and its time.

        Text advances on all three, and resumes after the furthest position so far. A grid with a time continues the
        one before it: it has the same origin, and is that much later.
        """
        parts, index, offset, origin = [np.empty((0, 3), np.int64)], 0, 0, 0
        for first, rows, columns, time in grids:
            parts.append(np.arange(index, first)[:, None].repeat(3, 1) + offset)
            origin = first + offset if time is None else origin
            parts.append(np.indices((1, rows, columns)).reshape(3, -1).T + origin + (time or 0, 0, 0))
            index = first + rows * columns
            offset = origin + max(rows, columns, (time or 0) + 1) - index
        return cls(np.concatenate(parts), offset)
