"""A step's inputs in buffers that never move, padded to one of the few shapes that CUDA graphs are captured for.

Padding is ordinary sequences in a scratch block, which keep no recurrent state. So kernels need not know of it.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from vlm.engine.commands import NO_STATE, Pools
from vlm.engine.worker.inputs import StepInputs, blank_batches, first_rows
from vlm.kernels import Kernels, PagedBatch, StateBatch, graphs
from vlm.kernels.graphs import Shape
from vlm.text.decoder import RECURRENT, WINDOWED, Decoder, Hidden, LayerFeatures
from vlm.text.state import Batches, Cache

Embed = Callable[[Tensor, Tensor], Hidden]  # from token ids and their batch rows
_PAST_THE_END = 2**30  # in place of a token's index, until the shape is known


class CapturedSteps:
    """Decode steps, and steps with a prompt's chunk, in one pool of graph memory."""

    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        caches: list[Cache],
        block_size: int,
        table_shape: tuple[int, int],
        pools: Pools,
        embed: Embed | None,
        step_tokens: int,
    ) -> None:
        """Each pool's scratch block follows its last. Only the first stage has `embed`."""
        self._decoder, self._embeds = decoder, embed is not None
        self._decode_shapes = [Shape(size, size) for size in graphs.buckets(table_shape[0])]
        self._chunk_shapes = graphs.chunk_shapes(step_tokens, table_shape[0] + 1)
        self._decode = PaddedDecode(decoder, kernels, caches, block_size, table_shape, pools, embed)
        self._chunks = PaddedChunks(decoder, kernels, caches, block_size, table_shape[1], pools, self._chunk_shapes[-1])
        step = partial(_run, self._decode, self._chunks)  # not a method: a cycle would keep the caches alive
        self._replay = graphs.capture_shapes(kernels.device, step, self._decode_shapes + self._chunk_shapes)

    def decode(self, step: StepInputs, hidden: Hidden | None, features: LayerFeatures | None) -> Tensor | None:
        """As `Runner`, if each row is one token whose position is on one axis. The first stage embeds it itself."""
        rows = len(step.token_ids)
        plain = rows == len(step.batches.paged.context_lengths) and not features and step.positions.dim() == 1
        if not plain or (hidden is None) != self._embeds:
            return None
        self._decode.fill(step, hidden)
        return self._replay(next(shape for shape in self._decode_shapes if shape.tokens >= rows))[:rows]

    def chunks(self, step: StepInputs, hidden: Hidden, features: LayerFeatures | None) -> Tensor | None:
        """As `Runner`, if a shape holds the step and one more sequence."""
        tokens, sequences, skips = len(step.token_ids), len(step.batches.paged.context_lengths), self._decoder.skips
        shape = next(
            (each for each in self._chunk_shapes if each.tokens >= tokens and each.sequences > sequences), None
        )
        if shape is None or (skips and step.scores):
            return None
        self._chunks.fill(step, hidden, features)
        return self._replay(shape)[: len(step.sampling_tokens) if skips else tokens]


def _run(decode: "PaddedDecode", chunks: "PaddedChunks", shape: Shape) -> Tensor:
    return decode(shape.tokens) if shape.tokens == shape.sequences else chunks(shape)


class PaddedDecode:
    """The embedding, the rotary angles and the layers, with one token in each row. `fill`, then call or replay.

    Each row past those that were filled is a sequence of one token.
    """

    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        caches: list[Cache],
        block_size: int,
        table_shape: tuple[int, int],
        pools: Pools,
        embed: Embed | None,
    ) -> None:
        """Without `embed`, as on a later stage, `fill` gets `hidden`."""
        self._decoder, self._caches, self._embed = decoder, caches, embed
        self._block_size, self._pools = block_size, pools
        self._hidden = decoder.blank_hidden(table_shape[0])
        self._batches = blank_batches(decoder, table_shape, kernels.device)
        slots = self._batches.paged.slots
        self._token_ids, self._batch_rows, self._positions = (torch.zeros_like(slots) for _ in range(3))
        self._filled = table_shape[0]
        self._pad_from(0)

    def fill(self, step: StepInputs, hidden: Hidden | None) -> None:
        rows = len(step.token_ids)
        self._pad_from(rows)
        if hidden is None:
            self._token_ids[:rows] = step.token_ids
            self._batch_rows[:rows] = step.batch_rows
        else:
            self._hidden.fill(hidden)
        self._positions[:rows] = step.positions
        self._batches.paged.context_lengths[:rows] = step.batches.paged.context_lengths
        for buffers, batch in zip(self._batches.all_paged, step.batches.all_paged, strict=True):
            buffers.slots[:rows] = batch.slots
            buffers.block_tables[:rows, : batch.block_tables.shape[1]] = batch.block_tables
        if (states := self._batches.states) and (given := step.batches.states):
            states.query_starts[: rows + 1] = given.query_starts
            states.read_slots[:rows] = given.read_slots
            states.write_slots[:rows] = given.write_slots

    def __call__(self, rows: int) -> Tensor:
        decoder = self._decoder
        hidden = (
            self._embed(self._token_ids[:rows], self._batch_rows[:rows]) if self._embed else self._hidden.first(rows)
        )
        output = decoder(
            hidden, decoder.rotations(self._positions[:rows]), self._caches, first_rows(self._batches, rows)
        )
        return decoder.output_rows(output, hidden)

    def _pad_from(self, rows: int) -> None:
        """A row left as it was would write to a block or a state that may now be another sequence's."""
        if rows < self._filled:
            stale, paged = slice(rows, self._filled), self._batches.paged
            paged.context_lengths[stale].fill_(1)
            for buffers, scratch_block in zip(self._batches.all_paged, self._pools, strict=False):
                buffers.slots[stale].fill_(scratch_block * self._block_size)
                buffers.block_tables[stale, 0].fill_(scratch_block)
            if states := self._batches.states:
                states.query_starts[stale] = paged.query_starts[stale]
                states.read_slots[stale].fill_(NO_STATE)
                states.write_slots[stale].fill_(NO_STATE)
        self._filled = rows


class PaddedChunks:
    """The rotary angles and the layers, for sequences of any lengths. `fill`, then call or replay.

    The tokens past those that were filled are one more sequence, and any after that are empty. The call works out where
    that sequence ends, so one filling suits every shape that holds it.
    """

    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        caches: list[Cache],
        block_size: int,
        table_width: int,
        pools: Pools,
        largest: Shape,
    ) -> None:
        self._decoder, self._caches, self._scratch_blocks = decoder, caches, pools[: 1 + decoder.uses(WINDOWED)]
        (tokens, sequences), table_width = largest, max(table_width, -(-largest.tokens // block_size))
        zeros = partial(torch.zeros, dtype=torch.int32, device=kernels.device)
        self._hidden = decoder.blank_hidden(tokens)
        self._positions = zeros(tokens, max(1, decoder.position_axes), dtype=torch.int64)
        self._features = zeros(tokens, decoder.feature_layers, decoder.config.width, dtype=kernels.activation_dtype)
        self._wanted = zeros(sequences, dtype=torch.int64) if decoder.skips else None
        self._starts, self._lengths = zeros(sequences + 1), zeros(sequences)
        self._last_visible = zeros(tokens) if decoder.config.bidirectional_tokens else None
        offsets = torch.arange(tokens, device=kernels.device) % block_size
        self._scratch_slots = [block * block_size + offsets for block in self._scratch_blocks]
        self._slots = [torch.empty_like(offsets) for _ in self._scratch_blocks]
        self._tables = [zeros(sequences, table_width) for _ in self._scratch_blocks]
        self._states = None
        if decoder.uses(RECURRENT):
            self._states = StateBatch(zeros(sequences + 1), zeros(sequences), zeros(tokens))
        self._pad_from(0, 0, 0)

    def fill(self, step: StepInputs, hidden: Hidden, features: LayerFeatures | None) -> None:
        paged, positions = step.batches.paged, step.positions
        tokens, sequences = len(step.token_ids), len(paged.context_lengths)
        self._pad_from(tokens, sequences, len(step.sampling_tokens))
        self._hidden.fill(hidden)
        self._positions[:tokens] = positions.view(tokens, -1)[:, : self._positions.shape[1]]
        self._starts[: sequences + 1], self._lengths[:sequences] = paged.query_starts, paged.context_lengths
        for slots, tables, batch in zip(self._slots, self._tables, step.batches.all_paged, strict=True):
            slots[:tokens] = batch.slots
            tables[:sequences, : batch.block_tables.shape[1]] = batch.block_tables
        if features:
            self._features[features.token_indices] = features.rows[:, : self._features.shape[1]]
        if self._wanted is not None:
            self._wanted[: len(step.sampling_tokens)] = step.sampling_tokens
        if self._last_visible is not None and paged.last_visible is not None:
            self._last_visible[:tokens] = paged.last_visible
        if (states := self._states) and (given := step.batches.states):
            states.query_starts[: sequences + 1] = given.query_starts
            states.read_slots[:sequences], states.write_slots[:tokens] = given.read_slots, given.write_slots

    def __call__(self, shape: Shape) -> Tensor:
        """If the decoder `skips`, the result begins with the rows of the sampled tokens."""
        decoder, (tokens, sequences) = self._decoder, shape
        hidden, positions = self._hidden.first(tokens), self._positions[:tokens]
        rotations = decoder.rotations(positions if decoder.position_axes else positions[:, 0])
        features = LayerFeatures(None, self._features[:tokens]) if decoder.feature_layers else None
        wanted = None if self._wanted is None else self._wanted[:sequences].clamp(max=tokens - 1)
        output = decoder(hidden, rotations, self._caches, self._batches(shape), features, wanted)
        return decoder.output_rows(output, hidden)

    def _batches(self, shape: Shape) -> Batches:
        tokens, sequences = shape
        starts = self._starts[: sequences + 1].clamp(max=tokens)
        lengths = torch.maximum(self._lengths[:sequences], starts.diff())
        last_visible = None
        if self._last_visible is not None:  # each token sees at least itself
            index = torch.arange(tokens, dtype=starts.dtype, device=starts.device)
            own = index + (lengths - starts[1:])[torch.searchsorted(starts, index, right=True) - 1]
            last_visible = torch.maximum(self._last_visible[:tokens], own)
        paged, *windowed = (
            PagedBatch(slots[:tokens], starts, lengths, tables[:sequences], last_visible)
            for slots, tables in zip(self._slots, self._tables, strict=True)
        )
        if states := self._states:
            state_starts = states.query_starts[: sequences + 1].clamp(max=tokens)
            states = StateBatch(state_starts, states.read_slots[:sequences], states.write_slots[:tokens])
        return Batches(paged, windowed[0] if windowed else None, states)

    def _pad_from(self, tokens: int, sequences: int, sampled: int) -> None:
        self._starts[sequences + 1 :].fill_(_PAST_THE_END)
        self._lengths[sequences:].zero_()
        for pool, block in enumerate(self._scratch_blocks):
            self._slots[pool][tokens:] = self._scratch_slots[pool][: len(self._slots[pool]) - tokens]
            self._tables[pool][sequences].fill_(block)
        if self._decoder.feature_layers:
            self._features.zero_()
        if self._wanted is not None:
            self._wanted[sampled:].fill_(_PAST_THE_END)
        if self._last_visible is not None:
            self._last_visible.zero_()
        if states := self._states:
            states.query_starts[sequences + 1 :].fill_(_PAST_THE_END)
            states.read_slots[sequences:].fill_(NO_STATE)
            states.write_slots[tokens:].fill_(NO_STATE)
