"""Runs the decoder on a plan's tokens, over this rank's KV cache."""

import numpy as np
import torch
from torch import Tensor

from vlm.engine.plan import StepPlan
from vlm.engine.seat_positions import SeatPositions
from vlm.kernels import Kernels, KVCache, PagedBatch, Rotation
from vlm.text.decoder import Decoder, LayerFeatures


class _FixedStep:
    """A step of one token per sequence, over buffers that never move, so that it can be captured and replayed."""

    def __init__(self, decoder: Decoder, kernels: Kernels, caches: list[KVCache], table_shape: tuple[int, ...]) -> None:
        self._decoder, self._caches = decoder, caches
        seats, device = table_shape[0], kernels.device
        zeros = torch.zeros(seats, dtype=torch.int64, device=device)
        self._inputs = torch.zeros(seats, decoder.config.width, dtype=kernels.activation_dtype, device=device)
        self._rotation = decoder.rotation(zeros)
        self._batch = PagedBatch(
            slots=zeros,
            query_starts=torch.arange(seats + 1, dtype=torch.int32, device=device),
            context_lengths=zeros.int(),
            block_tables=torch.zeros(table_shape, dtype=torch.int32, device=device),
        )

    def fill(self, inputs: Tensor, rotation: Rotation, batch: PagedBatch) -> None:
        rows = len(inputs)
        self._inputs[:rows] = inputs
        for fixed, part in zip(_parts(self._rotation), _parts(rotation), strict=True):
            fixed[:rows] = part
        self._batch.slots[:rows] = batch.slots
        self._batch.context_lengths[:rows] = batch.context_lengths
        self._batch.block_tables[:rows, : batch.block_tables.shape[1]] = batch.block_tables

    def __call__(self, rows: int) -> Tensor:
        fixed = self._batch
        batch = PagedBatch(
            fixed.slots[:rows], fixed.query_starts[: rows + 1], fixed.context_lengths[:rows], fixed.block_tables[:rows]
        )
        rotation = Rotation(*(part[:rows] for part in _parts(self._rotation)))
        return self._decoder(self._inputs[:rows], rotation, self._caches, batch)


def _parts(rotation: Rotation) -> list[Tensor]:
    return [part for part in (rotation.cos, rotation.sin, rotation.query_gain) if part is not None]


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        positions: SeatPositions,
        *,
        blocks: int,
        block_size: int,
        seats: int,
        length: int,
        eager: bool,
    ) -> None:
        self._decoder = decoder
        self._positions = positions
        self._device = kernels.device
        self._block_size = block_size
        self._caches = [
            kernels.new_kv_cache(blocks, block_size, layer.attention.heads, layer.kv_scales) for layer in decoder.layers
        ]
        self._block_tables = np.zeros((seats, -(-length // block_size)), np.int32)
        self._fixed = _FixedStep(decoder, kernels, self._caches, self._block_tables.shape)
        self._replay = None if eager else kernels.capture(self._fixed, seats)

    def __call__(self, plan: StepPlan, inputs: Tensor, features: LayerFeatures | None) -> Tensor:
        """The final hidden state of each token, valid until the next call."""
        for seat, first, blocks in plan.new_blocks:
            self._block_tables[seat, first : first + len(blocks)] = blocks
        positions, batch = self._locate(plan)
        rotation = self._decoder.rotation(positions)
        if self._replay is None or len(plan.seats) < len(inputs) or features:
            return self._decoder(inputs, rotation, self._caches, batch, features)
        self._fixed.fill(inputs, rotation, batch)
        return self._replay(len(inputs))

    def _locate(self, plan: StepPlan) -> tuple[Tensor, PagedBatch]:
        size = self._block_size
        starts, counts = np.array(plan.starts, np.int32), np.array(plan.counts, np.int32)
        query_starts = np.cumsum([0, *plan.counts], dtype=np.int32)
        lengths = starts + counts
        tables = self._block_tables[plan.seats, : -(-lengths.max() // size)]
        row_of_token = np.arange(len(counts)).repeat(counts)
        indices = np.arange(len(row_of_token)) + (starts - query_starts[:-1])[row_of_token]
        slots = tables[row_of_token, indices // size].astype(np.int64) * size + indices % size
        arrays = (self._positions(plan, indices), slots, query_starts, lengths, tables)
        position_tensor, *parts = (torch.from_numpy(array).to(self._device) for array in arrays)
        return position_tensor, PagedBatch(*parts)
