"""A decode step on the native kernels, replayed from a recording.

A step's weights flush the processor's caches, after which a torch or NumPy call of a few microseconds takes fifty. So
this path makes as few different calls as it can.
"""

import torch
from torch import Tensor

from vlm.engine.commands import LAST_SAMPLED
from vlm.engine.worker.inputs import DecodeInputs, blank_batch, first_rows
from vlm.kernels import Kernels, KVCache, Rotation
from vlm.text.decoder import Decoder

_ANGLES_AHEAD = 256  # positions


class NativeDecode:
    """Rows of a sequence's last token and its drafts, on one stage."""

    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        caches: list[KVCache],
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
        self._slots, self._query_starts = step.batch.slots.numpy().data, step.batch.query_starts.numpy().data
        self._lengths, self._tables = step.batch.context_lengths.numpy().data, step.batch.block_tables.numpy()
        self._block_size = caches[0].block_size

    def __call__(self, inputs: DecodeInputs, hidden: Tensor | None) -> Tensor | None:
        """The last stage gives `head.logits`, and the others hidden states. `hidden` is from the stage before."""
        tokens, step = self._fill(inputs), self._step
        if self._alone:
            return self._replay(tokens)
        step.embeddings[:tokens] = self._decoder.embedding.embed(step.token_ids[:tokens]) if hidden is None else hidden
        hidden = self._replay(tokens)
        return self._decoder.head.logits(hidden) if self._decoder.norm else hidden

    def remember(self, inputs: DecodeInputs, tokens: list[int]) -> None:
        """Keep the sampled tokens for a next step that says LAST_SAMPLED."""
        for row, batch_row in enumerate(inputs.plan.batch_rows):
            self._last_sampled[batch_row] = tokens[self._query_starts[row]]

    def _fill(self, inputs: DecodeInputs) -> int:
        """Write the step's inputs where the recording reads them. Returns the number of tokens."""
        plan, block_size, at = inputs.plan, self._block_size, 0
        if inputs.new_tables is not None:
            rows, blocks = inputs.new_tables.shape
            self._tables[:rows, :blocks] = inputs.new_tables
        tables, rows_of_plan = self._tables.data, zip(plan.batch_rows, plan.starts, plan.counts, strict=True)
        for row, (batch_row, start, count) in enumerate(rows_of_plan):
            self._angles.fill(at, start + inputs.offsets.get(batch_row, 0), count)
            for index in range(start, start + count):
                token = plan.token_ids[at]
                self._token_ids[at] = self._last_sampled[batch_row] if token == LAST_SAMPLED else token
                self._slots[at] = tables[row, index // block_size] * block_size + index % block_size
                at += 1
            self._lengths[row], self._query_starts[row + 1] = start + count, at
        # A recording has as many sequences as tokens. Those that drafts leave over are empty.
        for row in range(len(plan.counts), at):
            self._lengths[row], self._query_starts[row + 1] = 0, at
        return at


class _RecordedStep:
    """The decoder over buffers that never move. It is apart from its recording's owner, or the two would be a cycle."""

    def __init__(
        self,
        decoder: Decoder,
        caches: list[KVCache],
        table_shape: tuple[int, int],
        rotations: list[list[Tensor]],
        whole: bool,
    ) -> None:
        self._decoder, self._caches, self._rotations, self._whole = decoder, caches, rotations, whole
        rows = table_shape[0]
        self.token_ids = torch.zeros(rows, dtype=torch.int64, device="cpu")
        self.embeddings = torch.empty(rows, decoder.config.width, dtype=torch.float32, device="cpu")
        self.batch = blank_batch(table_shape, torch.device("cpu"))

    def __call__(self, rows: int) -> Tensor:
        decoder = self._decoder
        x = decoder.embedding.embed(self.token_ids[:rows]) if self._whole else self.embeddings[:rows]
        rotations = [Rotation(*(part[:rows] for part in parts)) for parts in self._rotations]
        hidden = decoder(x, rotations, self._caches, first_rows(self.batch, rows))
        logits = decoder.head.logits(hidden) if self._whole else None
        return hidden if logits is None else logits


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
