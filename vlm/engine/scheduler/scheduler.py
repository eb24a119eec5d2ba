"""Decides which sequences run in each step. Prefill and decode are one case: tokens that are not yet scheduled."""

import heapq
from bisect import bisect_left, insort
from dataclasses import dataclass

from vlm.engine.commands import LAST_SAMPLED, Features, NewSequence, Scoring, StepPlan, has_penalties
from vlm.engine.scheduler.budgets import Budgets
from vlm.engine.scheduler.caches import BlockPool, EncoderCache
from vlm.engine.scheduler.sequence import Sequence
from vlm.models.family import PlacedTile
from vlm.prompt import ImageSpan


@dataclass(frozen=True)
class Step:
    """A plan for the workers, and the sequences behind its rows."""

    plan: StepPlan
    sequences: list[Sequence]  # one for each row of the plan
    sampling: list[Sequence]  # one for each of its `sampling_rows`


class Scheduler:
    """Each step that `schedule` gives must come back to `retire`, in order. Several may be in flight."""

    def __init__(self, budgets: Budgets) -> None:
        self._budgets = budgets
        self.pool = BlockPool(budgets.blocks, budgets.idle_blocks)
        self.encodings = EncoderCache(budgets.encoder_rows)
        self.preemptions = 0
        self.prefix_queries = self.prefix_hits = 0  # tokens; a return from preemption is not counted
        self._running: list[Sequence] = []  # sorted by priority, then arrival
        self._waiting: list[Sequence] = []  # a heap in that order, which may hold finished sequences
        self._free_batch_rows = list(reversed(range(budgets.batch_rows)))

    @property
    def num_running(self) -> int:
        return len(self._running)

    def add(self, sequence: Sequence) -> None:
        heapq.heappush(self._waiting, sequence)

    def schedule(self) -> Step | None:
        """The next step, or None if no sequence can run before a step in flight retires."""
        builder = StepBuilder(self._budgets, self.encodings)
        if self._schedule_running(builder):
            self._schedule_waiting(builder)
        return builder.build()

    def retire(self, step: Step, sampled: list[list[int]]) -> None:
        """Record the end of the oldest step in flight. `sampled` has the new tokens of each of `step.sampling`."""
        tokens_by_row = sampled
        if len(sampled) < len(step.sequences):  # some rows are chunks that stop short of their prompt's end
            tokens_by_row = [[] for _ in step.sequences]
            for row, tokens in zip(step.plan.sampling_rows, sampled, strict=True):
                tokens_by_row[row] = tokens
        block_size, caching = self._budgets.block_size, self._budgets.prefix_caching
        for sequence, count, tokens in zip(step.sequences, step.plan.counts, tokens_by_row, strict=True):
            sequence.commit(count, tokens)
            if sequence.finished:
                if sequence.steps_in_flight == 0:
                    self._release(sequence)
            elif caching and sequence.num_computed // block_size > sequence.num_published_blocks:
                for block, block_hash in sequence.take_unpublished_blocks(block_size):
                    self.pool.publish(block, block_hash)

    def finish(self, sequence: Sequence) -> None:
        """End a running or waiting sequence. Its blocks are freed once no step in flight uses them."""
        sequence.finished = True
        if sequence.batch_row >= 0:
            self._running.remove(sequence)
            if sequence.steps_in_flight == 0:
                self._release(sequence)

    def _schedule_running(self, builder: "StepBuilder") -> bool:
        """Schedule the running sequences. False if KV blocks ran out."""
        running, block_size, preemptions = self._running, self._budgets.block_size, self.preemptions
        # Each pipeline stage works on a different step, so the decoding sequences are spread over that many.
        pipelined, decodes_left = self._budgets.stages > 1, -(-len(running) // self._budgets.stages)
        # Preemption shortens the list from its end while it is walked.
        for index, sequence in enumerate(running):
            if builder.tokens_left == 0:
                break
            if len(sequence.tokens) + sequence.num_pending >= sequence.max_length:
                continue  # its last token is in flight
            if pipelined and sequence.num_scheduled >= len(sequence.tokens) - 1:
                # The first stage cannot know what the last has sampled until the driver does.
                if sequence.num_pending or decodes_left == 0:
                    continue
                decodes_left -= 1
            if sequence.num_scheduled == len(sequence.blocks) * block_size and not self._append_block(sequence):
                return False
            # A long prompt leaves a token for each sequence behind it, so that their streams keep moving.
            spare = builder.tokens_left - (len(running) - index - 1)
            builder.add(sequence, spare if spare > 1 else 1)
        return self.preemptions == preemptions

    def _append_block(self, sequence: Sequence) -> bool:
        """Give the sequence one more block, preempting from the end of the running list. False if it must wait."""
        while (block := self.pool.allocate([], 1)) is None:
            victim = self._running[-1]
            if victim.steps_in_flight:
                return False  # retry when the victim's step retires; scheduling stops here, so it gets no other
            self._running.pop()
            self._release(victim)
            self.add(victim)
            self.preemptions += 1
            if victim is sequence:
                return False
        sequence.blocks.extend(block)
        return True

    def _schedule_waiting(self, builder: "StepBuilder") -> None:
        """Admit waiting sequences in order, while batch rows, blocks and the step's tokens last."""
        if not (self._waiting and self._free_batch_rows):
            return
        being_computed = {
            other.block_hashes[other.num_published_blocks]
            for other in self._running
            if other.num_published_blocks < len(other.block_hashes)
        }
        deferred: list[Sequence] = []
        most_deferred = self._budgets.batch_rows  # so that a step never walks a long queue of equal prompts
        while self._waiting and self._free_batch_rows and builder.tokens_left and len(deferred) < most_deferred:
            sequence = heapq.heappop(self._waiting)
            if sequence.finished:
                continue
            cached, next_hash = self._cached_prefix(sequence)
            if next_hash in being_computed:
                # Another sequence is about to compute this one's next block: wait, and share it.
                deferred.append(sequence)
            elif self._admit(sequence, cached):
                builder.add(sequence, builder.tokens_left)
                if next_hash:
                    being_computed.add(next_hash)
            else:
                deferred.append(sequence)
                break
        for sequence in deferred:
            self.add(sequence)

    def _cached_prefix(self, sequence: Sequence) -> tuple[list[int], bytes | None]:
        """The cached blocks that the sequence begins with, and the hash of its first full block that is not cached."""
        if not self._budgets.prefix_caching or sequence.needs_prompt_logprobs:
            return [], None
        sequence.hash_blocks(self._budgets.block_size)
        # The last token always runs, for its logits.
        reusable = sequence.block_hashes[: (len(sequence.tokens) - 1) // self._budgets.block_size]
        cached = self.pool.find(reusable)
        return cached, reusable[len(cached)] if len(cached) < len(reusable) else None

    def _admit(self, sequence: Sequence, cached: list[int]) -> bool:
        """Make a sequence a running one. False if its blocks do not fit."""
        block_size = self._budgets.block_size
        # Blocks for all its tokens at once, so that a prefill never has to preempt.
        blocks = self.pool.allocate(cached, -(-len(sequence.tokens) // block_size) - len(cached))
        if blocks is None:
            return False
        if sequence.first_admitted_at is None and self._budgets.prefix_caching and not sequence.needs_prompt_logprobs:
            self.prefix_queries += sequence.prompt_length
            self.prefix_hits += len(cached) * block_size
        sequence.admit(self._free_batch_rows.pop(), blocks, len(cached), block_size)
        insort(self._running, sequence)
        return True

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        if sequence.held_tile is not None:
            self.encodings.release(sequence.held_tile)
        self._free_batch_rows.append(sequence.batch_row)
        sequence.release()


class StepBuilder:
    """Fills one step with rows, within its budgets of tokens, pixels and prompt logprobs."""

    def __init__(self, budgets: Budgets, encodings: EncoderCache) -> None:
        self._plan = StepPlan()
        self._sequences: list[Sequence] = []
        self._sampling: list[Sequence] = []
        self.tokens_left = budgets.step_tokens
        self._pixels_left, self._scores_left = budgets.step_pixels, budgets.step_scores
        self._encodings = encodings
        self._encoder_full = False
        self._finished_tiles: list[bytes] = []  # those whose last slot is in this step

    def add(self, sequence: Sequence, limit: int) -> None:
        """Add a row with up to `limit` of a running sequence's next tokens, or no row if a budget is spent."""
        plan, start = self._plan, sequence.num_scheduled
        count = len(sequence.tokens) + sequence.num_pending - start
        if count > limit:
            count = limit
        if start < sequence.prompt_length and (count := self._add_prompt_chunk(sequence, start, count)) == 0:
            return
        if sequence.num_sent_blocks < len(sequence.blocks):
            self._add_blocks(sequence)
        if count == 1:
            plan.token_ids.append(LAST_SAMPLED if sequence.num_pending else sequence.tokens[start])
        else:
            plan.token_ids.extend(sequence.tokens[start : start + count])
        if sequence.schedule(count):
            plan.sampling_rows.append(len(plan.batch_rows))
            self._sampling.append(sequence)
        plan.batch_rows.append(sequence.batch_row)
        plan.starts.append(start)
        plan.counts.append(count)
        self._sequences.append(sequence)
        self.tokens_left -= count

    def build(self) -> Step | None:
        # Workers take plans in order, so a later plan may evict what this one reads.
        for key in self._finished_tiles:
            self._encodings.release(key)
        return Step(self._plan, self._sequences, self._sampling) if self._sequences else None

    def _add_blocks(self, sequence: Sequence) -> None:
        """Tell the workers of the sequence's new blocks, and of the sequence itself if it has just been admitted."""
        batch_row, (first, blocks) = sequence.batch_row, sequence.take_unsent_blocks()
        if first == 0:
            params, spans = sequence.request.params, sequence.request.prompt.spans
            history = list(sequence.tokens) if has_penalties(params) else []
            tiles = [PlacedTile(span.slots[0], span.tile.width, span.tile.height) for span in spans]
            self._plan.new_sequences.append(
                NewSequence(batch_row, params, sequence.seed, sequence.choice, sequence.prompt_length, history, tiles)
            )
        self._plan.new_blocks.append((batch_row, first, blocks))

    def _add_prompt_chunk(self, sequence: Sequence, start: int, count: int) -> int:
        """Add the images and the prompt logprobs of up to `count` tokens. Returns how many the budgets allow."""
        top = sequence.request.params.prompt_logprobs if sequence.needs_prompt_logprobs else None
        if top is not None:
            count = min(count, self._scores_left)
        if count:
            count = self._add_images(sequence, start, start + count) - start
        if count and top is not None:
            plan, next_tokens = self._plan, sequence.tokens[start + 1 : start + count + 1]
            plan.scorings.append(Scoring(len(plan.batch_rows), len(plan.token_ids), next_tokens, top))
            self._scores_left -= count
        return count

    def _add_images(self, sequence: Sequence, start: int, stop: int) -> int:
        """Add features for the image slots in [start, stop). Returns `stop`, or less if a tile must wait."""
        for span in sequence.spans_between(start, stop):
            key = span.tile.key
            if key not in self._encodings and not self._add_tile(span):
                return max(start, span.slots[0])
            if sequence.held_tile is None:
                self._encodings.acquire(key)
            first, last = bisect_left(span.slots, start), bisect_left(span.slots, stop)
            if last > first:
                offset = len(self._plan.token_ids) - start
                self._plan.features.append(Features(key, first, [slot + offset for slot in span.slots[first:last]]))
            if last == len(span.slots):
                self._finished_tiles.append(key)
            sequence.held_tile = key if last < len(span.slots) else None
        return stop

    def _add_tile(self, span: ImageSpan) -> bool:
        """Have this step encode the span's tile. False if the pixel budget or the encoder cache is full."""
        tile, rows = span.tile, len(span.slots)
        pixels = tile.width * tile.height
        # A step's first tile always fits the budget, or a large one would wait for ever.
        over_budget = bool(self._plan.encode) and pixels > self._pixels_left
        if self._encoder_full or over_budget or not self._encodings.has_room(rows):
            self._encoder_full = True  # later sequences may not overtake this one
            return False
        self._pixels_left -= pixels
        self._plan.evict += self._encodings.add(tile.key, rows)
        self._plan.encode.append(tile)
        return True
