"""One sequence's place in its grammar: the tokens that may come next, also after tokens that are only drafts."""

from collections import deque
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vlm.engine.speculation.lookup import LEARNING_RATE, LEAST_CHANCE, Guess

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_MOST_SPELLINGS = 32  # fixed text allows only the tokens that it begins with, which are few


class _Ahead(NamedTuple):
    token: int  # a guess
    forced: bool
    mask: bytes  # after it


class Matcher:
    def __init__(self, matcher: "LLMatcher", tokenizer: "LLTokenizer") -> None:
        self._matcher, self._tokenizer = matcher, tokenizer
        self._mask: bytes | None = None
        self._ahead: deque[_Ahead] = deque()
        self._forced_hit_rate = 0.85  # the model may spell fixed text with other tokens

    @property
    def error(self) -> str | None:
        """Why the grammar cannot be followed any further."""
        return self._matcher.get_error() if self._matcher.is_error() else None

    def mask(self) -> bytes:
        """A bit for each token, set if it may come next. Meaningless if there is then an `error`."""
        if self._mask is None:
            self._mask = self._matcher.compute_bitmask()
        return self._mask

    def masks(self, drafts: list[int]) -> list[bytes]:
        """`mask()`, then the mask after each draft, for as long as the drafts are what `look_ahead` last gave."""
        masks = [self.mask()]
        for draft, ahead in zip(drafts, self._ahead, strict=False):
            if draft != ahead.token:
                break
            masks.append(ahead.mask)
        return masks

    def consume(self, token: int) -> bool:
        """Move past a token of the reply. False if there is then an `error`."""
        self._mask = None
        if self._ahead:
            ahead = self._ahead.popleft()
            if ahead.forced:
                self._forced_hit_rate += LEARNING_RATE * ((token == ahead.token) - self._forced_hit_rate)
            if token == ahead.token:
                self._mask = ahead.mask
            else:
                self._ahead.clear()
        return self._matcher.consume_token(token)

    def look_ahead(self, guess: Guess, limit: int) -> Guess:
        """As much of a guess as the grammar allows, then any text that the grammar forces, up to `limit` tokens."""
        known, self._ahead = self._ahead, deque()  # a guess mostly repeats the last, whose masks are still good
        guessed = deque(zip(guess.tokens, guess.chances, [1.0, *guess.chances], strict=False))
        result, mask, chance, copy = Guess([], []), self.mask(), 1.0, None
        while len(result.tokens) < limit:
            token = forced = self._forced_token(mask)
            hit_rate = self._forced_hit_rate
            if guessed and mask[guessed[0][0] >> 3] >> (guessed[0][0] & 7) & 1:
                token, chance_after, chance_before = guessed.popleft()
                hit_rate = max(chance_after / chance_before, hit_rate if token == forced else 0)
            else:
                guessed.clear()
            if token is None or token in self._tokenizer.eos_tokens or (chance := chance * hit_rate) < LEAST_CHANCE:
                break
            if copy is None and known and known[0].token == token:
                mask = known.popleft().mask
            else:
                if copy is None:  # an error lasts for good, so a guess must not cause one in the reply's own matcher
                    copy = self._matcher.deep_copy()
                    copy.consume_tokens(result.tokens)
                copy.consume_token(token)
                mask = copy.compute_bitmask()
                if copy.is_error():
                    break
            self._ahead.append(_Ahead(token, token == forced, mask))
            result.tokens.append(token)
            result.chances.append(chance)
        return result

    def _forced_token(self, mask: bytes) -> int | None:
        """The longest allowed token, if all the others are beginnings of it."""
        words = np.frombuffer(mask, np.uint32)
        if not 0 < np.count_nonzero(words) <= _MOST_SPELLINGS:
            return None
        indices = words.nonzero()[0]
        rows, bits = (words[indices, None] >> np.arange(32, dtype=np.uint32) & 1).nonzero()
        if len(bits) > _MOST_SPELLINGS:
            return None
        spellings = {self._tokenizer.decode_bytes([token]): token for token in (indices[rows] * 32 + bits).tolist()}
        longest = max(spellings, key=len)
        return spellings[longest] if all(map(longest.startswith, spellings)) else None
