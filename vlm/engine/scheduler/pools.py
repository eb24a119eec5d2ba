"""How the ranks' memory is divided among KV blocks, windowed layers' blocks and recurrent states."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

from vlm.engine.commands import Pools, RankReport

# Beyond one full context, the pools are made to run out together when sequences have this many tokens.
_TYPICAL_TOKENS = 2048
_LEAST_STATES = 8
_MOST = 2**31 - 2  # block tables hold 32-bit ids


def window_peak(window: int, chunk: int, block_size: int) -> int:
    """The most blocks that a windowed layer needs in order to run a chunk of one sequence."""
    return -(-(window - 1 + chunk) // block_size) + 1


def most_running(max_num_seqs: int, pools: Pools) -> int:
    """A quarter of the states are left for snapshots and drafts."""
    return min(max_num_seqs, pools.states - max(4, pools.states // 4)) if pools.states else max_num_seqs


@dataclass(frozen=True)
class PoolSizer:
    reports: list[RankReport]
    block_size: int
    length: int  # of the longest sequence that is wanted
    window: int | None
    chunk: int  # the most tokens of one sequence in a step

    def pools(self, blocks: int, sequences: int) -> Pools:
        """Beside `blocks`, what is needed to run at all, and then room for this many typical sequences."""
        window_blocks = states = 0
        if self.window:
            each = window_peak(self.window, 1, self.block_size)
            window_blocks = min(blocks, window_peak(self.window, self.chunk, self.block_size) + sequences * each)
        if any(report.state_bytes for report in self.reports):
            states = max(_LEAST_STATES, sequences * 4 // 3)
        return Pools(blocks, window_blocks, states)

    def sequences_in(self, blocks: int) -> int:
        return blocks // self._typical_blocks

    def sequences_that_fit(self, rooms: list[int], *, with_context: bool = True) -> int:
        """`rooms` has each rank's bytes. One full context comes first, unless not `with_context`."""
        least = -(-self.length // self.block_size) * with_context
        return self._largest(lambda count: self.pools(max(least, count * self._typical_blocks), count), rooms)

    def blocks_that_fit(self, rooms: list[int], sequences: int) -> int:
        return self._largest(lambda blocks: self.pools(blocks, sequences), rooms)

    @property
    def _typical_blocks(self) -> int:
        return -(-min(_TYPICAL_TOKENS, self.length) // self.block_size)

    def _largest(self, pools: Callable[[int], Pools], rooms: list[int]) -> int:
        """The largest count whose pools fit on every rank, or 0."""

        def too_large(count: int) -> bool:
            return any(report.bytes_of(pools(count)) > room for report, room in zip(self.reports, rooms, strict=True))

        return bisect_left(range(1, _MOST), True, key=too_large)
