"""What changes logits before a draw: biases, penalties, `min_tokens`, grammar masks and bans. In plain PyTorch."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from vlm.kernels.staging import stage, stage_together, to_device

# The logit of a suppressed token, and of a stop token before `min_tokens`. Finite, for a grammar that allows no other.
BANNED = -1e30
_NEVER = -(2**62)  # the position of a token that has not occurred
# For each byte of a mask, the ceilings of its eight tokens. `fmin` takes NaN as no ceiling.
_CEILINGS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.nan, -np.inf).astype(np.float32)


@dataclass(frozen=True)
class SequenceRules:
    """One sequence's settings, and its tokens so far."""

    batch_row: int
    bias: dict[int, float]
    stop_token_ids: Sequence[int]  # banned before `first_stop_position`
    first_stop_position: int
    history: Sequence[int]  # every token so far, or none if there are no penalties
    prompt_length: int
    repetition_penalty: float = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    # It takes the place of `repetition_penalty` for tokens within the window, as a client may send one value as both.
    repeat_penalty: float = 1
    window: int = 0
    recent: Sequence[int] = ()  # the tokens now in the window


class SampledRow(NamedTuple):
    """One of a plan's `sampling_rows`. It has a row of logits for its next token, and one more after each draft."""

    batch_row: int
    first: int  # row of the logits
    position: int  # of its next token
    drafts: Sequence[int]  # those that may be accepted
    masks: Sequence[bytes]  # a bit for each token, then any amount of padding
    bans: Sequence[Sequence[int]]


class LogitRules(Protocol):
    """Keeps each batch row's rules and token counts between steps. The host never waits for it."""

    def add(self, sequences: Sequence[SequenceRules]) -> None:
        """Each replaces whatever its batch row held."""

    def adjust(self, logits: Tensor, sampled: Sequence[SampledRow]) -> None:
        """Change contiguous float32 logits in place, each row as if the drafts before it were accepted."""

    def count(self, tokens: Tensor, sampled: Sequence[SampledRow]) -> None:
        """After `adjust`: count the tokens that each sequence keeps, up to the first that differs from its draft."""


class RowByRow:
    """`LogitRules` a row at a time, which keeps that row in a CPU's cache."""

    def __init__(self, device: torch.device, vocab_size: int, suppressed: Sequence[int]) -> None:
        self._device, self._vocab_size = device, vocab_size
        self._suppressed = stage(suppressed, torch.int64, device) if suppressed else None
        self._states: dict[int, _SequenceState] = {}  # by batch row

    def add(self, sequences: Sequence[SequenceRules]) -> None:
        for rules in sequences:
            self._states[rules.batch_row] = _SequenceState(rules, self._vocab_size, self._device)

    def adjust(self, logits: Tensor, sampled: Sequence[SampledRow]) -> None:
        for row in sampled:
            if (state := self._states[row.batch_row]).adjusts_logits(row.position):
                state.adjust(logits, row)
        if self._suppressed is not None:
            logits.index_fill_(1, self._suppressed, BANNED)
        if masks := {at: mask for row in sampled for at, mask in enumerate(row.masks, row.first)}:
            _apply_masks(logits, masks)
        apply_bans(logits, sampled)

    def count(self, tokens: Tensor, sampled: Sequence[SampledRow]) -> None:
        for row in sampled:
            if (state := self._states[row.batch_row]).counts is not None:
                state.count_kept(tokens[row.first : row.first + 1 + len(row.drafts)], row)


class _SequenceState:
    """The tensors that one sequence's rules need."""

    def __init__(self, rules: SequenceRules, vocab_size: int, device: torch.device) -> None:
        self._rules = rules
        if rules.stop_token_ids:
            self._stop_token_ids = stage(rules.stop_token_ids, torch.int64, device)
        self._first_stop_position = rules.first_stop_position if rules.stop_token_ids else 0
        self._bias = None
        if rules.bias:
            amounts = stage(list(rules.bias.values()), torch.float32, device)
            self._bias = stage(list(rules.bias), torch.int64, device), amounts
        self.counts = None  # of each token in the reply
        if rules.history:
            history = stage(rules.history, torch.int64, device)
            prompt, reply = history[: rules.prompt_length], history[rules.prompt_length :]
            self._in_prompt = torch.zeros(vocab_size, dtype=torch.bool, device=device).index_fill_(0, prompt, True)
            self.counts = torch.zeros(vocab_size, dtype=torch.float32, device=device)
            self.counts.index_add_(0, reply, self.counts.new_ones(len(reply)))
        self._latest = None  # position of each token, for `repeat_penalty`
        if rules.window:
            recent, length = stage(rules.recent, torch.int64, device), len(rules.history)
            self._latest = torch.full((vocab_size,), _NEVER, device=device)
            self._latest.scatter_reduce_(0, recent, torch.arange(length - len(recent), length, device=device), "amax")

    def count_kept(self, tokens: Tensor, row: SampledRow) -> None:
        """Count the tokens that a step keeps, in place of the drafts that `adjust` counted."""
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
        rules = self._rules
        if self._bias is not None:
            logits.index_add_(0, *self._bias)
        if self.counts is not None:
            in_reply, result = self.counts > 0, logits
            if rules.repetition_penalty != 1:
                result = torch.where(self._in_prompt | in_reply, _weakened(logits, rules.repetition_penalty), result)
            if latest is not None:
                is_recent = latest >= position - rules.window
                result = torch.where(is_recent, _weakened(logits, rules.repeat_penalty), result)
            logits.copy_(result)
            logits -= rules.frequency_penalty * self.counts + rules.presence_penalty * in_reply
        if position < self._first_stop_position:
            logits.index_fill_(0, self._stop_token_ids, BANNED)


def _weakened(logits: Tensor, penalty: float) -> Tensor:
    return torch.where(logits > 0, logits / penalty, logits * penalty)


def stack_masks(masks: Collection[bytes], width: int) -> np.ndarray:
    """A row of bytes for each mask, without its padding: a grammar's may be a word longer than a thinking budget's."""
    size = -(-width // 8)
    joined = bytearray().join(memoryview(mask)[:size] for mask in masks)
    return np.frombuffer(joined, np.uint8).reshape(len(masks), size)


def _apply_masks(logits: Tensor, masks: dict[int, bytes]) -> None:
    """Set the logits of the tokens that each row's grammar forbids to -inf."""
    width = logits.shape[1]
    if logits.is_cpu:  # four times as fast as masked_fill_
        rows = logits.numpy()
        for row, mask in masks.items():
            ceilings = _CEILINGS.take(np.frombuffer(mask, np.uint8), axis=0).ravel()
            np.fmin(rows[row], ceilings[:width], out=rows[row])
    else:  # the bits of all rows cross to the device packed, in one copy
        packed = to_device(torch.from_numpy(stack_masks(masks.values(), width)), logits.device)
        bits = packed[..., None] >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
        masked = stage(list(masks), torch.int64, logits.device)
        logits[masked] = logits[masked].masked_fill_(bits.flatten(1)[:, :width] == 0, -torch.inf)


def apply_bans(logits: Tensor, sampled: Sequence[SampledRow]) -> None:
    """Set the logits of each row's banned tokens to -inf, all at once."""
    if bans := {at: banned for row in sampled for at, banned in enumerate(row.bans, row.first) if banned}:
        rows = np.repeat(list(bans), list(map(len, bans.values())))
        tokens = np.fromiter(chain.from_iterable(bans.values()), np.int64, len(rows))
        logits.index_put_(tuple(stage_together([rows, tokens], logits.device)), logits.new_full((), -torch.inf))
