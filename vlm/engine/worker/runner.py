"""Runs the decoder on a step's tokens, over this rank's pools."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from vlm.engine.commands import LAST_SAMPLED, NO_STATE, Pools
from vlm.engine.worker.inputs import StepInputs, blank_batches, first_rows
from vlm.engine.worker.native import NativeDecode
from vlm.kernels import Kernels
from vlm.kernels.cpu import CpuKernels
from vlm.text.decoder import RECURRENT, Decoder, Hidden, LayerFeatures
from vlm.text.state import Cache


class Runner:
    """A decode step is replayed: by `native` on the native kernels, and else from a graph. Any other runs eagerly."""

    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        *,
        pools: Pools,
        block_size: int,
        table_shape: tuple[int, int],
        first_stage: bool,
        alone: bool,
        eager: bool,
    ) -> None:
        """`table_shape` is the most tokens of a decode step, and the most blocks of a sequence."""
        self._decoder, self._first_stage = decoder, first_stage
        # CUDA graphs come in a few batch sizes, so they need padding, and one more block for it to write to.
        padded = not (eager or isinstance(kernels, CpuKernels))
        self._caches = [
            state.allocate(kernels, pools[pool] + (padded and pool != RECURRENT), block_size)
            for state, pool in decoder.states
        ]
        self.last_sampled = torch.zeros(table_shape[0], dtype=torch.int64, device=kernels.device)  # by batch row
        # Not a method: a cycle through the captured step would keep the cache alive.
        self._embed_pending = partial(_embed_pending, decoder, self.last_sampled)
        self.native: NativeDecode | None = None
        self._padded: PaddedDecode | None = None
        if padded:
            embed = self._embed_pending if first_stage else None
            self._padded = PaddedDecode(decoder, kernels, self._caches, block_size, table_shape, pools, embed)
            self._replay = kernels.capture(self._padded, table_shape[0])
        elif not eager:
            self.native = NativeDecode(
                decoder, kernels, self._caches, block_size, table_shape, self.last_sampled, alone=alone
            )

    def embed(self, step: StepInputs, images: tuple[Tensor, Tensor] | None = None) -> Hidden:
        """As `Decoder.embed`, for the step's tokens."""
        if step.has_pending:
            return self._embed_pending(step.token_ids, step.batch_rows, images)
        return self._decoder.embed(step.token_ids, images)

    def __call__(self, step: StepInputs, hidden: Hidden | None, features: LayerFeatures | None) -> Tensor:
        """The stage's `output_rows`, valid until the next call. `hidden` replaces the tokens' own embeddings."""
        rows, decoder = len(step.token_ids), self._decoder
        # The graph takes positions on one axis, and on the first stage embeds tokens itself.
        is_decode = rows == len(step.batches.paged.context_lengths) and not features and step.positions.dim() == 1
        if self._padded and is_decode and (hidden is None) == self._first_stage:
            self._padded.fill(step, hidden)
            return self._replay(rows)
        hidden = hidden or self.embed(step)
        wanted = None if step.scores or len(step.sampling_tokens) == rows else step.sampling_tokens
        output = decoder(hidden, decoder.rotations(step.positions), self._caches, step.batches, features, wanted)
        return decoder.output_rows(output, hidden)


def _embed_pending(
    decoder: Decoder,
    last_sampled: Tensor,
    token_ids: Tensor,
    batch_rows: Tensor,
    images: tuple[Tensor, Tensor] | None = None,
) -> Hidden:
    """A token that the driver had not yet seen is the one that its batch row last sampled."""
    return decoder.embed(torch.where(token_ids == LAST_SAMPLED, last_sampled[batch_rows], token_ids), images)


Embed = Callable[[Tensor, Tensor], Hidden]  # from token ids and their batch rows


class PaddedDecode:
    """The embedding, the rotary angles and the layers, over buffers that never move. `fill` them, then call or replay.

    It may run on more rows than were filled. Each extra row is a sequence of one token in a scratch block, which keeps
    no recurrent state. So kernels need not know of padding.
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
        """Each pool's scratch block follows its last. Without `embed`, as on a later stage, `fill` gets `hidden`."""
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
