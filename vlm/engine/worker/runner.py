"""Runs the decoder on a step's tokens, over this rank's KV cache."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from vlm.engine.commands import LAST_SAMPLED
from vlm.engine.worker.inputs import StepInputs, blank_batch, first_rows
from vlm.engine.worker.native import NativeDecode
from vlm.kernels import Kernels, KVCache
from vlm.kernels.cpu import CpuKernels
from vlm.text.decoder import Decoder, LayerFeatures


class Runner:
    """A decode step is replayed: by `native` on the native kernels, and else from a graph. Any other runs eagerly."""

    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        *,
        blocks: int,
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
        self._caches = [layer.state.allocate(kernels, blocks + padded, block_size) for layer in decoder.layers]
        self.last_sampled = torch.zeros(table_shape[0], dtype=torch.int64, device=kernels.device)  # by batch row
        # Not a method: a cycle through the captured step would keep the cache alive.
        self._embed_pending = partial(_embed_pending, decoder, self.last_sampled)
        self.native: NativeDecode | None = None
        self._padded: PaddedDecode | None = None
        if padded:
            embed = self._embed_pending if first_stage else None
            self._padded = PaddedDecode(decoder, kernels, self._caches, table_shape, blocks, embed)
            self._replay = kernels.capture(self._padded, table_shape[0])
        elif not eager:
            self.native = NativeDecode(decoder, kernels, self._caches, table_shape, self.last_sampled, alone=alone)

    def embed(self, step: StepInputs) -> Tensor:
        """The embeddings of the step's tokens."""
        if step.has_pending:
            return self._embed_pending(step.token_ids, step.batch_rows)
        return self._decoder.embedding.embed(step.token_ids)

    def __call__(self, step: StepInputs, embeddings: Tensor | None, features: LayerFeatures | None) -> Tensor:
        """The final hidden state of each token, valid until the next call. `embeddings` replace the tokens' own."""
        rows = len(step.token_ids)
        # The graph takes positions on one axis, and on the first stage embeds tokens itself.
        is_decode = rows == len(step.batch.context_lengths) and not features and step.positions.dim() == 1
        if self._padded and is_decode and (embeddings is None) == self._first_stage:
            self._padded.fill(step, embeddings)
            return self._replay(rows)
        embeddings = self.embed(step) if embeddings is None else embeddings
        return self._decoder(embeddings, self._decoder.rotations(step.positions), self._caches, step.batch, features)


def _embed_pending(decoder: Decoder, last_sampled: Tensor, token_ids: Tensor, batch_rows: Tensor) -> Tensor:
    """A token that the driver had not yet seen is the one that its batch row last sampled."""
    return decoder.embedding.embed(torch.where(token_ids == LAST_SAMPLED, last_sampled[batch_rows], token_ids))


Embed = Callable[[Tensor, Tensor], Tensor]  # from token ids and their batch rows


class PaddedDecode:
    """The embedding, the rotary angles and the layers, over buffers that never move. `fill` them, then call or replay.

    It may run on more rows than were filled. Each extra row is a sequence of one token in the scratch block, so kernels
    need not know of padding.
    """

    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        caches: list[KVCache],
        table_shape: tuple[int, int],
        scratch_block: int,
        embed: Embed | None,
    ) -> None:
        """Without `embed`, as on a later stage, `fill` is given the embeddings."""
        self._decoder, self._caches, self._batch = decoder, caches, blank_batch(table_shape, kernels.device)
        shape = table_shape[0], decoder.config.width
        self._embeddings = torch.zeros(shape, dtype=kernels.activation_dtype, device=kernels.device)
        self._scratch_block, self._embed = scratch_block, embed
        self._token_ids, self._batch_rows, self._positions = (torch.zeros_like(self._batch.slots) for _ in range(3))
        self._filled = table_shape[0]
        self._pad_from(0)

    def fill(self, step: StepInputs, embeddings: Tensor | None) -> None:
        rows = len(step.token_ids)
        self._pad_from(rows)
        if embeddings is None:
            self._token_ids[:rows] = step.token_ids
            self._batch_rows[:rows] = step.batch_rows
        else:
            self._embeddings[:rows] = embeddings
        self._positions[:rows] = step.positions
        self._batch.slots[:rows] = step.batch.slots
        self._batch.context_lengths[:rows] = step.batch.context_lengths
        self._batch.block_tables[:rows, : step.batch.block_tables.shape[1]] = step.batch.block_tables

    def __call__(self, rows: int) -> Tensor:
        embeddings = (
            self._embed(self._token_ids[:rows], self._batch_rows[:rows]) if self._embed else self._embeddings[:rows]
        )
        rotations = self._decoder.rotations(self._positions[:rows])
        return self._decoder(embeddings, rotations, self._caches, first_rows(self._batch, rows))

    def _pad_from(self, rows: int) -> None:
        """A row left as it was would write to a block that may now be another sequence's."""
        if rows < self._filled:
            stale = slice(rows, self._filled)
            self._batch.slots[stale].fill_(self._scratch_block * self._caches[0].block_size)
            self._batch.context_lengths[stale].fill_(1)
            self._batch.block_tables[stale, 0].fill_(self._scratch_block)
        self._filled = rows
