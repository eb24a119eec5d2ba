"""The driver's account of the tile encodings that workers hold."""

from collections import Counter, OrderedDict


class EncoderCache:
    """Sizes are in rows. A tile larger than the whole cache is let in alone, so every request can be served."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._rows: dict[bytes, int] = {}
        self._references: Counter[bytes] = Counter()
        self._idle: OrderedDict[bytes, None] = OrderedDict()  # oldest first
        self._stored_rows = 0
        self.referenced_rows = 0
        self.uses = self.misses = 0

    def __contains__(self, key: bytes) -> bool:
        return key in self._rows

    def has_room(self, rows: int) -> bool:
        return self.referenced_rows == 0 or self.referenced_rows + rows <= self._capacity

    def add(self, key: bytes, rows: int) -> list[bytes]:
        """Record a new encoding, and return the keys that it pushes out."""
        self.misses += 1
        evicted = []
        while self._idle and self._stored_rows + rows > self._capacity:
            evicted.append(self._idle.popitem(last=False)[0])
            self._stored_rows -= self._rows.pop(evicted[-1])
        self._rows[key] = rows
        self._idle[key] = None
        self._stored_rows += rows
        return evicted

    def acquire(self, key: bytes) -> None:
        self.uses += 1
        if key in self._idle:
            del self._idle[key]
            self.referenced_rows += self._rows[key]
        self._references[key] += 1

    def release(self, key: bytes) -> None:
        self._references[key] -= 1
        if self._references[key] == 0:
            del self._references[key]
            self._idle[key] = None
            self.referenced_rows -= self._rows[key]
