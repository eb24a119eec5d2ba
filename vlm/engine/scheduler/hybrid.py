"""The pools of layers that do not keep KV for every token: windowed attention, and recurrent layers.

Both hold only what the next token needs. So a prefix hit can end only where they still have that in their caches.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from vlm.engine.commands import NO_STATE
from vlm.engine.scheduler.budgets import Budgets
from vlm.engine.scheduler.caches import BlockPool
from vlm.engine.scheduler.pools import window_peak
from vlm.engine.scheduler.sequence import Sequence
from vlm.engine.scheduler.step import Step

# A template may end a prompt with tokens, such as an opening <think>, that the next turn's history leaves out.
_REPLY_OPENING = 16


class HybridCache(ABC):
    """A pool beside the main one, and what each running sequence holds of it. Hits are counted in blocks."""

    def __init__(self, budgets: Budgets, pool: BlockPool) -> None:
        self.pool, self._budgets, self._block_size = pool, budgets, budgets.block_size

    @abstractmethod
    def longest_hit(self, hashes: list[bytes], most: int) -> int:
        """The most blocks, up to `most`, after which a sequence could start."""

    @abstractmethod
    def demand(self, sequence: Sequence, hit: int) -> tuple[list[int], int]:
        """What to `allocate` from the pool in order to admit a sequence."""

    @abstractmethod
    def admit(self, sequence: Sequence, allocated: list[int]) -> None: ...

    def extend(self, sequence: Sequence, limit: int) -> bool:
        """Make room for the sequence's next row, of about `limit` tokens. False if there is none."""
        return True

    @abstractmethod
    def fit_drafts(self, sequence: Sequence, count: int) -> int:
        """Make room for up to `count` drafts, from what others can spare. Returns how many."""

    @abstractmethod
    def fill(self, step: Step) -> None:
        """Add this pool's part to a plan that has all its rows."""

    @abstractmethod
    def retire(self, sequence: Sequence) -> None:
        """After a step: publish what the sequence has computed, and release what it has left behind."""

    @abstractmethod
    def release(self, sequence: Sequence) -> None: ...


def hybrid_caches(budgets: Budgets) -> list[HybridCache]:
    """States come last, as they must be given the final number of drafts."""
    return [kind(budgets) for kind, size in ((WindowCache, budgets.window), (StateCache, budgets.states)) if size]


@dataclass(slots=True)
class _WindowTable:
    """The part of a sequence's block table that it still holds. The counters are indices in the whole table."""

    blocks: list[int]
    first: int
    sent: int
    published: int

    @property
    def stop(self) -> int:
        return self.first + len(self.blocks)


class WindowCache(HybridCache):
    """The KV blocks of windowed layers, taken as a sequence reaches them and given back once out of sight."""

    def __init__(self, budgets: Budgets) -> None:
        idle = budgets.idle_blocks + budgets.window // budgets.block_size
        super().__init__(budgets, BlockPool(budgets.window_blocks, idle))
        self._tables: dict[Sequence, _WindowTable] = {}

    def longest_hit(self, hashes: list[bytes], most: int) -> int:
        hit = index = most
        while index > self._first_seen(hit * self._block_size):
            index -= 1
            if hashes[index] not in self.pool:
                hit = index
        return hit

    def demand(self, sequence: Sequence, hit: int) -> tuple[list[int], int]:
        """As many blocks as its prefill will hold at once, so that it seldom has to preempt."""
        budgets, first = self._budgets, self._first_seen(hit * self._block_size)
        peak = window_peak(budgets.window, max(budgets.step_tokens, budgets.bidirectional_tokens), self._block_size)
        stop = min(first + peak, -(-len(sequence.tokens) // self._block_size))
        return self.pool.find(sequence.block_hashes[first:hit]), stop - hit

    def admit(self, sequence: Sequence, allocated: list[int]) -> None:
        first = self._first_seen(sequence.num_computed)
        self._tables[sequence] = _WindowTable(allocated, first, first, sequence.num_published_blocks)

    def extend(self, sequence: Sequence, limit: int) -> bool:
        stop = sequence.num_scheduled + max(limit, self._budgets.bidirectional_tokens)
        return self._reach(sequence, min(stop, len(sequence.tokens) + sequence.num_pending), spare=0)

    def fit_drafts(self, sequence: Sequence, count: int) -> int:
        self._reach(sequence, sequence.num_scheduled + count, spare=len(self._tables) - 1)
        return min(count, self._tables[sequence].stop * self._block_size - sequence.num_scheduled)

    def fill(self, step: Step) -> None:
        for sequence in step.sequences:
            table = self._tables[sequence]
            if table.sent < table.stop:
                unsent = table.blocks[table.sent - table.first :]
                step.plan.new_window_blocks.append((sequence.batch_row, table.sent, unsent))
                table.sent = table.stop

    def retire(self, sequence: Sequence) -> None:
        table = self._tables[sequence]
        for index in range(table.published, sequence.num_published_blocks):
            self.pool.publish(table.blocks[index - table.first], sequence.block_hashes[index])
        table.published = sequence.num_published_blocks
        if passed := self._first_seen(sequence.num_computed) - table.first:
            self._give_back(table, passed)

    def release(self, sequence: Sequence) -> None:
        table = self._tables.pop(sequence)
        self._give_back(table, len(table.blocks))

    def _first_seen(self, position: int) -> int:
        """The first block that the token at this position sees."""
        return max(0, position - self._budgets.window + 1) // self._block_size

    def _reach(self, sequence: Sequence, stop: int, spare: int) -> bool:
        """Give the sequence blocks for the tokens before `stop`, if that leaves `spare` free."""
        table = self._tables[sequence]
        missing = -(-stop // self._block_size) - table.stop
        if missing > 0:
            if self.pool.free < missing + spare:
                return False
            table.blocks += self.pool.allocate([], missing) or []
        return True

    def _give_back(self, table: _WindowTable, count: int) -> None:
        self.pool.release(table.blocks[:count][::-1])  # here the earliest are the first to be evicted
        del table.blocks[:count]
        table.first += count


@dataclass(slots=True)
class _States:
    """A sequence's slots. A state's position is the number of tokens that it has taken in."""

    own: int  # holds the latest state, unless that is in `held`
    held: dict[int, int]  # by position: snapshots and drafts' states, which nothing overwrites
    planned: set[int]  # positions in its prompt that get a snapshot
    reply_hash: bytes | None = None  # of its reply's latest snapshot


class StateCache(HybridCache):
    """Slots for recurrent states: one for each running sequence, one for each draft, and snapshots in the rest.

    A snapshot is the state at the end of a block, cached under that block's hash. No state is ever copied, as a step
    reads one slot and can write the state after any token to any other.
    """

    def __init__(self, budgets: Budgets) -> None:
        super().__init__(budgets, BlockPool(budgets.states, budgets.idle_states))
        self._states: dict[Sequence, _States] = {}

    def longest_hit(self, hashes: list[bytes], most: int) -> int:
        return next((hit for hit in range(most, 0, -1) if hashes[hit - 1] in self.pool), 0)

    def demand(self, sequence: Sequence, hit: int) -> tuple[list[int], int]:
        return self.pool.find(sequence.block_hashes[max(0, hit - 1) : hit]), 1

    def admit(self, sequence: Sequence, allocated: list[int]) -> None:
        *snapshot, own = allocated
        held = {sequence.num_computed: snapshot[0]} if snapshot else {}
        self._states[sequence] = _States(own, held, self._worth_keeping(sequence))

    def fit_drafts(self, sequence: Sequence, count: int) -> int:
        # Drafts evict the oldest snapshots, but must leave the newest.
        count = max(0, min(count, self.pool.free - max(4, self.pool.size // 8)))
        slots = self.pool.allocate([], count) or []
        self._states[sequence].held.update(enumerate(slots, sequence.num_scheduled + 1))
        return count

    def fill(self, step: Step) -> None:
        plan, caching = step.plan, self._budgets.prefix_caching
        for sequence, start, count in zip(step.sequences, plan.starts, plan.counts, strict=True):
            states, stop = self._states[sequence], start + count - sequence.num_drafts
            held = states.held
            if caching:
                wanted = {position for position in states.planned if start < position <= stop}
                if stop % self._block_size == 0 and sequence.num_pending:
                    wanted.add(stop)
                for position in sorted(wanted, reverse=True):
                    if free := self.pool.allocate([], 1):
                        held[position] = free[0]
            writes = [NO_STATE] * count
            writes[stop - start - 1] = states.own
            for position, slot in held.items():
                if position > start:
                    writes[position - start - 1] = slot
            plan.state_reads.append(held.get(start, states.own) if start else NO_STATE)
            plan.state_writes += writes

    def retire(self, sequence: Sequence) -> None:
        states, computed = self._states[sequence], sequence.num_computed
        for position in sorted(states.held):
            if position <= computed and position % self._block_size == 0 and self._budgets.prefix_caching:
                self._publish(states, position, sequence.block_hashes[position // self._block_size - 1])
            if not computed <= position <= sequence.num_scheduled:  # passed, or a rejected draft's
                self.pool.release([states.held.pop(position)])

    def release(self, sequence: Sequence) -> None:
        states = self._states.pop(sequence)
        self.pool.release([states.own, *states.held.values()])

    def _worth_keeping(self, sequence: Sequence) -> set[int]:
        """Where later prompts are likely to part from this one, rounded down to blocks."""
        positions = [
            len(sequence.tokens) - 1,  # the same prompt, as its other choices have
            sequence.prompt_length - _REPLY_OPENING,  # the next turn, if it words this one's reply otherwise
            sequence.num_known_blocks * self._block_size,  # where this one parted from an earlier one
            *(span.slots[-1] + 1 for span in sequence.request.prompt.spans[-1:]),  # another question on its images
        ]
        return {position - position % self._block_size for position in [*positions, sequence.num_computed]}

    def _publish(self, states: _States, position: int, block_hash: bytes) -> None:
        """Of a reply's snapshots only the latest is kept, for the next turn."""
        self.pool.publish(states.held[position], block_hash)
        if position not in states.planned and block_hash != states.reply_hash:
            if states.reply_hash:
                self.pool.discard(states.reply_hash)
            states.reply_hash = block_hash
