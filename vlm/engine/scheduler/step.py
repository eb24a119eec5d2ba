"""One step: the plan that is built for the workers, row by row."""

from bisect import bisect_left
from typing import NamedTuple

from vlm.engine.commands import LAST_SAMPLED, Features, NewSequence, Scoring, StepPlan, has_penalties, repeat_window
from vlm.engine.scheduler.budgets import Budgets
from vlm.engine.scheduler.caches import EncoderCache, PausedPass
from vlm.engine.scheduler.sequence import Sequence
from vlm.models.family import PlacedTile
from vlm.prompt import ImageSpan


class Step(NamedTuple):
    """A plan for the workers, and the sequences behind its rows."""

    plan: StepPlan
    sequences: list[Sequence]  # one for each row of the plan
    sampling: list[Sequence]  # one for each of its `sampling_rows`


class StepBuilder:
    """Fills one step with rows, within its budgets of tokens, pixels and prompt logprobs."""

    def __init__(self, budgets: Budgets, encodings: EncoderCache) -> None:
        self._plan = StepPlan()
        self._sequences: list[Sequence] = []
        self._sampling: list[Sequence] = []
        self.tokens_left = budgets.step_tokens
        self._pixels_left, self._scores_left = budgets.step_pixels, budgets.step_scores
        self._budgets, self._encodings = budgets, encodings
        self._encoder_full = False
        self._whole_images, self._over_budget = budgets.bidirectional_tokens > 0, False
        self._finished_tiles: list[bytes] = []  # those whose last slot is in this step

    def add(self, sequence: Sequence, limit: int) -> None:
        """Add a row with up to `limit` of a running sequence's next tokens, or no row if a budget is spent."""
        plan, start = self._plan, sequence.num_scheduled
        count = len(sequence.tokens) + sequence.num_pending - start
        if count > limit:
            count = limit
        if start < sequence.prompt_length:
            if (count := self._add_prompt_chunk(sequence, start, count)) == 0:
                return
            self.tokens_left += max(0, count - limit)  # a whole image takes no tokens from the sequences behind it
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

    def add_decodes(self, sequences: list[Sequence]) -> None:
        """As `add`, but cheaper, for sequences that are past their prompts and have one token to schedule."""
        plan, first = self._plan, len(self._sequences)
        plan.batch_rows += [sequence.batch_row for sequence in sequences]
        plan.starts += [sequence.num_scheduled for sequence in sequences]
        plan.counts += [1] * len(sequences)
        plan.token_ids += [LAST_SAMPLED if sequence.num_pending else sequence.tokens[-1] for sequence in sequences]
        plan.sampling_rows += range(first, first + len(sequences))
        for sequence in sequences:
            if sequence.num_sent_blocks < len(sequence.blocks):
                self._add_blocks(sequence)
        Sequence.schedule_decodes(sequences)
        self._sequences += sequences
        self._sampling += sequences
        self.tokens_left -= len(sequences)

    @property
    def decoding(self) -> list[Sequence]:
        """The step's sequences if it has just the last token of each, and else none."""
        return self._sampling if self._plan.decodes else []

    def add_drafts(self, drafts: dict[int, list[int]]) -> None:
        """Extend some rows of a step that is `decoding`. Their sequences must have the blocks."""
        plan = self._plan
        plan.drafts = drafts
        for row in sorted(drafts, reverse=True):
            sequence, draft = self._sequences[row], drafts[row]
            if sequence.num_sent_blocks < len(sequence.blocks):
                self._add_blocks(sequence)
            sequence.schedule_drafts(len(draft))
            plan.token_ids[row + 1 : row + 1] = draft
            plan.counts[row] += len(draft)

    def build(self, running: list[Sequence]) -> Step | None:
        plan, encodings = self._plan, self._encodings
        # Workers take plans in order, so a later plan may evict what this one reads.
        for key in self._finished_tiles:
            encodings.release(key)
        plan.evict += encodings.drop_unwanted_pass()
        # A stream whose token is still in flight would wait for these layers, and then for those of its own step.
        if (paused := encodings.paused) and (plan.encode or self._sequences or not any(s.num_pending for s in running)):
            plan.resume = not plan.encode
            paused.layers_left -= paused.step_layers
            if paused.layers_left > 0:
                plan.pause_after = paused.step_layers
            else:
                encodings.paused = None
        return Step(plan, self._sequences, self._sampling) if self._sequences or plan.encodes or plan.evict else None

    def _add_blocks(self, sequence: Sequence) -> None:
        """Tell the workers of the sequence's new blocks, and of the sequence itself if it has just been admitted."""
        batch_row, (first, blocks) = sequence.batch_row, sequence.take_unsent_blocks()
        if first == 0:
            params, spans = sequence.request.params, sequence.request.prompt.spans
            history = list(sequence.tokens) if has_penalties(params) else []
            tiles = [PlacedTile(span.slots[0], span.tile.width, span.tile.height, span.tile.time) for span in spans]
            new = NewSequence(batch_row, params, sequence.seed, sequence.choice, sequence.prompt_length, history, tiles)
            if window := repeat_window(params):
                slots = {slot for span in spans for slot in span.slots}
                new.recent = [token for index, token in enumerate(history) if index not in slots][-window:]
            self._plan.new_sequences.append(new)
        self._plan.new_blocks.append((batch_row, first, blocks))

    def _add_prompt_chunk(self, sequence: Sequence, start: int, count: int) -> int:
        """Add the images and the prompt logprobs of up to `count` tokens. Returns how many the budgets allow."""
        if self._encodings.is_unfinished(sequence.held_tile):
            return 0
        top = sequence.request.params.prompt_logprobs if sequence.needs_prompt_logprobs else None
        if top is not None:
            count = max(0, min(count, self._scores_left))
        allowed = count
        if count and self._whole_images:
            count = self._outside_image(sequence, start, start + count) - start
        if count:
            count = self._add_images(sequence, start, start + count) - start
        self._over_budget |= count > allowed  # not by an image that must wait, or it would block the one it waits for
        if count and top is not None:
            plan, next_tokens = self._plan, sequence.tokens[start + 1 : start + count + 1]
            plan.scorings.append(Scoring(len(plan.batch_rows), len(plan.token_ids), next_tokens, top))
            self._scores_left -= count
        return count

    def _outside_image(self, sequence: Sequence, start: int, stop: int) -> int:
        """Move a chunk's end to before the image that it would split, or past it if the chunk starts with that image.

        So one image in a step may pass the budget. Otherwise it might never fit.
        """
        span = sequence.span_around(stop)
        if span is None:
            return stop
        if span.slots[0] > start or self._over_budget:
            return span.slots[0]
        return span.slots[-1] + 1

    def _add_images(self, sequence: Sequence, start: int, stop: int) -> int:
        """Add features for the image slots in [start, stop). Returns `stop`, or less if a tile must wait."""
        for index, span in enumerate(sequence.spans_between(start, stop)):
            key = span.tile.key
            if key not in self._encodings and not self._add_tile(span):
                return max(start, span.slots[0])
            if sequence.held_tile is None:
                self._encodings.acquire(key)
            if self._encodings.is_unfinished(key):
                sequence.held_tile = key
                return span.slots[0] if index else start  # text alone is not worth a pass over the decoder's weights
            first, last = bisect_left(span.slots, start), bisect_left(span.slots, stop)
            if last > first:
                offset = len(self._plan.token_ids) - start
                self._plan.features.append(Features(key, first, [slot + offset for slot in span.slots[first:last]]))
            if last == len(span.slots):
                self._finished_tiles.append(key)
            sequence.held_tile = key if last < len(span.slots) else None
        return stop

    def _add_tile(self, span: ImageSpan) -> bool:
        """Have this step encode the span's tile, or begin to. False if the tower or the encoder cache is full."""
        tile, rows, encodings = span.tile, len(span.slots), self._encodings
        pixels = tile.width * tile.height
        step_layers, layers = self._budgets.step_layers(pixels), self._budgets.tower_layers
        pauses = step_layers < layers
        # A step's first tile always starts, or a large one would wait for ever. One that pauses has the tower alone.
        busy = encodings.paused or (self._plan.encode and (pauses or pixels > self._pixels_left))
        if self._encoder_full or busy or not encodings.has_room(rows):
            self._encoder_full = True  # later sequences may not overtake this one
            return False
        self._pixels_left -= pixels
        self._plan.evict += encodings.add(tile.key, rows)
        self._plan.encode.append(tile)
        if pauses:
            encodings.paused = PausedPass(tile.key, layers, step_layers)
        return True
