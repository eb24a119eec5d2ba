"""Follows a reply's repeats: the tokens that would repeat an n-gram, and an ending that has become a loop."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from vlm.sampling_params import RepetitionDetectionParams, SamplingParams

_TOKEN_BYTES = 4
_DEFAULT_WINDOW = 100  # of `ngram_size`, as in vLLM


class _Rule(NamedTuple):
    size: int
    start: int  # the position of the first token that counts
    window: int = 2**63  # an n-gram counts while it lies within this many last tokens
    allowed: frozenset[int] = frozenset()


class _Ngrams:
    """The n-grams of a text. A branch goes on from where it is, and leaves it unchanged."""

    def __init__(self, position: int, tail: bytes, earlier: Sequence[dict[int, dict[int, int]]] = ()) -> None:
        self.position = position  # of the next token
        self._tail = tail  # the last n - 1 tokens
        # From the hash of n - 1 tokens, to each token that has followed them, to its latest position. The hash is
        # keyed and has 64 bits; the tokens themselves would take n times the memory.
        self._tables = [*earlier, {}]

    def extend(self, tokens: Iterable[int]) -> None:
        table = self._tables[-1]
        for token in tokens:
            table.setdefault(hash(self._tail), {})[token] = self.position
            self._tail = (self._tail + token.to_bytes(_TOKEN_BYTES))[_TOKEN_BYTES:]
            self.position += 1

    def branch(self) -> "_Ngrams":
        return _Ngrams(self.position, self._tail, self._tables)

    def completions(self, since: int) -> set[int]:
        """The next tokens that would repeat an n-gram which ended at position `since` or later."""
        key = hash(self._tail)
        return {token for table in self._tables if key in table for token, at in table[key].items() if at >= since}


class NgramBans:
    """One choice's bans. The choices of a request share the n-grams of its prompt, which the first to ask collects."""

    def __init__(self, rules: list[_Rule], prompts: list[_Ngrams], vocab_size: int) -> None:
        self._rules, self._prompts, self._vocab_size = rules, prompts, vocab_size
        self._replies: list[_Ngrams] = []

    @classmethod
    def for_choices(cls, params: SamplingParams, prompt_length: int, vocab_size: int) -> list["NgramBans"]:
        """One for each choice, or none if the request bans nothing."""
        if not (rules := _rules(params, prompt_length)):
            return []
        # No token has these bytes, so a text shorter than n - 1 tokens matches nothing.
        prompts = [_Ngrams(rule.start, b"\xff" * _TOKEN_BYTES * (rule.size - 1)) for rule in rules]
        return [cls(rules, prompts, vocab_size) for _ in range(params.n)]

    def banned(self, tokens: list[int], drafts: list[int], masks: list[bytes]) -> list[list[int]]:
        """The tokens that may not follow `tokens`, then those after each draft. The first call has just the prompt.

        `masks` are those of a grammar, if there is one. A ban that would leave no token to choose is lifted.
        """
        if not self._replies:
            for prompt in self._prompts:
                prompt.extend(tokens[prompt.position :])
                self._replies.append(prompt.branch())
        bans: list[set[int]] = [set() for _ in range(1 + len(drafts))]
        for rule, reply in zip(self._rules, self._replies, strict=True):
            reply.extend(tokens[reply.position :])
            ahead = reply.branch()
            for offset, banned in enumerate(bans):
                banned |= ahead.completions(ahead.position - rule.window + rule.size - 1) - rule.allowed
                ahead.extend(drafts[offset : offset + 1])
        return [list(banned) if self._leaves_a_token(banned, mask) else [] for banned, mask in zip_longest(bans, masks)]

    def _leaves_a_token(self, banned: set[int], mask: bytes | None) -> bool:
        if mask is None or not banned:
            return len(banned) < self._vocab_size
        return sum(mask[token >> 3] >> (token & 7) & 1 for token in banned) < int.from_bytes(mask).bit_count()


def _rules(params: SamplingParams, prompt_length: int) -> list[_Rule]:
    """transformers' rule counts the prompt. MinerU's and DeepSeek-OCR's, in `extra_args`, count only the reply."""
    rules = [_Rule(params.no_repeat_ngram_size, 0)] if params.no_repeat_ngram_size else []
    extra = params.extra_args or {}
    if size := extra.get("no_repeat_ngram_size"):
        rules.append(_Rule(size, prompt_length))
    if size := extra.get("ngram_size"):
        allowed = frozenset(extra.get("whitelist_token_ids", ()))
        rules.append(_Rule(size, prompt_length, extra.get("window_size", _DEFAULT_WINDOW), allowed))
    return rules


class LoopDetector:
    """Tells when a reply ends in `min_count` copies of one pattern."""

    def __init__(self, params: RepetitionDetectionParams) -> None:
        sizes = np.arange(max(1, params.min_pattern_size), params.max_pattern_size + 1)
        self._recent = np.full(params.max_pattern_size, -1)  # the reply's last tokens, newest first
        # For each size: how many last tokens equal the token that far before them, and how many make a loop.
        self._runs, self._enough = np.zeros_like(sizes), sizes * (params.min_count - 1)

    def observe(self, token: int) -> bool:
        """Take in the reply's next token. True if the reply now ends in a loop."""
        self._runs += 1
        self._runs *= self._recent[-len(self._runs) :] == token
        self._recent[1:] = self._recent[:-1]
        self._recent[0] = token
        return bool((self._runs >= self._enough).any())
