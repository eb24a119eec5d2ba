# mypy: allow-untyped-defs
"""Biases, penalties, `min_tokens` and masks for all rows in one launch, from a table with a row for each batch row."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.kernels.logit_rules import BANNED, SampledRow, SequenceRules, apply_bans, stack_masks
from vlm.kernels.staging import stage_together

_CHUNK = 2048  # logits for each program
_BANNED = tl.constexpr(BANNED)
# The table's planes, each an int32 for every token: flags and count, one more than its latest position, and its bias.
_SEEN, _LATEST, _BIAS, _PLANES = (tl.constexpr(plane) for plane in range(4))
_IN_PROMPT, _STOPS, _ONCE = (tl.constexpr(1 << bit) for bit in range(3))  # the count lies above the flags
# A row of settings: these integers, then the bits of the repetition, repeat, frequency and presence penalties.
_ROW, _BATCH_ROW, _POSITION, _DRAFTS, _DRAFT, _MASK, _WINDOW, _USES, _PENALTIES = (tl.constexpr(at) for at in range(9))
_FIELDS = tl.constexpr(12)
_USES_BIAS, _USES_COUNTS, _USES_STOPS = (tl.constexpr(1 << bit) for bit in range(3))


class BatchedRules:
    """`LogitRules` in a number of launches and copies that does not depend on the rows."""

    def __init__(self, device: torch.device, batch_rows: int, vocab_size: int, suppressed: Sequence[int]) -> None:
        self._device, self._shape = device, (batch_rows, _PLANES.value, vocab_size)
        self._suppressed = None
        if suppressed:
            self._suppressed = stage_together([np.isin(np.arange(vocab_size), suppressed).astype(np.uint8)], device)[0]
        self._table: Tensor | None = None  # only a rank that samples needs it, and its warm-up does
        self._rules: dict[int, SequenceRules] = {}  # by batch row
        self._counted: Tensor | None = None  # the last step's settings, if it has tokens to count

    def add(self, sequences: Sequence[SequenceRules]) -> None:
        by_row = {rules.batch_row: rules for rules in sequences}
        self._rules |= by_row
        if not (ruled := [rules for rules in by_row.values() if _uses(rules, 0)]):
            return
        places, values = zip(*(_entries(rules, self._shape[2]) for rules in ruled), strict=True)
        arrays = np.array([rules.batch_row for rules in ruled]), np.concatenate(places), np.concatenate(values)
        batch_rows, *entries = stage_together(arrays, self._device)
        self._allocated().index_fill_(0, batch_rows, 0).view(-1).index_copy_(0, *entries)

    def adjust(self, logits: Tensor, sampled: Sequence[SampledRow]) -> None:
        assert logits.is_contiguous() and logits.shape[1] == self._shape[2]
        masks: list[bytes] = []
        integers, penalties, counts = [], [], False
        for row in sampled:
            rules = self._rules[row.batch_row]
            if not (_uses(rules, row.position) or row.masks or self._suppressed is not None):
                continue
            counts |= bool(rules.history)
            for offset, draft in enumerate([0, *row.drafts]):
                position, mask = row.position + offset, len(masks) + offset if row.masks else -1
                window, uses = min(rules.window, position), _uses(rules, position)
                integers.append((row.first + offset, row.batch_row, position, offset, draft, mask, window, uses))
            own = rules.repetition_penalty, rules.repeat_penalty, rules.frequency_penalty, rules.presence_penalty
            penalties += [own] * (1 + len(row.drafts))
            masks += row.masks
        self._counted = None
        if integers:
            fields = np.hstack([np.array(integers, np.int32), np.array(penalties, np.float32).view(np.int32)])
            width = self._shape[2]
            bits = stack_masks(masks, width) if masks else np.zeros((1, 1), np.uint8)
            settings, packed = stage_together([fields, bits], self._device)
            _adjust[(len(fields), triton.cdiv(width, _CHUNK))](
                logits, settings, self._allocated(), packed, self._suppressed, width, bits.shape[1],
                BLOCK=_CHUNK, num_warps=8,
            )  # fmt: skip
            self._counted = settings if counts else None
        apply_bans(logits, sampled)

    def count(self, tokens: Tensor, sampled: Sequence[SampledRow]) -> None:
        if self._counted is not None:
            _count[(len(self._counted),)](tokens, self._counted, self._table, self._shape[2], num_warps=1)

    def _allocated(self) -> Tensor:
        if self._table is None:
            self._table = torch.empty(self._shape, dtype=torch.int32, device=self._device)
        return self._table


def _uses(rules: SequenceRules, position: int) -> int:
    """Which parts of the table apply at a position. The others may hold an earlier sequence's."""
    stops = bool(rules.stop_token_ids) and position < rules.first_stop_position
    return bool(rules.bias) * _USES_BIAS.value | bool(rules.history) * _USES_COUNTS.value | stops * _USES_STOPS.value


def _entries(rules: SequenceRules, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct places in the flat table where a new sequence has something but zero, and their values."""
    history, stops = np.array(rules.history, np.int64), np.array(rules.stop_token_ids, np.int64)
    prompt, reply = history[: rules.prompt_length], history[rules.prompt_length :]
    tokens, index = np.unique(np.concatenate([reply, prompt, stops]), return_inverse=True)
    seen = np.bincount(index[: len(reply)], minlength=len(tokens)) * _ONCE.value
    seen[index[len(reply) : len(history)]] |= _IN_PROMPT.value
    seen[index[len(history) :]] |= _STOPS.value
    recent, ages = np.unique(np.array(rules.recent, np.int64)[::-1], return_index=True)
    biased = np.fromiter(rules.bias, np.int64)
    biases = np.fromiter(rules.bias.values(), np.float32).view(np.int32)
    places = [_SEEN.value * width + tokens, _LATEST.value * width + recent, _BIAS.value * width + biased]
    values = np.concatenate([seen, len(history) - ages, biases], dtype=np.int32)
    return np.concatenate(places) + rules.batch_row * _PLANES.value * width, values


@triton.jit
def load_float(pointer):
    """From an int32 that holds its bits."""
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["mask_bytes"])
def _adjust(logits, settings, table, masks, suppressed, width, mask_bytes, BLOCK: tl.constexpr):
    settings += tl.program_id(0) * _FIELDS
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = tokens < width
    logits += tl.load(settings + _ROW).to(tl.int64) * width
    table += tl.load(settings + _BATCH_ROW).to(tl.int64) * _PLANES * width
    uses, mask = tl.load(settings + _USES), tl.load(settings + _MASK)
    x = tl.load(logits + tokens, inside, 0.0)
    if (uses & _USES_BIAS) != 0:
        x += tl.load(table + _BIAS * width + tokens, inside, 0).to(tl.float32, bitcast=True)
    seen = tl.load(table + _SEEN * width + tokens, inside & ((uses & (_USES_COUNTS + _USES_STOPS)) != 0), 0)
    if (uses & _USES_COUNTS) != 0:
        position, window = tl.load(settings + _POSITION), tl.load(settings + _WINDOW)
        latest = tl.load(table + _LATEST * width + tokens, inside & (window > 0), 0)
        counts = seen // _ONCE
        for back in range(tl.load(settings + _DRAFTS)):
            is_draft = tokens == tl.load(settings - back * _FIELDS + _DRAFT)
            counts += is_draft.to(tl.int32)
            latest = tl.maximum(latest, tl.where(is_draft, position - back, 0))
        penalty = tl.where((counts > 0) | ((seen & _IN_PROMPT) != 0), load_float(settings + _PENALTIES), 1.0)
        penalty = tl.where(latest > position - window, load_float(settings + _PENALTIES + 1), penalty)
        x = tl.where(x > 0, tl.div_rn(x, penalty), x * penalty)
        presence = tl.where(counts > 0, load_float(settings + _PENALTIES + 3), 0.0)
        x -= load_float(settings + _PENALTIES + 2) * counts.to(tl.float32) + presence
    x = tl.where(((seen & _STOPS) != 0) & ((uses & _USES_STOPS) != 0), _BANNED, x)
    if suppressed is not None:
        x = tl.where(tl.load(suppressed + tokens, inside, 0) != 0, _BANNED, x)
    if mask >= 0:
        bits = tl.load(masks + mask.to(tl.int64) * mask_bytes + tokens // 8, inside, 0).to(tl.int32)
        x = tl.where(((bits >> (tokens % 8)) & 1) != 0, x, float("-inf"))
    tl.store(logits + tokens, x, inside)


@triton.jit
def _count(tokens, settings, table, width):
    settings += tl.program_id(0) * _FIELDS
    tokens += tl.load(settings + _ROW)
    rejected = tl.zeros((), tl.int32)
    for back in range(tl.load(settings + _DRAFTS)):
        rejected += (tl.load(tokens - back - 1) != tl.load(settings - back * _FIELDS + _DRAFT)).to(tl.int32)
    if (rejected == 0) & ((tl.load(settings + _USES) & _USES_COUNTS) != 0):
        # Atomic, as a sequence may keep one token twice.
        table += tl.load(settings + _BATCH_ROW).to(tl.int64) * _PLANES * width + tl.load(tokens)
        tl.atomic_add(table + _SEEN * width, _ONCE)
        tl.atomic_max(table + _LATEST * width, tl.load(settings + _POSITION) + 1)
