"""A decode step on the native kernels, replayed from a recording.

A step's weights flush the processor's caches, after which a torch or NumPy call of a few microseconds takes fifty. So
this path makes as few different calls as it can.
"""

import torch
from torch import Tensor

from vlm.engine.commands import LAST_SAMPLED, NO_STATE, StepPlan
from vlm.engine.worker.inputs import DecodeInputs, blank_batches, first_rows
from vlm.kernels import Kernels, Rotation, StateBatch
from vlm.text.decoder import Decoder, Hidden
from vlm.text.state import Cache

_ANGLES_AHEAD = 256  # positions


class NativeDecode:
    """Rows of a sequence's last token and its drafts, on one stage."""

    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        caches: list[Cache],
        block_size: int,
        table_shape: tuple[int, int],
        last_sampled: Tensor,
        *,
        alone: bool,
    ) -> None:
        """A rank that is `alone` needs no collective to embed tokens or to make logits, so those are recorded too."""
        self._decoder, self._alone = decoder, alone
        self._angles = _AngleTable(decoder, table_shape[0])
        self._step = step = _RecordedStep(decoder, caches, table_shape, self._angles.rotations, alone)
        self._replay = kernels.capture(step, table_shape[0])
        self._token_ids, self._last_sampled = step.token_ids.numpy().data, last_sampled.numpy().data
        paged, states = step.batches.paged, step.batches.states
        self._query_starts, self._lengths = paged.query_starts.numpy().data, paged.context_lengths.numpy().data
        self._pools = [(batch.slots.numpy().data, batch.block_tables.numpy()) for batch in step.batches.all_paged]
        self._states = _StateBuffers(states) if states else None
        self._block_size = block_size

    def __call__(self, inputs: DecodeInputs, hidden: Hidden | None) -> Tensor | None:
        """The last stage gives `logits`, and the others `output_rows`. `hidden` is from the stage before."""
        tokens, step, decoder = self._fill(inputs), self._step, self._decoder
        if self._alone:
            return self._replay(tokens)
        hidden = hidden or decoder.embed(step.token_ids[:tokens])
        step.hidden.fill(hidden)
        output = self._replay(tokens)
        return decoder.logits(output) if decoder.norm else decoder.output_rows(output, hidden)

    def remember(self, inputs: DecodeInputs, tokens: list[int]) -> None:
        """Keep the sampled tokens for a next step that says LAST_SAMPLED."""
        for row, batch_row in enumerate(inputs.plan.batch_rows):
            self._last_sampled[batch_row] = tokens[self._query_starts[row]]

    def _fill(self, inputs: DecodeInputs) -> int:
        """Write the step's inputs where the recording reads them. Returns the number of tokens."""
        plan, block_size, at = inputs.plan, self._block_size, 0
        for (_, tables), new in zip(self._pools, inputs.new_tables, strict=False):
            tables[: new.shape[0], : new.shape[1]] = new
        pools = [(slots, tables.data) for slots, tables in self._pools]
        for row, (batch_row, start, count) in enumerate(zip(plan.batch_rows, plan.starts, plan.counts, strict=True)):
            self._angles.fill(at, start + inputs.offsets.get(batch_row, 0), count)
            for index in range(start, start + count):
                token = plan.token_ids[at]
                self._token_ids[at] = self._last_sampled[batch_row] if token == LAST_SAMPLED else token
                for slots, blocks in pools:
                    slots[at] = blocks[row, index // block_size] * block_size + index % block_size
                at += 1
            self._lengths[row], self._query_starts[row + 1] = start + count, at
        # A recording has as many sequences as tokens. Those that drafts leave over are empty.
        for row in range(len(plan.counts), at):
            self._lengths[row], self._query_starts[row + 1] = 0, at
        if self._states:
            self._states.fill(plan, self._query_starts)
        return at


class _StateBuffers:
    def __init__(self, batch: StateBatch) -> None:
        parts = batch.query_starts, batch.read_slots, batch.write_slots
        self._starts, self._reads, self._writes = (part.numpy().data for part in parts)

    def fill(self, plan: StepPlan, query_starts: memoryview) -> None:
        reads = plan.state_reads
        for index, slot in enumerate(plan.state_writes):
            self._writes[index], self._starts[index + 1] = slot, query_starts[index + 1]
            self._reads[index] = reads[index] if index < len(reads) else NO_STATE


class _RecordedStep:
    """The decoder over buffers that never move. It is apart from its recording's owner, or the two would be a cycle."""

    def __init__(
        self,
        decoder: Decoder,
        caches: list[Cache],
        table_shape: tuple[int, int],
        rotations: list[list[Tensor]],
        whole: bool,
    ) -> None:
        self._decoder, self._caches, self._rotations, self._whole = decoder, caches, rotations, whole
        rows = table_shape[0]
        self.token_ids = torch.zeros(rows, dtype=torch.int64, device="cpu")
        self.hidden = decoder.blank_hidden(rows)
        self.batches = blank_batches(decoder, table_shape, torch.device("cpu"))

    def __call__(self, rows: int) -> Tensor:
        decoder = self._decoder
        hidden = decoder.embed(self.token_ids[:rows]) if self._whole else self.hidden.first(rows)
        rotations = [Rotation(*(part[:rows] for part in parts)) for parts in self._rotations]
        output = decoder(hidden, rotations, self._caches, first_rows(self.batches, rows))
        logits = decoder.logits(output) if self._whole else None
        return output if logits is None else logits


class _AngleTable:
    """The rotary angles of each position that has been reached, to be copied into a step's buffers."""

    def __init__(self, decoder: Decoder, rows: int) -> None:
        self._decoder, self._positions = decoder, 0
        self.rotations = self._compute(0, rows)  # the buffers: the parts of each of the decoder's rotations
        # For each part: its buffer, the bytes of one row, and its table.
        self._parts = [
            (part.numpy().data.cast("B"), part[0].nbytes, bytearray()) for parts in self.rotations for part in parts
        ]

    def fill(self, row: int, position: int, count: int) -> None:
        """Put the angles of `count` adjacent positions in the buffers, from `row` on."""
        if position + count > self._positions:
            first, self._positions = self._positions, position + count + _ANGLES_AHEAD
            more = (part for parts in self._compute(first, self._positions) for part in parts)
            for (_, _, table), part in zip(self._parts, more, strict=True):
                table += part.numpy().data
        for buffer, size, table in self._parts:
            buffer[row * size : (row + count) * size] = table[position * size : (position + count) * size]

    def _compute(self, first: int, stop: int) -> list[list[Tensor]]:
        rotations = self._decoder.rotations(torch.arange(first, stop, device="cpu"))
        return [[part for part in (each.cos, each.sin, each.query_gain) if part is not None] for each in rotations]
