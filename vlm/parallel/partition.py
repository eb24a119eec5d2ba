"""Which heads, columns and rows each rank owns. Nothing here needs a size to divide evenly."""

from dataclasses import dataclass


def share(total: int, parts: int, index: int, step: int = 1) -> range:
    """One of `parts` adjacent ranges that cover `total`, cut on multiples of `step`. Earlier ones are larger."""
    each, extra = divmod(-(-total // step), parts)
    start, stop = (min(total, (part * each + min(part, extra)) * step) for part in (index, index + 1))
    return range(start, stop)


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
