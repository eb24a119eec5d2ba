"""Turns a plan's lists into the tensors that a step reads, which cross to the device in one copy."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from vlm.engine.commands import LAST_SAMPLED, StepPlan
from vlm.kernels import PagedBatch
from vlm.kernels.staging import stage_together
from vlm.models.family import Family
from vlm.text.positions import Positions


@dataclass(frozen=True)
class StepInputs:
    """The tokens of all the plan's rows, end to end."""

    token_ids: Tensor
    batch_rows: Tensor  # of each token
    positions: Tensor  # rotary
    image_tokens: Tensor  # indices of the tokens that take a row of a tile's encoding
    sampling_tokens: Tensor  # indices of the tokens whose logits are sampled from
    sampling_batch_rows: Tensor  # of those
    batch: PagedBatch
    has_pending: bool  # whether any token is LAST_SAMPLED


class InputBuilder:
    """Makes each step's `StepInputs`. Between steps it keeps each batch row's block table and rotary positions."""

    def __init__(self, family: Family, device: torch.device, block_size: int, table_shape: tuple[int, int]) -> None:
        self._positions = RotaryPositions(family)
        self._device = device
        self._block_size = block_size
        self._block_tables = np.zeros(table_shape, np.int32)

    def build(self, plan: StepPlan) -> StepInputs:
        for batch_row, first, blocks in plan.new_blocks:
            self._block_tables[batch_row, first : first + len(blocks)] = blocks
        block_size = self._block_size
        batch_rows, sampling_rows = np.array(plan.batch_rows, np.int64), np.array(plan.sampling_rows, np.int64)
        starts, counts = np.array(plan.starts, np.int32), np.array(plan.counts, np.int32)
        query_starts = np.cumsum([0, *plan.counts], dtype=np.int32)
        context_lengths = starts + counts
        block_tables = self._block_tables[batch_rows, : -(-context_lengths.max() // block_size)]

        # For each token: its row of the plan, its index in its sequence, and its slot in the KV cache.
        rows = np.arange(len(counts)).repeat(counts)
        indices = np.arange(len(rows)) + (starts - query_starts[:-1])[rows]
        slots = block_tables[rows, indices // block_size].astype(np.int64) * block_size + indices % block_size

        arrays = (  # in the order of the fields of StepInputs, then of PagedBatch
            np.array(plan.token_ids, np.int64),
            batch_rows[rows],
            self._positions(plan, indices),
            np.array([index for part in plan.features for index in part.token_indices], np.int64),
            query_starts[sampling_rows + 1].astype(np.int64) - 1,
            batch_rows[sampling_rows],
            slots,
            query_starts,
            context_lengths,
            block_tables,
        )
        token_ids, token_rows, positions, images, sampling, sampled_rows, *paged = stage_together(arrays, self._device)
        has_pending = LAST_SAMPLED in plan.token_ids
        return StepInputs(
            token_ids, token_rows, positions, images, sampling, sampled_rows, PagedBatch(*paged), has_pending
        )


class RotaryPositions:
    """The rotary positions of each batch row's tokens, as the family describes them."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._batch_rows: dict[int, Positions] = {}  # only those whose positions are not their indices

    def __call__(self, plan: StepPlan, indices: np.ndarray) -> np.ndarray:
        """Positions for tokens at these `indices` of their sequences: [tokens, axes], or [tokens] if all axes agree."""
        for new_sequence in plan.new_sequences:
            self._batch_rows.pop(new_sequence.batch_row, None)
            if new_sequence.tiles and (described := self._family.positions(new_sequence.tiles)):
                self._batch_rows[new_sequence.batch_row] = described
        if not self._batch_rows:
            return indices
        rows = [self._batch_rows.get(batch_row) for batch_row in plan.batch_rows]
        positions = indices + np.repeat([row.offset if row else 0 for row in rows], plan.counts)
        for row, start, count, end in zip(rows, plan.starts, plan.counts, accumulate(plan.counts), strict=True):
            if row and start < len(row.listed):
                listed = row.listed[start : start + count]
                if positions.ndim == 1:
                    positions = positions[:, None].repeat(listed.shape[1], 1)
                positions[end - count :][: len(listed)] = listed
        return positions
