"""Which heads, columns and rows each rank owns. Nothing here needs a size to divide evenly."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate


def share(total: int, parts: int, index: int, step: int = 1) -> range:
    """One of `parts` adjacent ranges that cover `total`, cut on multiples of `step`. Earlier ones are larger."""
    each, extra = divmod(-(-total // step), parts)
    start, stop = (min(total, (part * each + min(part, extra)) * step) for part in (index, index + 1))
    return range(start, stop)


def scaled(heads: range, size: int) -> range:
    """The rows of these heads, where each has `size`."""
    return range(heads.start * size, heads.stop * size)


@dataclass(frozen=True)
class HeadShard:
    """A rank's heads. Its query heads divide evenly among its KV heads, so attention needs no global numbers."""

    query: range
    kv: range

    @classmethod
    def of(cls, query_heads: int, kv_heads: int, ranks: int, rank: int) -> "HeadShard":
        group = query_heads // kv_heads
        if ranks <= kv_heads:
            kv = share(kv_heads, ranks, rank)
            return cls(range(kv.start * group, kv.stop * group), kv)
        # Ranks outnumber KV heads: several hold a copy of one, and divide its queries.
        head = next(head for head in range(kv_heads) if rank in share(ranks, kv_heads, head))
        holders = share(ranks, kv_heads, head)
        mine = share(group, len(holders), rank - holders.start)
        first = head * group
        return cls(range(first + mine.start, first + mine.stop), range(head, head + bool(mine)))


def stage_layers(layers: int, stages: int, tower: float, head: float) -> list[range]:
    """Each stage's layers, at least one, so that their work is level. `tower` and `head` are measured in layers.

    The tower runs only for new images, so it counts for at most an eighth of a stage, or text would go slowly.
    """
    extras = [0.0] * stages
    extras[0] += min(tower, (layers + head) / stages / 8)
    extras[-1] += head
    counts = [1] * stages
    for _ in range(layers - stages):
        counts[min(range(stages), key=lambda stage: counts[stage] + extras[stage])] += 1
    return [range(end - count, end) for count, end in zip(counts, accumulate(counts), strict=True)]


def assign_by_cost(costs: Sequence[int], ranks: int) -> list[list[int]]:
    """The items' indices for each rank: the costliest first, each to the rank that has least."""
    assigned: list[list[int]] = [[] for _ in range(ranks)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        min(assigned, key=lambda items: sum(costs[item] for item in items)).append(index)
    return assigned
