"""The scheduler's account of what workers hold: KV blocks, and tile encodings."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass


class BlockPool:
    """KV blocks with reference counts, and the prefix cache over them. Slots of recurrent state are kept alike.

    A block costs memory only once it is used. So when more than `max_idle` released blocks are cached, the oldest of
    them is reused before an untouched one.
    """

    def __init__(self, size: int, max_idle: int) -> None:
        self.size = size
        self._max_idle = max_idle
        self._references: list[int] = []  # grows as blocks are first used
        self._blank: list[int] = []  # released and not cached
        self._idle: OrderedDict[int, None] = OrderedDict()  # released but cached, oldest first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.size - len(self._references) + len(self._blank) + len(self._idle)

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._block_of

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The cached blocks that a chain of hashes begins with."""
        blocks = []
        for block_hash in hashes:
            if block_hash not in self._block_of:
                break
            blocks.append(self._block_of[block_hash])
        return blocks

    def shortfall(self, cached: list[int], new: int) -> int:
        """How many more free blocks `allocate` would need."""
        return max(0, new + sum(block in self._idle for block in cached) - self.free)

    def allocate(self, cached: list[int], new: int) -> list[int] | None:
        """Reference the `cached` blocks and `new` others, and return them all. None if they do not fit."""
        if self.shortfall(cached, new):
            return None
        for block in cached:
            self._idle.pop(block, None)
        blocks = cached + [self._new_block() for _ in range(new)]
        for block in blocks:
            self._references[block] += 1
        return blocks

    def allocate_one(self) -> int | None:
        """As `allocate([], 1)`, which each decoding sequence needs every few steps."""
        if not self.free:
            return None
        block = self._new_block()
        self._references[block] += 1
        return block

    def publish(self, block: int, block_hash: bytes) -> None:
        """Enter a full, computed block in the prefix cache, unless an equal one is in use."""
        if block_hash in self._block_of:
            self.discard(block_hash)  # an idle one would be evicted sooner, and break the chain
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash

    def discard(self, block_hash: bytes) -> None:
        """Drop a block from the prefix cache, if it is there and idle."""
        if (block := self._block_of.get(block_hash, -1)) in self._idle:
            del self._idle[block], self._hash_of[block], self._block_of[block_hash]
            self._blank.append(block)

    def release(self, blocks: list[int]) -> None:
        # The end of a chain is useless without its beginning, so it is evicted first.
        for block in reversed(blocks):
            self._references[block] -= 1
            if self._references[block] == 0:
                if block in self._hash_of:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def _new_block(self) -> int:
        if self._blank:
            return self._blank.pop()
        if len(self._references) < self.size and len(self._idle) <= self._max_idle:
            self._references.append(0)
            return len(self._references) - 1
        block, _ = self._idle.popitem(last=False)
        del self._block_of[self._hash_of.pop(block)]
        return block


@dataclass
class PausedPass:
    """A tile that is encoded over several steps."""

    key: bytes
    layers_left: int
    step_layers: int


class EncoderCache:
    """The tile encodings that the workers hold, with reference counts. Sizes are in rows of encoder output.

    A tile larger than the whole cache is let in alone, so every request can be served.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._rows: dict[bytes, int] = {}
        self._references: Counter[bytes] = Counter()
        self._idle: OrderedDict[bytes, None] = OrderedDict()  # unreferenced, oldest first
        self._stored_rows = 0
        self.referenced_rows = 0
        self.uses = self.misses = 0
        self.paused: PausedPass | None = None  # its tile has its room here, but cannot be read yet

    def __contains__(self, key: bytes) -> bool:
        return key in self._rows

    def is_unfinished(self, key: bytes | None) -> bool:
        return self.paused is not None and self.paused.key == key

    def drop_unwanted_pass(self) -> list[bytes]:
        """Forget the paused pass if no sequence waits for it any more, and return its key."""
        if self.paused is None or (key := self.paused.key) not in self._idle:
            return []
        del self._idle[key]
        self._stored_rows -= self._rows.pop(key)
        self.paused = None
        return [key]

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
