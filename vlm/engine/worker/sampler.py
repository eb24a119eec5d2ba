"""Turns logits into tokens: biases, penalties, bans and masks, then a draw whose noise the seed and position decide."""

import hashlib
import struct
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlm.checkpoint.spec import ModelSpec
from vlm.engine.commands import NewSequence, Sample, StepPlan, StepResult, has_penalties, repeat_window
from vlm.engine.messages import TokenLogprobs
from vlm.kernels import Draw, Kernels
from vlm.kernels.staging import Readback, stage, stage_together, to_device

# The logit of a suppressed token, and of a stop token before `min_tokens`. Finite, for a grammar that allows no other.
_BANNED = -1e30
_NEVER = -(2**62)  # the position of a token that has not occurred
_LOGPROB_ROWS_ON_CPU, _LOGPROB_ROWS_ON_GPU = 8, 64  # rows at a time; a CPU keeps its few in cache
_GREEDY = Draw(temperature=0, top_k=0, top_p=1, min_p=0, key=0)
# For each byte of a mask, the ceilings of its eight tokens. `fmin` takes NaN as no ceiling.
_CEILINGS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.nan, -np.inf).astype(np.float32)

RowLogprobs = tuple[list[int], Tensor]  # rows of the logits, and their rows from `pack_logprobs`


class SampledRow(NamedTuple):
    """One of a plan's `sampling_rows`. It has a row of logits for its next token, and one more after each draft."""

    batch_row: int
    first: int  # row of the logits
    position: int  # of its next token
    drafts: Sequence[int]  # those that may be accepted
    masks: Sequence[bytes]
    bans: Sequence[Sequence[int]]


def sampled_rows(plan: StepPlan, command: Sample) -> list[SampledRow]:
    rows, first = [], 0
    for index, row in enumerate(plan.sampling_rows):
        drafts, own_masks = plan.drafts.get(row, ()), command.masks.get(index, ())
        position = plan.starts[row] + plan.counts[row] - len(drafts)
        allowed = drafts[: len(own_masks) - 1] if own_masks else drafts
        rows.append(SampledRow(plan.batch_rows[row], first, position, allowed, own_masks, command.bans.get(index, ())))
        first += 1 + len(drafts)
    return rows


class Sampler:
    """Chooses tokens. Between steps it keeps each batch row's settings and penalty counts."""

    def __init__(self, kernels: Kernels, spec: ModelSpec) -> None:
        self._kernels = kernels
        self._stop_token_ids = spec.stop_token_ids
        self._vocab_size = spec.vocab_size
        suppressed = [token for token in spec.suppressed_token_ids if 0 <= token < spec.vocab_size]
        self._suppressed = torch.tensor(suppressed, device=kernels.device) if suppressed else None
        self._states: dict[int, _SamplingState] = {}  # by batch row

    def add_sequence(self, new: NewSequence) -> None:
        self._states[new.batch_row] = _SamplingState(new, self._stop_token_ids, self._vocab_size, self._kernels.device)

    def sample(self, logits: Tensor, sampled: Sequence[SampledRow]) -> tuple[Tensor, list[RowLogprobs]]:
        """A token for each row of `logits`, which it changes, and the logprobs of the rows that want them."""
        states = [self._states[row.batch_row] for row in sampled]
        groups = _logprob_groups(states, sampled, _LOGPROB_ROWS_ON_CPU if logits.is_cpu else _LOGPROB_ROWS_ON_GPU)
        raw_logits = [torch.stack([logits[row] for row in rows]) for _, rows in groups]
        draws = [_GREEDY] * logits.shape[0]
        for state, row in zip(states, sampled, strict=True):
            if state.adjusts_logits(row.position):
                state.adjust(logits, row)
            for offset in range(1 + len(row.drafts)):
                draws[row.first + offset] = state.draw(row.position + offset)
        if self._suppressed is not None:
            logits.index_fill_(1, self._suppressed, _BANNED)
        if masks := {at: mask for row in sampled for at, mask in enumerate(row.masks, row.first)}:
            _apply_masks(logits, masks)
        if bans := {at: banned for row in sampled for at, banned in enumerate(row.bans, row.first)}:
            _apply_bans(logits, bans)
        tokens = self._kernels.sample(logits, draws)
        for state, row in zip(states, sampled, strict=True):
            if state.counts is not None:
                state.count_kept(tokens[row.first : row.first + 1 + len(row.drafts)], row)
        return tokens, [
            (rows, pack_logprobs(raw, torch.stack([tokens[row] for row in rows]), top))
            for (top, rows), raw in zip(groups, raw_logits, strict=True)
        ]


class _SamplingState:
    """One sequence's sampling settings, with the tensors that they need on the device."""

    def __init__(
        self, new_sequence: NewSequence, stop_token_ids: list[int], vocab_size: int, device: torch.device
    ) -> None:
        self.params = params = new_sequence.params
        self._seed_and_choice = struct.pack("<QQ", new_sequence.seed % 2**64, new_sequence.choice)
        self._first_stop_position = new_sequence.prompt_length + params.min_tokens
        if params.min_tokens:
            self._stop_token_ids = stage([*(params.stop_token_ids or ()), *stop_token_ids], torch.int64, device)
        self._bias = None
        if params.logit_bias:
            amounts = stage(list(params.logit_bias.values()), torch.float32, device)
            self._bias = stage(list(params.logit_bias), torch.int64, device), amounts
        self.counts = None  # of each token in the reply
        if has_penalties(params):
            history = stage(new_sequence.history, torch.int64, device)
            prompt, reply = history[: new_sequence.prompt_length], history[new_sequence.prompt_length :]
            self._in_prompt = torch.zeros(vocab_size, dtype=torch.bool, device=device).index_fill_(0, prompt, True)
            self.counts = torch.zeros(vocab_size, dtype=torch.float32, device=device)
            self.counts.index_add_(0, reply, self.counts.new_ones(len(reply)))
        self._window = repeat_window(params)
        self._latest = None  # position of each token, for `repeat_penalty`
        if self._window:
            recent, length = stage(new_sequence.recent, torch.int64, device), len(new_sequence.history)
            self._latest = torch.full((vocab_size,), _NEVER, device=device)
            self._latest.scatter_reduce_(0, recent, torch.arange(length - len(recent), length, device=device), "amax")

    def count_kept(self, tokens: Tensor, row: SampledRow) -> None:
        """Count the tokens that a step keeps, in place of the drafts that `adjust` counted. The host does not wait."""
        assert self.counts is not None
        kept = self.counts.new_ones(len(tokens))
        if row.drafts:
            staged = stage(row.drafts, torch.int64, tokens.device)
            self.counts.index_add_(0, staged, kept[1:], alpha=-1)
            kept[1:] = (tokens[:-1] == staged).cumprod(0)
        self.counts.index_add_(0, tokens, kept)
        if self._latest is not None:
            positions = torch.arange(row.position, row.position + len(tokens), device=tokens.device)
            self._latest.scatter_reduce_(0, tokens, positions.masked_fill_(kept == 0, _NEVER), "amax")

    def adjusts_logits(self, position: int) -> bool:
        return self._bias is not None or self.counts is not None or position < self._first_stop_position

    def adjust(self, logits: Tensor, row: SampledRow) -> None:
        """Adjust each of a sequence's rows of logits as if the drafts before it were accepted."""
        latest = self._latest.clone() if self._latest is not None and row.drafts else self._latest
        self._adjust_one(logits[row.first], row.position, latest)
        for offset, draft in enumerate(row.drafts, start=1):
            if self.counts is not None:
                self.counts[draft : draft + 1].add_(1)
            if latest is not None:
                latest[draft : draft + 1].fill_(row.position + offset - 1)
            self._adjust_one(logits[row.first + offset], row.position + offset, latest)

    def _adjust_one(self, logits: Tensor, position: int, latest: Tensor | None) -> None:
        """Apply `logit_bias`, the penalties and `min_tokens` to one row, in place."""
        params = self.params
        if self._bias is not None:
            logits.index_add_(0, *self._bias)
        if self.counts is not None:
            in_reply, result = self.counts > 0, logits
            if params.repetition_penalty != 1:
                result = torch.where(self._in_prompt | in_reply, _weakened(logits, params.repetition_penalty), result)
            if latest is not None:  # in its place, since a client of several engines may send one value as both
                is_recent = latest >= position - self._window
                result = torch.where(is_recent, _weakened(logits, params.repeat_penalty), result)
            logits.copy_(result)
            logits -= params.frequency_penalty * self.counts + params.presence_penalty * in_reply
        if position < self._first_stop_position:
            logits.index_fill_(0, self._stop_token_ids, _BANNED)

    def draw(self, position: int) -> Draw:
        """The kernel's settings for one token. Its noise depends only on the seed, the choice and the position."""
        params = self.params
        if params.temperature < 1e-6:
            return _GREEDY
        key = hashlib.blake2b(self._seed_and_choice + position.to_bytes(8), digest_size=8).digest()
        return Draw(params.temperature, max(params.top_k, 0), params.top_p, params.min_p, int.from_bytes(key))


def _weakened(logits: Tensor, penalty: float) -> Tensor:
    return torch.where(logits > 0, logits / penalty, logits * penalty)


def _logprob_groups(
    states: Sequence[_SamplingState], sampled: Sequence[SampledRow], max_rows: int
) -> list[tuple[int, list[int]]]:
    """The rows that want logprobs, in groups that want the same number of top tokens: that number, and the rows."""
    by_top: dict[int, list[int]] = {}
    for state, row in zip(states, sampled, strict=True):
        if state.params.logprobs is not None:
            by_top.setdefault(state.params.logprobs, []).extend(range(row.first, row.first + 1 + len(row.drafts)))
    return [(top, rows[at : at + max_rows]) for top, rows in by_top.items() for at in range(0, len(rows), max_rows)]


def _apply_masks(logits: Tensor, masks: dict[int, bytes]) -> None:
    """Set the logits of the tokens that each row's grammar forbids to -inf."""
    width = logits.shape[1]
    if logits.is_cpu:  # four times as fast as masked_fill_
        rows = logits.numpy()
        for row, mask in masks.items():
            ceilings = _CEILINGS.take(np.frombuffer(mask, np.uint8), axis=0).ravel()
            np.fmin(rows[row], ceilings[:width], out=rows[row])
    else:  # the bits of all rows cross to the device packed, in one copy
        packed = to_device(torch.frombuffer(bytearray().join(masks.values()), dtype=torch.uint8), logits.device)
        bits = packed[:, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
        masked = stage(list(masks), torch.int64, logits.device)
        logits[masked] = logits[masked].masked_fill_(bits.view(len(masks), -1)[:, :width] == 0, -torch.inf)


def _apply_bans(logits: Tensor, bans: dict[int, Sequence[int]]) -> None:
    """Set the logits of each row's banned tokens to -inf."""
    rows = np.repeat(list(bans), list(map(len, bans.values())))
    tokens = np.fromiter(chain.from_iterable(bans.values()), np.int64, len(rows))
    logits.index_put_(tuple(stage_together([rows, tokens], logits.device)), logits.new_full((), -torch.inf))


def pack_logprobs(logits: Tensor, tokens: Tensor, top: int) -> Tensor:
    """For each row, its token's rank, the `top` likeliest tokens (-1 asks for all), then the logprobs of all these.

    The result is int32, and holds the bits of the floats.
    """
    logprobs = logits.log_softmax(1)
    chosen = logprobs.gather(1, tokens[:, None])
    ranks = (logprobs > chosen).sum(1, keepdim=True) + 1
    best = logprobs.topk(logprobs.shape[1] if top < 0 else min(top, logprobs.shape[1]))
    return torch.cat([ranks.int(), best.indices.int(), chosen.view(torch.int32), best.values.view(torch.int32)], 1)


class PendingResult:
    """A step's tokens and logprobs on their way from the device, in one copy."""

    def __init__(
        self,
        tokens: Tensor,
        sampled: Sequence[SampledRow],
        logprobs: Sequence[RowLogprobs],
        scores: Sequence[Sequence[Tensor]],
    ) -> None:
        """`scores` has, for each of the plan's scorings, its rows from `pack_logprobs` in any number of pieces."""
        tables = [table for _, table in logprobs] + [table for pieces in scores for table in pieces]
        self._sampled = sampled
        self._tokens, self._shapes = len(tokens), [table.shape for table in tables]
        self._rows, self._pieces = [rows for rows, _ in logprobs], [len(pieces) for pieces in scores]
        flat = torch.cat([tokens.int(), *(table.flatten() for table in tables)]) if tables else tokens
        self._copy = flat if flat.is_cpu else Readback(flat)

    def result(self) -> StepResult:
        """Waits for this step, and not for one queued behind it."""
        flat, at, tables = self._copy if isinstance(self._copy, Tensor) else self._copy.wait(), self._tokens, []
        tokens, result = (flat[:at] if self._shapes else flat).tolist(), StepResult()
        for shape in self._shapes:
            tables.append(_unpack_logprobs(flat.numpy()[at : at + shape.numel()].reshape(shape)))
            at += shape.numel()
        remaining = iter(tables)
        logprobs = {row: entry for rows in self._rows for row, entry in zip(rows, next(remaining), strict=True)}
        for index, row in enumerate(self._sampled):
            last = row.first
            for draft in row.drafts:  # one is accepted if it is what was sampled in its place
                if tokens[last] != draft:
                    break
                last += 1
            result.token_ids.append(tokens[row.first : last + 1])
            if row.first in logprobs:
                result.logprobs[index] = [logprobs[kept] for kept in range(row.first, last + 1)]
        result.prompt_logprobs = [
            [entry for _ in range(pieces) for entry in next(remaining)] for pieces in self._pieces
        ]
        return result


def _unpack_logprobs(table: np.ndarray) -> list[TokenLogprobs]:
    half = table.shape[1] // 2
    rows = zip(table[:, :half].tolist(), table.view(np.float32)[:, half:].tolist(), strict=True)
    return [TokenLogprobs(floats[0], ints[0], ints[1:], floats[1:]) for ints, floats in rows]
