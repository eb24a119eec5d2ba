"""The lengths of packed sequences as a GPU's attention reads them: a table with an entry for each tile of queries."""

from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from vlm.kernels.staging import to_device

_IDLE = 0, 1, 1  # a tile that begins past the end of its sequence, and so stores nothing


def query_tiles(lengths: Sequence[int], rows: int, skipped: Collection[int] = ()) -> list[tuple[int, int, int]]:
    """For each tile of that many rows: its sequence's start and length, and its own offset there. Longest first."""
    sequences = sorted(zip(accumulate(lengths, initial=0), lengths, strict=False), key=lambda sequence: -sequence[1])
    return [
        (at, length, first) for at, length in sequences if length not in skipped for first in range(0, length, rows)
    ]


class PaddedLengths(Sequence[int]):
    """Lengths that change between replays of a graph. They add up to `tokens`, as the padding is one more sequence.

    A graph must read them from `table`. So until the first `fill`, which follows the capture, the host cannot.
    """

    def __init__(self, tokens: int, most: int, device: torch.device) -> None:
        """`most` is the number of sequences that fit beside the padding."""
        self.most, self._tokens, self._device = most, tokens, device
        self._lengths: list[int] | None = None
        self._tables: dict[int, Tensor] = {}

    def fill(self, lengths: Sequence[int]) -> None:
        self._lengths = [length for length in (*lengths, self._tokens - sum(lengths)) if length]
        for rows, table in self._tables.items():
            table.copy_(self._new_table(rows))

    def table(self, rows: int) -> Tensor:
        """`query_tiles`, then idle ones, in memory that never moves. The first call must come before any capture."""
        if rows not in self._tables:
            self._tables[rows] = self._new_table(rows)
        return self._tables[rows]

    def __len__(self) -> int:
        return len(self._on_host())

    def __getitem__(self, index: Any) -> Any:
        return self._on_host()[index]

    def _on_host(self) -> list[int]:
        assert self._lengths is not None, "a graph would keep the lengths that the host read"
        return self._lengths

    def _new_table(self, rows: int) -> Tensor:
        tiles = query_tiles(self._lengths or [self._tokens], rows)
        count = self._tokens // rows + self.most + 1  # each sequence may end with a tile that is not full
        table = torch.tensor(tiles + [_IDLE] * (count - len(tiles)), dtype=torch.int32, device="cpu")
        return to_device(table, self._device)
