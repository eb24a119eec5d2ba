"""Turns a plan's lists into the tensors that a step reads, which cross to the device in one copy."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from vlm.engine.commands import LAST_SAMPLED, NO_STATE, NewSequence, StepPlan
from vlm.kernels import PagedBatch, StateBatch
from vlm.kernels.staging import stage_together
from vlm.models.family import Family
from vlm.text.decoder import RECURRENT, WINDOWED, Decoder
from vlm.text.positions import Positions
from vlm.text.state import Batches


@dataclass(frozen=True)
class StepInputs:
    """The tokens of all the plan's rows, end to end."""

    token_ids: Tensor
    batch_rows: Tensor  # of each token
    positions: Tensor  # rotary
    image_tokens: Tensor  # indices of the tokens that take a row of a tile's encoding
    sampling_tokens: Tensor  # indices of the tokens whose logits are sampled from
    sampling_batch_rows: Tensor  # of those
    batches: Batches
    has_pending: bool  # whether any token is LAST_SAMPLED
    scores: bool  # whether prompt logprobs need the logits of other tokens too


class DecodeInputs(NamedTuple):
    """For `NativeDecode`, which reads the plan itself: each row is a sequence's last token and its drafts."""

    plan: StepPlan
    offsets: dict[int, int]  # from index to rotary position, by batch row; 0 if absent
    # Each row's block table in each paged pool. Empty if they are as in the last of these.
    new_tables: list[np.ndarray]


def blank_batches(decoder: Decoder, table_shape: tuple[int, int], device: torch.device) -> Batches:
    """Buffers for a captured step, with one token in each row."""
    rows = table_shape[0]
    query_starts = torch.arange(rows + 1, dtype=torch.int32, device=device)
    context_lengths = torch.zeros(rows, dtype=torch.int32, device=device)

    def paged() -> PagedBatch:
        slots = torch.zeros(rows, dtype=torch.int64, device=device)
        return PagedBatch(slots, query_starts, context_lengths, query_starts.new_zeros(table_shape))

    states = StateBatch(query_starts.clone(), *(torch.full_like(context_lengths, NO_STATE) for _ in range(2)))
    return Batches(paged(), paged() if decoder.uses(WINDOWED) else None, states if decoder.uses(RECURRENT) else None)


def first_rows(batches: Batches, rows: int) -> Batches:
    paged, *windowed = (
        PagedBatch(
            each.slots[:rows], each.query_starts[: rows + 1], each.context_lengths[:rows], each.block_tables[:rows]
        )
        for each in batches.all_paged
    )
    if states := batches.states:
        states = StateBatch(states.query_starts[: rows + 1], states.read_slots[:rows], states.write_slots[:rows])
    return Batches(paged, windowed[0] if windowed else None, states)


class InputBuilder:
    """Makes each step's inputs. Between steps it keeps each batch row's block tables and rotary positions."""

    def __init__(
        self, family: Family, decoder: Decoder, device: torch.device, block_size: int, table_shape: tuple[int, int]
    ) -> None:
        self._positions = RotaryPositions(family)
        self._config, self._recurrent = decoder.config, decoder.uses(RECURRENT)
        self._device = device
        self._block_size = block_size
        self._block_tables = [np.zeros(table_shape, np.int32) for _ in range(1 + decoder.uses(WINDOWED))]
        self._given_rows: list[int] = []  # whose tables the last `DecodeInputs` gave, if those are unchanged
        self._table_width = 0  # the most blocks that any row has had

    def build(self, plan: StepPlan, *, native: bool) -> StepInputs | DecodeInputs:
        """`native` asks for `DecodeInputs` where the plan allows them."""
        for tables, new_blocks in zip(self._block_tables, (plan.new_blocks, plan.new_window_blocks), strict=False):
            for batch_row, first, blocks in new_blocks:
                tables[batch_row, first : first + len(blocks)] = blocks
                self._given_rows, self._table_width = [], max(self._table_width, first + len(blocks))
        self._positions.add(plan.new_sequences)
        if not (native and plan.decodes and self._positions.are_past_images(plan)):
            return self._tensors(plan)
        same, self._given_rows = plan.batch_rows == self._given_rows, plan.batch_rows
        new_tables = [] if same else [tables[plan.batch_rows, : self._table_width] for tables in self._block_tables]
        return DecodeInputs(plan, self._positions.offsets, new_tables)

    def _tensors(self, plan: StepPlan) -> StepInputs:
        arrays = _state_arrays(plan) if self._recurrent else {}
        plan, block_size = _row_for_each_token(plan) if plan.drafts else plan, self._block_size
        batch_rows, sampling_rows = np.array(plan.batch_rows, np.int64), np.array(plan.sampling_rows, np.int64)
        starts, counts = np.array(plan.starts, np.int32), np.array(plan.counts, np.int32)
        query_starts = np.cumsum([0, *plan.counts], dtype=np.int32)
        context_lengths = starts + counts
        # For each token: its row of the plan, and its index in its sequence.
        rows = np.arange(len(counts)).repeat(counts)
        indices = np.arange(len(rows)) + (starts - query_starts[:-1])[rows]

        token_ids = np.array(plan.token_ids, np.int64)
        images = np.array([index for part in plan.features for index in part.token_indices], np.int64)
        if self._config.image_slot_token is not None:
            token_ids[images] = self._config.image_slot_token
        if plan.features and self._config.bidirectional_tokens:
            arrays["last_visible"] = last_visible = indices.astype(np.int32)
            for first, last in ((part.token_indices[0], part.token_indices[-1]) for part in plan.features):
                last_visible[first:last] = indices[last]
        for pool, all_tables in enumerate(self._block_tables):
            arrays[f"tables{pool}"] = tables = all_tables[batch_rows, : -(-context_lengths.max() // block_size)]
            blocks = tables[rows, indices // block_size].astype(np.int64)
            arrays[f"slots{pool}"] = blocks * block_size + indices % block_size
        arrays.update(
            token_ids=token_ids,
            batch_rows=batch_rows[rows],
            positions=self._positions(plan, indices),
            image_tokens=images,
            sampling_tokens=query_starts[sampling_rows + 1].astype(np.int64) - 1,
            sampling_batch_rows=batch_rows[sampling_rows],
            query_starts=query_starts,
            context_lengths=context_lengths,
        )
        staged = dict(zip(arrays, stage_together(list(arrays.values()), self._device), strict=True))
        batches = self._take_batches(staged)
        return StepInputs(
            **staged, batches=batches, has_pending=LAST_SAMPLED in plan.token_ids, scores=bool(plan.scorings)
        )

    def _take_batches(self, staged: dict[str, Tensor]) -> Batches:
        take = staged.pop
        starts, lengths, last_visible = take("query_starts"), take("context_lengths"), take("last_visible", None)
        paged, *windowed = (
            PagedBatch(take(f"slots{pool}"), starts, lengths, take(f"tables{pool}"), last_visible)
            for pool in range(len(self._block_tables))
        )
        states = StateBatch(take("state_starts"), take("reads"), take("writes")) if self._recurrent else None
        return Batches(paged, windowed[0] if windowed else None, states)


def _state_arrays(plan: StepPlan) -> dict[str, np.ndarray]:
    """A sequence's drafts stay with it here. Empty sequences make up the rows that attention gives them."""
    empty = len(plan.token_ids) - len(plan.counts) if plan.drafts else 0
    return {
        "state_starts": np.cumsum([0, *plan.counts, *[0] * empty], dtype=np.int32),
        "reads": np.array(plan.state_reads + [NO_STATE] * empty, np.int32),
        "writes": np.array(plan.state_writes, np.int32),
    }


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
