"""Runs the decoder on a step's tokens, over this rank's KV cache."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from vlm.engine.commands import LAST_SAMPLED
from vlm.engine.worker.inputs import StepInputs
from vlm.kernels import Kernels, KVCache, PagedBatch, Rotation
from vlm.kernels.cpu import CpuKernels
from vlm.text.decoder import Decoder, LayerFeatures


class Runner:
    """A step with one token for each sequence replays a captured decode. Any other runs eagerly."""

    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        *,
        blocks: int,
        block_size: int,
        table_shape: tuple[int, int],
        first_stage: bool,
        eager: bool,
    ) -> None:
        self._decoder, self._first_stage = decoder, first_stage
        # CUDA graphs come in a few batch sizes, so they need padding, and one more block for it to write to.
        self._padded = not (eager or isinstance(kernels, CpuKernels))
        self._caches = [layer.state.allocate(kernels, blocks + self._padded, block_size) for layer in decoder.layers]
        self.last_sampled = torch.zeros(table_shape[0], dtype=torch.int64, device=kernels.device)  # by batch row
        # Not a method: a cycle through the captured step would keep the cache alive.
        self._embed_pending = partial(_embed_pending, decoder, self.last_sampled)
        self._decode: UnpaddedDecode | PaddedDecode
        if self._padded:
            embed = self._embed_pending if first_stage else None
            self._decode = PaddedDecode(decoder, kernels, self._caches, table_shape, blocks, embed)
        else:
            self._decode = UnpaddedDecode(decoder, kernels, self._caches, table_shape)
        self._replay = None if eager else kernels.capture(self._decode, table_shape[0])

    def embed(self, step: StepInputs) -> Tensor:
        """The embeddings of the step's tokens."""
        if step.has_pending:
            return self._embed_pending(step.token_ids, step.batch_rows)
        return self._decoder.embedding.embed(step.token_ids)

    def __call__(self, step: StepInputs, embeddings: Tensor | None, features: LayerFeatures | None) -> Tensor:
        """The final hidden state of each token, valid until the next call. `embeddings` replace the tokens' own."""
        rows = len(step.token_ids)
        is_decode = rows == len(step.batch.context_lengths) and not features
        if self._padded:  # the graph takes positions on one axis, and on the first stage embeds tokens itself
            is_decode = is_decode and step.positions.dim() == 1 and (embeddings is None) == self._first_stage
        elif embeddings is None:
            embeddings = self.embed(step)
        if is_decode and self._replay:
            self._decode.fill(step, embeddings)
            return self._replay(rows)
        embeddings = self.embed(step) if embeddings is None else embeddings
        return self._decoder(embeddings, self._decoder.rotations(step.positions), self._caches, step.batch, features)


def _embed_pending(decoder: Decoder, last_sampled: Tensor, token_ids: Tensor, batch_rows: Tensor) -> Tensor:
    """A token that the driver had not yet seen is the one that its batch row last sampled."""
    return decoder.embedding.embed(torch.where(token_ids == LAST_SAMPLED, last_sampled[batch_rows], token_ids))


Embed = Callable[[Tensor, Tensor], Tensor]  # from token ids and their batch rows


class _CapturedDecode:
    """A decode step over buffers that never move, so that it can be captured. `fill` them, then call or replay it."""

    def __init__(self, decoder: Decoder, kernels: Kernels, caches: list[KVCache], table_shape: tuple[int, int]) -> None:
        self._decoder, self._caches = decoder, caches
        batch_rows, device = table_shape[0], kernels.device
        self._embeddings = torch.zeros(batch_rows, decoder.config.width, dtype=kernels.activation_dtype, device=device)
        self._batch = PagedBatch(
            slots=torch.zeros(batch_rows, dtype=torch.int64, device=device),
            query_starts=torch.arange(batch_rows + 1, dtype=torch.int32, device=device),
            context_lengths=torch.zeros(batch_rows, dtype=torch.int32, device=device),
            block_tables=torch.zeros(table_shape, dtype=torch.int32, device=device),
        )

    def _fill_batch(self, batch: PagedBatch) -> None:
        rows, blocks = batch.block_tables.shape
        self._batch.slots[:rows] = batch.slots
        self._batch.context_lengths[:rows] = batch.context_lengths
        self._batch.block_tables[:rows, :blocks] = batch.block_tables

    def _run(self, embeddings: Tensor, rotations: list[Rotation]) -> Tensor:
        fixed, rows = self._batch, len(embeddings)
        batch = PagedBatch(
            fixed.slots[:rows], fixed.query_starts[: rows + 1], fixed.context_lengths[:rows], fixed.block_tables[:rows]
        )
        return self._decoder(embeddings, rotations, self._caches, batch)


class UnpaddedDecode(_CapturedDecode):
    """The layers alone, for the native kernels, whose capture repeats only their own operations."""

    def __init__(self, decoder: Decoder, kernels: Kernels, caches: list[KVCache], table_shape: tuple[int, int]) -> None:
        super().__init__(decoder, kernels, caches, table_shape)
        self._rotations = [_parts(rotation) for rotation in decoder.rotations(self._batch.slots)]

    def fill(self, step: StepInputs, embeddings: Tensor | None) -> None:
        assert embeddings is not None
        rows = len(embeddings)
        self._embeddings[:rows] = embeddings
        for buffers, rotation in zip(self._rotations, self._decoder.rotations(step.positions), strict=True):
            for buffer, part in zip(buffers, _parts(rotation), strict=True):
                buffer[:rows] = part
        self._fill_batch(step.batch)

    def __call__(self, rows: int) -> Tensor:
        return self._run(
            self._embeddings[:rows], [Rotation(*(part[:rows] for part in parts)) for parts in self._rotations]
        )


def _parts(rotation: Rotation) -> list[Tensor]:
    return [part for part in (rotation.cos, rotation.sin, rotation.query_gain) if part is not None]


class PaddedDecode(_CapturedDecode):
    """The embedding, the rotary angles and the layers. It may run on more rows than were filled.

    Each extra row is a sequence of one token in the scratch block, so kernels need not know of padding.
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
        super().__init__(decoder, kernels, caches, table_shape)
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
        self._fill_batch(step.batch)

    def __call__(self, rows: int) -> Tensor:
        embeddings = (
            self._embed(self._token_ids[:rows], self._batch_rows[:rows]) if self._embed else self._embeddings[:rows]
        )
        return self._run(embeddings, self._decoder.rotations(self._positions[:rows]))

    def _pad_from(self, rows: int) -> None:
        """A row left as it was would write to a block that may now be another sequence's."""
        if rows < self._filled:
            stale = slice(rows, self._filled)
            self._batch.slots[stale].fill_(self._scratch_block * self._caches[0].block_size)
            self._batch.context_lengths[stale].fill_(1)
            self._batch.block_tables[stale, 0].fill_(self._scratch_block)
        self._filled = rows
