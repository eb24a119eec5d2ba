"""Turns logits into tokens: the rules that change them, then a draw whose noise the seed and position decide."""

import hashlib
import struct
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlm.checkpoint.spec import ModelSpec
from vlm.engine.commands import NewSequence, Sample, StepPlan, StepResult, has_penalties, repeat_window
from vlm.engine.messages import TokenLogprobs
from vlm.kernels import Draw, Kernels
from vlm.kernels.logit_rules import SampledRow, SequenceRules
from vlm.kernels.staging import Readback, stage_together
from vlm.sampling_params import SamplingParams

_LOGPROB_ROWS_ON_CPU = 8  # at a time, so that they stay in cache
_FEW_LOGPROBS = 32  # on a GPU, rows that want no more than this are not listed as far as those that do
_GREEDY = Draw(temperature=0, top_k=0, top_p=1, min_p=0, key=0)

# How many top tokens each of some rows of the logits wants, and those rows from `pack_logprobs`.
RowLogprobs = tuple[dict[int, int], Tensor]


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
    """Chooses tokens. Between steps it keeps each batch row's settings."""

    def __init__(self, kernels: Kernels, spec: ModelSpec, batch_rows: int) -> None:
        self._kernels, self._vocab_size, self._stop_token_ids = kernels, spec.vocab_size, spec.stop_token_ids
        self._rules = kernels.logit_rules(batch_rows, spec.vocab_size, self._in_vocabulary(spec.suppressed_token_ids))
        self._settings: dict[int, _Settings] = {}  # by batch row

    def add_sequences(self, new_sequences: Sequence[NewSequence]) -> None:
        for new in new_sequences:
            self._settings[new.batch_row] = _Settings(new.params, struct.pack("<QQ", new.seed % 2**64, new.choice))
        if new_sequences:
            self._rules.add([self._rules_of(new) for new in new_sequences])

    def sample(self, logits: Tensor, sampled: Sequence[SampledRow]) -> tuple[Tensor, list[RowLogprobs]]:
        """A token for each row of `logits`, which it changes, and the logprobs of the rows that want them."""
        draws, tops = [_GREEDY] * logits.shape[0], {}
        for row in sampled:
            settings = self._settings[row.batch_row]
            for offset in range(1 + len(row.drafts)):
                draws[row.first + offset] = settings.draw(row.position + offset)
                if (top := settings.params.logprobs) is not None:
                    tops[row.first + offset] = self._vocab_size if top < 0 else top
        groups = _logprob_groups(tops, logits.is_cpu) if tops else []
        indices = stage_together([np.array(list(group)) for group in groups], logits.device) if tops else []
        raw_logits = [logits.index_select(0, rows) for rows in indices]
        self._rules.adjust(logits, sampled)
        tokens = self._kernels.sample(logits, draws)
        self._rules.count(tokens, sampled)
        return tokens, [
            (group, pack_logprobs(raw, tokens.index_select(0, rows), max(group.values())))
            for group, rows, raw in zip(groups, indices, raw_logits, strict=True)
        ]

    def _rules_of(self, new: NewSequence) -> SequenceRules:
        params = new.params
        stops = [*(params.stop_token_ids or ()), *self._stop_token_ids] if params.min_tokens else []
        return SequenceRules(
            new.batch_row,
            bias=params.logit_bias or {},
            stop_token_ids=self._in_vocabulary(stops),
            first_stop_position=new.prompt_length + params.min_tokens,
            history=new.history if has_penalties(params) else (),
            prompt_length=new.prompt_length,
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            repeat_penalty=params.repeat_penalty,
            window=repeat_window(params),
            recent=new.recent,
        )

    def _in_vocabulary(self, tokens: Sequence[int]) -> list[int]:
        return [token for token in tokens if 0 <= token < self._vocab_size]


class _Settings(NamedTuple):
    params: SamplingParams
    seed_and_choice: bytes

    def draw(self, position: int) -> Draw:
        """The kernel's settings for one token. Its noise depends only on the seed, the choice and the position."""
        params = self.params
        if params.temperature < 1e-6:
            return _GREEDY
        key = hashlib.blake2b(self.seed_and_choice + position.to_bytes(8), digest_size=8).digest()
        return Draw(params.temperature, max(params.top_k, 0), params.top_p, params.min_p, int.from_bytes(key))


def _logprob_groups(tops: dict[int, int], on_cpu: bool) -> list[dict[int, int]]:
    """Divide the rows that want logprobs. A GPU has at most two groups, and a CPU small ones that want the same."""
    groups: dict[int, list[tuple[int, int]]] = {}
    for row, top in tops.items():
        groups.setdefault(top if on_cpu else top > _FEW_LOGPROBS, []).append((row, top))
    size = _LOGPROB_ROWS_ON_CPU if on_cpu else len(tops)
    return [dict(group[at : at + size]) for group in groups.values() for at in range(0, len(group), size)]


def pack_logprobs(logits: Tensor, tokens: Tensor, top: int) -> Tensor:
    """For each row, its token's rank, the `top` likeliest tokens (-1 asks for all), then the logprobs of all these.

    The result is int32, and holds the bits of the floats.
    """
    logprobs = logits.log_softmax(1)
    chosen = logprobs.gather(1, tokens[:, None])
    ranks = (logprobs > chosen).sum(1, keepdim=True, dtype=torch.int32) + 1
    best = logprobs.topk(logprobs.shape[1] if top < 0 else min(top, logprobs.shape[1]))
    return torch.cat([ranks, best.indices.int(), chosen.view(torch.int32), best.values.view(torch.int32)], 1)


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
        self._tops, self._pieces = [tops for tops, _ in logprobs], [len(pieces) for pieces in scores]
        flat = torch.cat([tokens.int(), *(table.flatten() for table in tables)]) if tables else tokens
        self._copy = flat if flat.is_cpu else Readback(flat)

    def result(self) -> StepResult:
        """Waits for this step, and not for one queued behind it."""
        flat, at, tables = self._copy if isinstance(self._copy, Tensor) else self._copy.wait(), self._tokens, []
        tokens, result = (flat[:at] if self._shapes else flat).tolist(), StepResult()
        for shape in self._shapes:
            tables.append(flat.numpy()[at : at + shape.numel()].reshape(shape))
            at += shape.numel()
        remaining = iter(tables)
        logprobs = {
            row: entry
            for tops in self._tops
            for row, entry in zip(tops, _unpack_logprobs(next(remaining), tops.values()), strict=True)
        }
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
            [entry for _ in range(pieces) for entry in _unpack_logprobs(next(remaining))] for pieces in self._pieces
        ]
        return result


def _unpack_logprobs(table: np.ndarray, tops: Iterable[int] | None = None) -> list[TokenLogprobs]:
    """`tops` says how many of its top tokens each row keeps."""
    half = table.shape[1] // 2
    rows = zip(table[:, :half].tolist(), table.view(np.float32)[:, half:].tolist(), tops or repeat(half), strict=False)
    return [TokenLogprobs(floats[0], ints[0], ints[1 : 1 + top], floats[1 : 1 + top]) for ints, floats, top in rows]
