"""Steps of one token per sequence, over buffers that never move, so that they can be captured and replayed."""

from collections.abc import Callable

import torch
from torch import Tensor

from vlm.engine.worker.inputs import StepInputs
from vlm.kernels import Kernels, KVCache, PagedBatch, Rotation
from vlm.text.decoder import Decoder

Embed = Callable[[Tensor, Tensor], Tensor]  # from token ids and their seats


class _FixedStep:
    def __init__(self, decoder: Decoder, kernels: Kernels, caches: list[KVCache], table_shape: tuple[int, int]) -> None:
        self._decoder, self._caches = decoder, caches
        seats, device = table_shape[0], kernels.device
        self._inputs = torch.zeros(seats, decoder.config.width, dtype=kernels.activation_dtype, device=device)
        self._batch = PagedBatch(
            slots=torch.zeros(seats, dtype=torch.int64, device=device),
            query_starts=torch.arange(seats + 1, dtype=torch.int32, device=device),
            context_lengths=torch.zeros(seats, dtype=torch.int32, device=device),
            block_tables=torch.zeros(table_shape, dtype=torch.int32, device=device),
        )

    def _fill_batch(self, batch: PagedBatch) -> None:
        rows, blocks = batch.block_tables.shape
        self._batch.slots[:rows] = batch.slots
        self._batch.context_lengths[:rows] = batch.context_lengths
        self._batch.block_tables[:rows, :blocks] = batch.block_tables

    def _run(self, inputs: Tensor, rotation: Rotation) -> Tensor:
        fixed, rows = self._batch, len(inputs)
        batch = PagedBatch(
            fixed.slots[:rows], fixed.query_starts[: rows + 1], fixed.context_lengths[:rows], fixed.block_tables[:rows]
        )
        return self._decoder(inputs, rotation, self._caches, batch)


class LayersStep(_FixedStep):
    """The layers alone, for the native kernels, whose capture repeats only their own operations."""

    def __init__(self, decoder: Decoder, kernels: Kernels, caches: list[KVCache], table_shape: tuple[int, int]) -> None:
        super().__init__(decoder, kernels, caches, table_shape)
        self._rotation = _parts(decoder.rotation(self._batch.slots))

    def fill(self, step: StepInputs, inputs: Tensor | None) -> None:
        assert inputs is not None
        rows = len(inputs)
        self._inputs[:rows] = inputs
        for fixed, part in zip(self._rotation, _parts(self._decoder.rotation(step.positions)), strict=True):
            fixed[:rows] = part
        self._fill_batch(step.batch)

    def __call__(self, rows: int) -> Tensor:
        return self._run(self._inputs[:rows], Rotation(*(part[:rows] for part in self._rotation)))


def _parts(rotation: Rotation) -> list[Tensor]:
    return [part for part in (rotation.cos, rotation.sin, rotation.query_gain) if part is not None]


class PaddedStep(_FixedStep):
    """The embedding, the rotary angles and the layers. It may run on more rows than were filled.

    Each of those is a sequence of one token in the scratch block, so kernels need not know of padding.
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
        """Without `embed`, as on a later stage, `fill` is given the inputs."""
        super().__init__(decoder, kernels, caches, table_shape)
        self._scratch_block, self._embed = scratch_block, embed
        self._token_ids, self._seats, self._positions = (torch.zeros_like(self._batch.slots) for _ in range(3))
        self._filled = table_shape[0]
        self._pad_from(0)

    def fill(self, step: StepInputs, inputs: Tensor | None) -> None:
        rows = len(step.token_ids)
        self._pad_from(rows)
        if inputs is None:
            self._token_ids[:rows] = step.token_ids
            self._seats[:rows] = step.seats
        else:
            self._inputs[:rows] = inputs
        self._positions[:rows] = step.positions
        self._fill_batch(step.batch)

    def __call__(self, rows: int) -> Tensor:
        inputs = self._embed(self._token_ids[:rows], self._seats[:rows]) if self._embed else self._inputs[:rows]
        return self._run(inputs, self._decoder.rotation(self._positions[:rows]))

    def _pad_from(self, rows: int) -> None:
        """A row left as it was would write to a block that may now be another sequence's."""
        if rows < self._filled:
            stale = slice(rows, self._filled)
            self._batch.slots[stale].fill_(self._scratch_block * self._caches[0].block_size)
            self._batch.context_lengths[stale].fill_(1)
            self._batch.block_tables[stale, 0].fill_(self._scratch_block)
        self._filled = rows
