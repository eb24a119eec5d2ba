"""Turns logits into tokens: the rules that change them, then a draw whose noise the seed and position decide."""

import hashlib
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlm.checkpoint.spec import ModelSpec
from vlm.engine.commands import NewSequence, Sample, Scoring, StepPlan, StepResult, has_penalties, repeat_window
from vlm.engine.messages import TokenLogprobs
from vlm.kernels import Draw, Kernels
from vlm.kernels.logit_rules import SampledRow, SequenceRules
from vlm.kernels.staging import Readback, stage_together
from vlm.sampling_params import SamplingParams

_LOGPROB_ROWS_ON_CPU = 8  # at a time, so that they stay in cache
# Prompt logprobs need a row of logits for every token, so they are made in pieces. A GPU's warm-up holds a full one.
_SCORED_ROWS_ON_CPU = 64
_SCORED_LOGITS_ON_GPU = 2**25  # as many as 256 sequences sample from, with a vocabulary of 131,072
_FEW_LOGPROBS = 32  # on a GPU, rows that want no more than this are not listed as far as those that do
_GREEDY = Draw(temperature=0, top_k=0, top_p=1, min_p=0, key=0)

# How many top tokens each of some rows wants, and those rows from `pack_logprobs`.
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
                    tops[row.first + offset] = self._listed(top)
        groups = _logprob_groups(tops, logits.is_cpu, _LOGPROB_ROWS_ON_CPU if logits.is_cpu else len(tops))
        indices = stage_together([np.array(list(group)) for group in groups], logits.device) if tops else []
        raw_logits = [logits.index_select(0, rows) for rows in indices]
        self._rules.adjust(logits, sampled)
        tokens = self._kernels.sample(logits, draws)
        self._rules.count(tokens, sampled)
        return tokens, [
            (group, pack_logprobs(raw, tokens.index_select(0, rows), max(group.values())))
            for group, rows, raw in zip(groups, indices, raw_logits, strict=True)
        ]

    def score(
        self, scorings: Sequence[Scoring], hidden: Tensor, head: Callable[[Tensor], Tensor | None]
    ) -> list[RowLogprobs]:
        """The logprobs of all a step's prompts, by row of `hidden`. All ranks call `head`; the leader gets them."""
        tops, next_tokens = {}, {}
        for scoring in scorings:
            for row, token in enumerate(scoring.next_tokens, scoring.first_token_index):
                tops[row], next_tokens[row] = self._listed(scoring.top), token
        if not tops:
            return []
        size = _SCORED_ROWS_ON_CPU if hidden.is_cpu else _SCORED_LOGITS_ON_GPU // self._vocab_size
        groups = _logprob_groups(tops, hidden.is_cpu, size)
        arrays = [np.array([list(group), [next_tokens[row] for row in group]]) for group in groups]
        return [
            (group, pack_logprobs(logits, tokens, max(group.values())))
            for group, (rows, tokens) in zip(groups, stage_together(arrays, hidden.device), strict=True)
            if (logits := head(hidden.index_select(0, rows))) is not None
        ]

    def _listed(self, top: int) -> int:
        return self._vocab_size if top < 0 else top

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


def _logprob_groups(tops: dict[int, int], on_cpu: bool, size: int) -> list[dict[int, int]]:
    """Divide the rows that want logprobs into groups of up to `size`. A GPU has at most two kinds of group.

    On a CPU a group's rows all want the same number, since that decides which of some tied tokens are listed.
    """
    groups: dict[int, list[tuple[int, int]]] = {}
    for row, top in tops.items():
        groups.setdefault(top if on_cpu else top > _FEW_LOGPROBS, []).append((row, top))
    return [dict(group[at : at + size]) for group in groups.values() for at in range(0, len(group), size)]


def pack_logprobs(logits: Tensor, tokens: Tensor, top: int) -> Tensor:
    """For each row, its token's rank, the `top` likeliest tokens, then the logprobs of all these.

    The result is int32, and holds the bits of the floats.
    """
    logprobs = logits.log_softmax(1)
    chosen = logprobs.gather(1, tokens[:, None])
    ranks = (logprobs > chosen).sum(1, keepdim=True, dtype=torch.int32) + 1
    best = logprobs.topk(min(top, logprobs.shape[1]))
    return torch.cat([ranks, best.indices.int(), chosen.view(torch.int32), best.values.view(torch.int32)], 1)


class PendingResult:
    """A step's tokens and logprobs on their way from the device, in one copy."""

    def __init__(
        self,
        tokens: Tensor,
        sampled: Sequence[SampledRow],
        logprobs: Sequence[RowLogprobs],
        scorings: Sequence[Scoring],
        scores: Sequence[RowLogprobs],
    ) -> None:
        self._tokens, self._sampled, self._scorings = len(tokens), sampled, scorings
        self._layouts = [[(tops, table.shape) for tops, table in groups] for groups in (logprobs, scores)]
        tables = [table.flatten() for _, table in (*logprobs, *scores)]
        flat = torch.cat([tokens.int(), *tables]) if tables else tokens
        self._copy = flat if flat.is_cpu else Readback(flat)

    def result(self) -> StepResult:
        """Waits for this step, and not for one queued behind it."""
        flat, at = self._copy if isinstance(self._copy, Tensor) else self._copy.wait(), self._tokens
        tokens, result = (flat[:at] if any(self._layouts) else flat).tolist(), StepResult()
        logprobs: dict[int, TokenLogprobs] = {}
        scores: dict[int, TokenLogprobs] = {}
        for entries, layout in zip((logprobs, scores), self._layouts, strict=True):
            for tops, shape in layout:
                entries.update(_unpack_logprobs(flat.numpy()[at : at + shape.numel()].reshape(shape), tops))
                at += shape.numel()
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
            [scores[scoring.first_token_index + offset] for offset in range(len(scoring.next_tokens))]
            for scoring in self._scorings
        ]
        return result


def _unpack_logprobs(table: np.ndarray, tops: dict[int, int]) -> Iterator[tuple[int, TokenLogprobs]]:
    """Each of the rows in `tops`, with as many top tokens as it wants."""
    half = table.shape[1] // 2
    halves = table[:, :half].tolist(), table.view(np.float32)[:, half:].tolist()
    for (row, top), ints, floats in zip(tops.items(), *halves, strict=True):
        yield row, TokenLogprobs(floats[0], ints[0], ints[1 : 1 + top], floats[1 : 1 + top])
