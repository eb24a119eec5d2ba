"""Turns a plan's lists into the tensors that a step reads, which cross to the device in one copy."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from vlm.engine.commands import LAST_SAMPLED, NewSequence, StepPlan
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


class DecodeInputs(NamedTuple):
    """For `NativeDecode`, which reads the plan itself: each row is a sequence's last token and its drafts."""

    plan: StepPlan
    offsets: dict[int, int]  # from index to rotary position, by batch row; 0 if absent
    new_tables: np.ndarray | None  # each row's block table, unless they are as in the last of these


def blank_batch(table_shape: tuple[int, int], device: torch.device) -> PagedBatch:
    """Buffers for a captured step, with one token in each row."""
    rows = table_shape[0]
    return PagedBatch(
        slots=torch.zeros(rows, dtype=torch.int64, device=device),
        query_starts=torch.arange(rows + 1, dtype=torch.int32, device=device),
        context_lengths=torch.zeros(rows, dtype=torch.int32, device=device),
        block_tables=torch.zeros(table_shape, dtype=torch.int32, device=device),
    )


def first_rows(batch: PagedBatch, rows: int) -> PagedBatch:
    return PagedBatch(
        batch.slots[:rows], batch.query_starts[: rows + 1], batch.context_lengths[:rows], batch.block_tables[:rows]
    )


class InputBuilder:
    """Makes each step's inputs. Between steps it keeps each batch row's block table and rotary positions."""

    def __init__(self, family: Family, device: torch.device, block_size: int, table_shape: tuple[int, int]) -> None:
        self._positions = RotaryPositions(family)
        self._device = device
        self._block_size = block_size
        self._block_tables = np.zeros(table_shape, np.int32)
        self._given_rows: list[int] = []  # whose tables the last `DecodeInputs` gave, if those are unchanged
        self._table_width = 0  # the most blocks that any row has had

    def build(self, plan: StepPlan, *, native: bool) -> StepInputs | DecodeInputs:
        """`native` asks for `DecodeInputs` where the plan allows them."""
        for batch_row, first, blocks in plan.new_blocks:
            self._block_tables[batch_row, first : first + len(blocks)] = blocks
            self._given_rows, self._table_width = [], max(self._table_width, first + len(blocks))
        self._positions.add(plan.new_sequences)
        if not (native and plan.decodes and self._positions.are_past_images(plan)):
            return self._tensors(_row_for_each_token(plan) if plan.drafts else plan)
        same, self._given_rows = plan.batch_rows == self._given_rows, plan.batch_rows
        tables = None if same else self._block_tables[plan.batch_rows, : self._table_width]
        return DecodeInputs(plan, self._positions.offsets, tables)

    def _tensors(self, plan: StepPlan) -> StepInputs:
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


def _row_for_each_token(plan: StepPlan) -> StepPlan:
    """Drafts as sequences of one token each, so that their step samples from all, and fits a CUDA graph.

    Attention writes every row's KV before it reads any, so each draft sees those before it.
    """
    batch_rows: list[int] = []
    starts: list[int] = []
    for batch_row, start, count in zip(plan.batch_rows, plan.starts, plan.counts, strict=True):
        batch_rows += [batch_row] * count
        starts += range(start, start + count)
    rows = list(range(len(starts)))
    return replace(plan, batch_rows=batch_rows, starts=starts, counts=[1] * len(rows), sampling_rows=rows)


class RotaryPositions:
    """The rotary positions of each batch row's tokens, as the family describes them."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._batch_rows: dict[int, Positions] = {}  # only those whose positions are not their indices
        self.offsets: dict[int, int] = {}  # of the same

    def add(self, new_sequences: list[NewSequence]) -> None:
        for new in new_sequences:
            self._batch_rows.pop(new.batch_row, None)
            self.offsets.pop(new.batch_row, None)
            if new.tiles and (described := self._family.positions(new.tiles)):
                self._batch_rows[new.batch_row], self.offsets[new.batch_row] = described, described.offset

    def are_past_images(self, plan: StepPlan) -> bool:
        """Whether each of the plan's tokens is at its index plus its batch row's offset."""
        rows = self._batch_rows
        return not rows or all(
            start >= len(rows[batch_row].listed)
            for batch_row, start in zip(plan.batch_rows, plan.starts, strict=True)
            if batch_row in rows
        )

    def __call__(self, plan: StepPlan, indices: np.ndarray) -> np.ndarray:
        """Positions for tokens at these `indices` of their sequences: [tokens, axes], or [tokens] if all axes agree."""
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
