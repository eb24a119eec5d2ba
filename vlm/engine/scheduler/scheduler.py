"""Decides who runs in each step. Prefill, chunked prefill and decode are one case: tokens not yet scheduled."""

import heapq
import sys
import time
from bisect import bisect_left, insort
from dataclasses import dataclass

from vlm.engine.commands import LAST_SAMPLED, Features, NewSequence, Scoring, StepPlan, penalises
from vlm.engine.scheduler.caches import BlockPool, EncoderCache
from vlm.engine.scheduler.sequence import Sequence
from vlm.models.family import PlacedTile
from vlm.prompt import ImageSpan


@dataclass(frozen=True)
class Budgets:
    batch_rows: int
    step_tokens: int
    step_pixels: int
    encoder_rows: int
    blocks: int
    idle_blocks: int
    block_size: int
    prefix_caching: bool
    stages: int = 1
    step_scores: int = sys.maxsize  # prompt tokens whose logprobs are wanted


@dataclass(frozen=True)
class Step:
    plan: StepPlan
    sequences: list[Sequence]  # one for each row of the plan

    @property
    def sampling(self) -> list[Sequence]:
        return [self.sequences[row] for row in self.plan.sampling_rows]


class Scheduler:
    def __init__(self, budgets: Budgets) -> None:
        self._budgets = budgets
        self.pool = BlockPool(budgets.blocks, budgets.idle_blocks)
        self.encodings = EncoderCache(budgets.encoder_rows)
        self.preemptions = 0
        self.prefix_queries = self.prefix_hits = 0  # tokens; a return from preemption is not counted
        self._running: list[Sequence] = []  # in order
        self._waiting: list[Sequence] = []  # a heap, which may hold finished sequences
        self._batch_rows = list(reversed(range(budgets.batch_rows)))

    @property
    def running(self) -> int:
        return len(self._running)

    def add(self, sequence: Sequence) -> None:
        heapq.heappush(self._waiting, sequence)

    def finish(self, sequence: Sequence) -> None:
        """End a sequence wherever it is. Its blocks are freed once no plan in flight uses them."""
        sequence.finished = True
        if sequence.batch_row >= 0:
            self._running.remove(sequence)
            if sequence.plans == 0:
                self._unseat(sequence)

    def schedule(self) -> Step | None:
        budgets = self._budgets
        builder = PlanBuilder(self.encodings, budgets.step_tokens, budgets.step_pixels, budgets.step_scores)
        if self._continue_running(builder):
            self._admit_waiting(builder)
        builder.finish()
        return Step(builder.plan, builder.sequences) if builder.sequences else None

    def retire(self, step: Step, token_ids: list[int]) -> None:
        """Record the oldest plan in flight as done, with the tokens that it sampled."""
        for sequence, token_id in zip(step.sampling, token_ids, strict=True):
            sequence.awaited -= 1
            if not sequence.finished:
                sequence.tokens.append(token_id)
        block_size = self._budgets.block_size
        for sequence, count in zip(step.sequences, step.plan.counts, strict=True):
            sequence.computed += count
            sequence.plans -= 1
            if sequence.finished:
                if sequence.plans == 0:
                    self._unseat(sequence)
            elif sequence.computed // block_size > sequence.published and self._budgets.prefix_caching:
                sequence.hash_blocks(block_size)
                for index in range(sequence.published, sequence.computed // block_size):
                    self.pool.publish(sequence.blocks[index], sequence.hashes[index])
                sequence.published = sequence.computed // block_size

    def _continue_running(self, builder: "PlanBuilder") -> bool:
        """Whether the pool had room for them all."""
        running, block_size, preemptions = self._running, self._budgets.block_size, self.preemptions
        # Each pipeline stage works on a different plan, so the decoding sequences are spread over that many.
        pipelined, decodes_left = self._budgets.stages > 1, -(-len(running) // self._budgets.stages)
        # Preemption shortens the list from its end while it is walked.
        for index, sequence in enumerate(running):
            if builder.tokens_left == 0:
                break
            if len(sequence.tokens) + sequence.awaited >= sequence.max_length:
                continue
            if pipelined and sequence.scheduled >= len(sequence.tokens) - 1:
                # The first stage cannot know what the last has sampled until the driver does.
                if sequence.awaited or decodes_left == 0:
                    continue
                decodes_left -= 1
            if sequence.scheduled == len(sequence.blocks) * block_size and not self._grow(sequence):
                return False
            # A long prompt leaves a token for each sequence behind it, so that their streams keep moving.
            spare = builder.tokens_left - (len(running) - index - 1)
            builder.add(sequence, spare if spare > 1 else 1)
        return self.preemptions == preemptions

    def _grow(self, sequence: Sequence) -> bool:
        """Find one more block, by preempting the last in order if need be."""
        while (block := self.pool.take([], 1)) is None:
            if self._running[-1].plans:
                return False  # it is not scheduled again, so it will soon have none
            victim = self._running.pop()
            self._unseat(victim)
            self.add(victim)
            self.preemptions += 1
            if victim is sequence:
                return False
        sequence.blocks += block
        return True

    def _admit_waiting(self, builder: "PlanBuilder") -> None:
        if not (self._waiting and self._batch_rows):
            return
        coming = {other.hashes[other.published] for other in self._running if other.published < len(other.hashes)}
        deferred: list[Sequence] = []
        while self._waiting and self._batch_rows and builder.tokens_left and len(deferred) < self._budgets.batch_rows:
            sequence = heapq.heappop(self._waiting)
            if sequence.finished:
                continue
            found, wanted = self._cached_prefix(sequence)
            if wanted in coming:
                # Another sequence is about to compute this one's next block: wait, and share it.
                deferred.append(sequence)
            elif self._seat(sequence, found):
                builder.add(sequence, builder.tokens_left)
                if wanted:
                    coming.add(wanted)
            else:
                deferred.append(sequence)
                break
        for sequence in deferred:
            self.add(sequence)

    def _cached_prefix(self, sequence: Sequence) -> tuple[list[int], bytes | None]:
        """The blocks that it can reuse, and the hash of the next one that it could."""
        if not self._budgets.prefix_caching or sequence.scores_prompt:
            return [], None
        sequence.hash_blocks(self._budgets.block_size)
        # The last token always runs, for its logits.
        reusable = sequence.hashes[: (len(sequence.tokens) - 1) // self._budgets.block_size]
        found = self.pool.find(reusable)
        return found, reusable[len(found)] if len(found) < len(reusable) else None

    def _seat(self, sequence: Sequence, found: list[int]) -> bool:
        """Reserve blocks for every known token, so that a prefill once begun needs no one else's."""
        block_size = self._budgets.block_size
        blocks = self.pool.take(found, -(-len(sequence.tokens) // block_size) - len(found))
        if blocks is None:
            return False
        sequence.batch_row, sequence.blocks = self._batch_rows.pop(), blocks
        sequence.announced, sequence.published = 0, len(found)
        sequence.scheduled = sequence.computed = len(found) * block_size
        if len(sequence.tokens) == sequence.prompt_length:
            sequence.cached_tokens, sequence.prompt_logprobs = sequence.computed, []
        if sequence.first_seated is None:
            sequence.first_seated = time.monotonic()
            if self._budgets.prefix_caching and not sequence.scores_prompt:
                self.prefix_queries += sequence.prompt_length
                self.prefix_hits += sequence.computed
        insort(self._running, sequence)
        return True

    def _unseat(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        if sequence.held_tile is not None:
            self.encodings.release(sequence.held_tile)
        self._batch_rows.append(sequence.batch_row)
        sequence.batch_row, sequence.blocks, sequence.held_tile = -1, [], None


class PlanBuilder:
    def __init__(self, encodings: EncoderCache, tokens: int, pixels: int, scores: int) -> None:
        self.plan = StepPlan()
        self.sequences: list[Sequence] = []  # one for each row
        self.tokens_left = tokens
        self._pixels_left, self._scores_left = pixels, scores
        self._encoder_closed = False
        self._encodings = encodings
        self._in_use: list[bytes] = []

    def add(self, sequence: Sequence, most: int) -> None:
        """Schedule up to `most` of a seated sequence's next tokens. It may be none, if a budget is spent."""
        plan, start = self.plan, sequence.scheduled
        known = len(sequence.tokens) + sequence.awaited
        stop = known if known - start <= most else start + most
        if start < sequence.prompt_length:
            top = sequence.request.params.prompt_logprobs if sequence.scores_prompt else None
            if top is not None:
                stop = min(stop, start + self._scores_left)
            if stop == start or (stop := self._add_images(sequence, start, stop)) == start:
                return
            if top is not None:
                self._scores_left -= stop - start
                successors = sequence.tokens[start + 1 : stop + 1]
                plan.scorings.append(Scoring(len(plan.batch_rows), len(plan.token_ids), successors, top))
        if sequence.announced < len(sequence.blocks):
            self._announce(sequence)
        plan.token_ids += [LAST_SAMPLED] if sequence.awaited else sequence.tokens[start:stop]
        if stop == known:
            plan.sampling_rows.append(len(plan.batch_rows))
            sequence.awaited += 1
        plan.batch_rows.append(sequence.batch_row)
        plan.starts.append(start)
        plan.counts.append(stop - start)
        self.sequences.append(sequence)
        self.tokens_left -= stop - start
        sequence.scheduled = stop
        sequence.plans += 1

    def finish(self) -> None:
        """Workers take plans in order, so a later plan may evict what this one reads."""
        for key in self._in_use:
            self._encodings.release(key)

    def _announce(self, sequence: Sequence) -> None:
        if sequence.announced == 0:
            params = sequence.request.params
            history = list(sequence.tokens) if penalises(params) else []
            spans = sequence.request.prompt.spans
            tiles = [PlacedTile(span.slots[0], span.tile.width, span.tile.height) for span in spans]
            self.plan.new_sequences.append(
                NewSequence(
                    sequence.batch_row, params, sequence.seed, sequence.choice, sequence.prompt_length, history, tiles
                )
            )
        self.plan.new_blocks.append((sequence.batch_row, sequence.announced, sequence.blocks[sequence.announced :]))
        sequence.announced = len(sequence.blocks)

    def _add_images(self, sequence: Sequence, start: int, stop: int) -> int:
        """Supply the slots in [start, stop), and return where the first tile that must wait cuts the chunk."""
        for span in sequence.spans_between(start, stop):
            key = span.tile.key
            if key not in self._encodings and not self._encode(span):
                return max(start, span.slots[0])
            if sequence.held_tile is None:
                self._encodings.acquire(key)
            first, last = bisect_left(span.slots, start), bisect_left(span.slots, stop)
            if last > first:
                offset = len(self.plan.token_ids) - start
                self.plan.features.append(Features(key, first, [slot + offset for slot in span.slots[first:last]]))
            if last == len(span.slots):
                self._in_use.append(key)
            sequence.held_tile = key if last < len(span.slots) else None
        return stop

    def _encode(self, span: ImageSpan) -> bool:
        tile, rows = span.tile, len(span.slots)
        pixels = tile.width * tile.height
        # A step's first tile always fits the budget, or a large one would wait for ever.
        over_budget = bool(self.plan.encode) and pixels > self._pixels_left
        if self._encoder_closed or over_budget or not self._encodings.has_room(rows):
            self._encoder_closed = True  # later sequences may not overtake this one
            return False
        self._pixels_left -= pixels
        self.plan.evict += self._encodings.add(tile.key, rows)
        self.plan.encode.append(tile)
        return True
