"""Fills one step's plan, within its budgets."""

from bisect import bisect_left

from vlm.engine.commands import LAST_SAMPLED, Features, Scoring, Seating, StepPlan, penalises
from vlm.engine.scheduler.encoder_cache import EncoderCache
from vlm.engine.scheduler.sequence import Sequence
from vlm.models.family import PlacedTile
from vlm.prompt import ImageSpan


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
                plan.scorings.append(Scoring(len(plan.seats), len(plan.token_ids), successors, top))
        if sequence.announced < len(sequence.blocks):
            self._announce(sequence)
        plan.token_ids += [LAST_SAMPLED] if sequence.awaited else sequence.tokens[start:stop]
        if stop == known:
            plan.sampling_rows.append(len(plan.seats))
            sequence.awaited += 1
        plan.seats.append(sequence.seat)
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
            self.plan.seatings.append(
                Seating(sequence.seat, params, sequence.seed, sequence.choice, sequence.prompt_length, history, tiles)
            )
        self.plan.new_blocks.append((sequence.seat, sequence.announced, sequence.blocks[sequence.announced :]))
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
