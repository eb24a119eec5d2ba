"""Decides which sequences run in each step. Prefill and decode are one case: tokens that are not yet scheduled."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from vlm.engine.scheduler.budgets import Budgets
from vlm.engine.scheduler.caches import BlockPool, EncoderCache
from vlm.engine.scheduler.hybrid import hybrid_caches
from vlm.engine.scheduler.sequence import Sequence
from vlm.engine.scheduler.step import Step, StepBuilder

_SETTING_COST = 8  # in tokens: each rank decodes and checks every id of a new sequence's `logit_bias` and stops
# From a decode step's sequences and the tokens that it has left, to drafts by index in that list.
Propose = Callable[[list[Sequence], int], dict[int, list[int]]]


class Prefix(NamedTuple):
    """What the caches have of a waiting sequence."""

    blocks: list[int]  # the cached blocks that it can start after
    known: int  # how many it could start after, if no hybrid cache had missed
    awaited: list[bytes]  # hashes of blocks that would lengthen its hit, once another has computed them


class Scheduler:
    """Each step that `schedule` gives must come back to `retire`, in order. Several may be in flight."""

    def __init__(self, budgets: Budgets, propose: Propose | None = None) -> None:
        self._budgets, self._propose = budgets, propose
        self.pool = BlockPool(budgets.blocks, budgets.idle_blocks)
        self._hybrid = hybrid_caches(budgets)
        self.encodings = EncoderCache(budgets.encoder_rows)
        self.preemptions = 0
        self.prefix_queries = self.prefix_hits = 0  # tokens; a return from preemption is not counted
        self._running: list[Sequence] = []  # sorted by priority, then arrival
        self._waiting: list[Sequence] = []  # a heap in that order, which may hold finished sequences
        self._finished_waiting = 0  # at most this many of those
        self._admissions_left = 0  # of this step's budget
        self._free_batch_rows = list(reversed(range(budgets.batch_rows)))

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def usage(self) -> float:
        """The share of the fullest pool that is in use."""
        usage = 1 - self.pool.free / self.pool.size
        for cache in self._hybrid:
            usage = max(usage, 1 - cache.pool.free / cache.pool.size)
        return usage

    def add(self, sequence: Sequence) -> None:
        heapq.heappush(self._waiting, sequence)

    def schedule(self) -> Step | None:
        """The next step, or None if no sequence can run before a step in flight retires."""
        self._admissions_left = self._budgets.step_admissions
        if self._waiting and not self._admit_urgent():
            return None
        builder, preemptions = StepBuilder(self._budgets, self.encodings), self.preemptions
        if self._schedule_running(builder):
            self._schedule_waiting(builder)
            if self._propose and (sequences := builder.decoding):
                self._schedule_drafts(builder, self._propose(sequences, builder.tokens_left))
        if step := builder.build(self._running):
            for cache in self._hybrid:
                cache.fill(step)
        elif self.preemptions > preemptions:
            return self.schedule()  # a victim may have held the tile that kept the others waiting
        return step

    def retire(self, step: Step, sampled: list[list[int]]) -> None:
        """Record the end of the oldest step in flight. `sampled` has the new tokens of each of `step.sampling`."""
        tokens_by_row = sampled
        if len(sampled) < len(step.sequences):  # some rows are chunks that stop short of their prompt's end
            tokens_by_row = [[] for _ in step.sequences]
            for row, tokens in zip(step.plan.sampling_rows, sampled, strict=True):
                tokens_by_row[row] = tokens
        if step.plan.decodes and not step.plan.drafts:
            Sequence.commit_decodes(step.sequences, sampled)
        else:
            for sequence, count, tokens in zip(step.sequences, step.plan.counts, tokens_by_row, strict=True):
                sequence.commit(count, tokens)
        block_size, caching = self._budgets.block_size, self._budgets.prefix_caching
        for sequence in step.sequences:
            if sequence.finished:
                if sequence.steps_in_flight == 0:
                    self._release(sequence)
            elif caching and sequence.num_computed // block_size > sequence.num_published_blocks:
                for block, block_hash in sequence.take_unpublished_blocks(block_size):
                    self.pool.publish(block, block_hash)
        for cache in self._hybrid:
            for sequence in step.sequences:
                if not sequence.finished:
                    cache.retire(sequence)

    def finish(self, sequence: Sequence) -> None:
        """End a running or waiting sequence. Its blocks are freed once no step in flight uses them."""
        sequence.finished = True
        if sequence.batch_row >= 0:
            self._running.remove(sequence)
            self._release_tile(sequence)  # at once, as there may be no later step to end its pass
            if sequence.steps_in_flight == 0:
                self._release(sequence)
            return
        # Behind a full batch the heap is never popped, and would keep the pixels of every abandoned request.
        self._finished_waiting += 1
        if 2 * self._finished_waiting > len(self._waiting):
            self._waiting = [other for other in self._waiting if not other.finished]
            heapq.heapify(self._waiting)
            self._finished_waiting = 0

    def _admit_urgent(self) -> bool:
        """Admit the waiting sequences that outrank a running one by priority, preempting for them if need be.

        A victim's place is taken at once, so it cannot come back only to be preempted again. False if a victim's step
        must retire first.
        """
        waiting, running = self._waiting, self._running
        while waiting and running and waiting[0].priority < running[-1].priority and self._admissions_left > 0:
            sequence = waiting[0]
            if sequence.finished:
                heapq.heappop(waiting)
                continue
            ahead = running[: bisect_left(running, sequence)]
            busy = sum(len(other.tokens) + other.num_pending - other.num_scheduled for other in ahead)
            if busy >= self._budgets.step_tokens or sequence.waits_for_scorer:
                break  # it could not run in this step
            prefix = self._cached_prefix(sequence)
            if not self._being_computed().isdisjoint(prefix.awaited):
                break
            new = self._blocks_for(sequence) - len(prefix.blocks)
            victims = [other for other in running if other.priority > sequence.priority]
            if self.pool.shortfall(prefix.blocks, new) > sum(len(victim.blocks) for victim in victims):
                break  # preempting would be in vain
            while not (self._free_batch_rows and self._admit(sequence, prefix)):
                if not victims:  # they shared their blocks with others
                    return True
                if victims.pop().steps_in_flight:
                    return False
                self._preempt_last()
            heapq.heappop(waiting)  # still the first, as it outranks its victims
        return True

    def _preempt_last(self) -> None:
        victim = self._running.pop()
        self._release(victim)
        self.add(victim)
        self.preemptions += 1

    def _schedule_running(self, builder: StepBuilder) -> bool:
        """Schedule the running sequences. False if KV blocks ran out."""
        running, block_size, preemptions = self._running, self._budgets.block_size, self.preemptions
        # Each pipeline stage works on a different step, so the decoding sequences are spread over that many.
        pipelined, decodes_left = self._budgets.stages > 1, -(-len(running) // self._budgets.stages)
        done = 0 if pipelined else self._schedule_first_decodes(builder)
        # Preemption shortens the list from its end while it is walked.
        for seen, sequence in enumerate(islice(running, done, None), done + 1):
            if builder.tokens_left == 0:
                break
            if len(sequence.tokens) + sequence.num_pending >= sequence.max_length:
                continue  # its last token is in flight
            if sequence.num_drafts:
                continue  # its next position depends on how many are accepted
            if pipelined and sequence.num_scheduled >= len(sequence.tokens) - 1:
                # The first stage cannot know what the last has sampled until the driver does.
                if sequence.num_pending or decodes_left == 0:
                    continue
                decodes_left -= 1
            if sequence.num_scheduled == len(sequence.blocks) * block_size and not self._append_block(sequence):
                return False
            # A long prompt leaves a token for each sequence behind it, so that their streams keep moving.
            limit = builder.tokens_left - (len(running) - seen)
            if limit < 1:
                limit = 1
            if self._hybrid and not self._extend_hybrid(sequence, limit):
                return False
            builder.add(sequence, limit)
        return self.preemptions == preemptions

    def _schedule_first_decodes(self, builder: StepBuilder) -> int:
        """Schedule together the first running sequences that only decode, as most do. Returns where to go on."""
        first, block_size, hybrid = self._running[: builder.tokens_left], self._budgets.block_size, self._hybrid
        decoding = []
        for sequence in first:
            length, position = len(sequence.tokens) + sequence.num_pending, sequence.num_scheduled
            if length >= sequence.max_length or sequence.num_drafts:
                continue
            if position != length - 1 or position < sequence.prompt_length:
                break
            if position == len(sequence.blocks) * block_size:
                if (block := self.pool.allocate_one()) is None:
                    break
                sequence.blocks.append(block)
            if hybrid and not self._hybrid_has_room(sequence):
                break
            decoding.append(sequence)
        builder.add_decodes(decoding)
        return bisect_left(first, decoding[-1]) + 1 if decoding else 0

    def _hybrid_has_room(self, sequence: Sequence) -> bool:
        return all(cache.extend(sequence, 1) for cache in self._hybrid)

    def _append_block(self, sequence: Sequence) -> bool:
        """Give the sequence one more block, preempting if need be. False if it must wait."""
        while (block := self.pool.allocate_one()) is None:
            if not self._preempt_for(sequence):
                return False
        sequence.blocks.append(block)
        return True

    def _extend_hybrid(self, sequence: Sequence, limit: int) -> bool:
        """The same in the hybrid caches, where the sequence's own steps give blocks back as they retire."""
        for cache in self._hybrid:
            while not cache.extend(sequence, limit):
                if sequence.steps_in_flight or not self._preempt_for(sequence):
                    return False
        return True

    def _preempt_for(self, sequence: Sequence) -> bool:
        """Preempt the last running sequence. False if that is this one, or cannot be preempted yet."""
        victim = self._running[-1]
        if victim.steps_in_flight:
            return False  # retry when the victim's step retires; scheduling stops here, so it gets no other
        self._preempt_last()
        return victim is not sequence

    def _schedule_drafts(self, builder: StepBuilder, drafts: dict[int, list[int]]) -> None:
        """Add the drafts that have blocks or can get free ones, without preempting for them."""
        sequences, block_size, fitting = builder.decoding, self._budgets.block_size, {}
        for row, draft in drafts.items():
            sequence = sequences[row]
            missing = -(-(sequence.num_scheduled + len(draft)) // block_size) - len(sequence.blocks)
            # Each running sequence may need a block for its next token.
            if missing > 0 and self.pool.free >= missing + len(self._running) - 1:
                sequence.blocks += self.pool.allocate([], missing) or []
            count = min(len(draft), len(sequence.blocks) * block_size - sequence.num_scheduled)
            for cache in self._hybrid:
                count = cache.fit_drafts(sequence, count)
            if count:
                fitting[row] = draft[:count]
        builder.add_drafts(fitting)

    def _schedule_waiting(self, builder: StepBuilder) -> None:
        """Admit waiting sequences in order, while batch rows, blocks and the step's tokens last."""
        if not (self._waiting and self._free_batch_rows):
            return
        being_computed = self._being_computed()
        deferred: list[Sequence] = []
        most_deferred = self._budgets.batch_rows  # so that a step never walks a long queue of equal prompts
        while self._waiting and self._free_batch_rows and builder.tokens_left and len(deferred) < most_deferred:
            if self._admissions_left <= 0:
                break
            sequence = heapq.heappop(self._waiting)
            if sequence.finished:
                continue
            # A choice that shares its tokens with one that must wait would only find the same again.
            if sequence.waits_for_scorer or (deferred and deferred[-1].tokens is sequence.tokens):
                deferred.append(sequence)
                continue
            prefix = self._cached_prefix(sequence)
            if not being_computed.isdisjoint(prefix.awaited):
                # Another sequence is about to compute this one's next block: wait, and share it.
                deferred.append(sequence)
            elif self._admit(sequence, prefix):
                builder.add(sequence, builder.tokens_left)
                being_computed.update(prefix.awaited)
            else:
                deferred.append(sequence)
                break
        for sequence in deferred:
            self.add(sequence)

    def _being_computed(self) -> set[bytes]:
        """The hash of each running sequence's next block. One that is catching up gives its last known block's."""
        return {
            other.block_hashes[max(other.num_published_blocks, other.num_known_blocks - 1)]
            for other in self._running
            if other.num_published_blocks < len(other.block_hashes)
        }

    def _blocks_for(self, sequence: Sequence) -> int:
        """A sequence is admitted with blocks for all its tokens, so that a prefill never has to preempt."""
        return -(-len(sequence.tokens) // self._budgets.block_size)

    def _cached_prefix(self, sequence: Sequence) -> Prefix:
        if not self._budgets.prefix_caching or sequence.needs_prompt_logprobs:
            return Prefix([], 0, [])
        sequence.hash_blocks(self._budgets.block_size)
        # The last token always runs, for its logits.
        reusable = sequence.block_hashes[: (len(sequence.tokens) - 1) // self._budgets.block_size]
        cached = self.pool.find(reusable)
        hit = known = self._outside_images(sequence, len(cached))
        while (shorter := min((cache.longest_hit(reusable, hit) for cache in self._hybrid), default=hit)) < hit:
            hit = self._outside_images(sequence, shorter)
        awaited = reusable[len(cached) : len(cached) + 1] + ([reusable[known - 1]] if hit < known else [])
        return Prefix(cached[:hit], known, awaited)

    def _outside_images(self, sequence: Sequence, blocks: int) -> int:
        """The most of these blocks that do not end inside an image whose tokens see each other."""
        block_size = self._budgets.block_size
        while self._budgets.bidirectional_tokens and (span := sequence.span_around(blocks * block_size)):
            blocks = span.slots[0] // block_size
        return blocks

    def _admit(self, sequence: Sequence, prefix: Prefix) -> bool:
        """Make a sequence a running one. False if it does not fit in every pool."""
        block_size, params, cached = self._budgets.block_size, sequence.request.params, prefix.blocks
        demands = {cache: cache.demand(sequence, len(cached)) for cache in self._hybrid}
        if any(cache.pool.shortfall(*demand) for cache, demand in demands.items()):
            return False
        blocks = self.pool.allocate(cached, self._blocks_for(sequence) - len(cached))
        if blocks is None:
            return False
        settings = len(params.logit_bias or ()) + len(sequence.stop_token_ids)
        self._admissions_left -= len(sequence.tokens) + _SETTING_COST * settings
        if sequence.first_admitted_at is None and self._budgets.prefix_caching and not sequence.needs_prompt_logprobs:
            self.prefix_queries += sequence.prompt_length
            self.prefix_hits += len(cached) * block_size
        sequence.admit(self._free_batch_rows.pop(), blocks, len(cached), block_size, prefix.known)
        for cache, demand in demands.items():
            cache.admit(sequence, cache.pool.allocate(*demand) or [])
        insort(self._running, sequence)
        return True

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        for cache in self._hybrid:
            cache.release(sequence)
        self._release_tile(sequence)
        self._free_batch_rows.append(sequence.batch_row)
        sequence.release()

    def _release_tile(self, sequence: Sequence) -> None:
        if sequence.held_tile is not None:
            self.encodings.release(sequence.held_tile)
            sequence.held_tile = None
