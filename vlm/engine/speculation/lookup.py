"""Guesses a reply's next tokens from a text that it seems to be copying: its own context, or a prediction.

Tokens are held as the characters of a string, so that `str.find` does the searching and there is no index to build.
"""

from collections.abc import Iterable
from typing import NamedTuple

LEARNING_RATE = 0.1
LEAST_CHANCE = 0.1  # a less likely draft is not worth its row on any device
# In a prediction, measured in tokens from where the reply last followed it:
_NEAR = 16  # one token is evidence enough this close
_FAR = 8192  # and nothing further is searched
_SURE_RUN = 4  # this many equal tokens move that place, however far


def as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


class Guess(NamedTuple):
    """Some next tokens of a reply."""

    tokens: list[int]
    chances: list[float]  # for each, that it and all before it are right


class _Lookup:
    """A place in a text. Each new token shows whether the place was right, so chances are learned without drafting."""

    def __init__(self, text: str, hit_rates: list[float]) -> None:
        self._text = text
        self._at = -1  # the index of the token that is expected next, or -1
        self._run = 0  # how many tokens before it equal the reply's last
        self._hit_rates = hit_rates  # after a run of 0, 1, 2-3, 4-7, 8-15, and 16 or more

    @property
    def chance(self) -> float:
        """That the next token is the expected one."""
        return self._hit_rates[_bucket(self._run)] if 0 <= self._at < len(self._text) else 0

    def guess(self, limit: int) -> Guess:
        guess, chance = Guess([], []), 1.0
        for run, character in enumerate(self._continuation(limit), self._run):
            if (chance := chance * self._hit_rates[_bucket(run)]) < LEAST_CHANCE:
                break
            guess.tokens.append(ord(character))
            guess.chances.append(chance)
        return guess

    def _continuation(self, limit: int) -> str:
        return self._text[self._at : self._at + limit]

    def _follow(self, character: str) -> bool:
        """Move past a new token if it is the expected one, and lose the place if not."""
        if not 0 <= self._at < len(self._text):
            return False
        hit, bucket = self._text[self._at] == character, _bucket(self._run)
        self._hit_rates[bucket] += LEARNING_RATE * (hit - self._hit_rates[bucket])
        self._at, self._run = (self._at + 1, self._run + 1) if hit else (-1, 0)
        return hit


def _bucket(run: int) -> int:
    return run.bit_length() if run < 16 else 5


class ContextLookup(_Lookup):
    """Expects what followed the latest of the longest earlier occurrences of the last tokens, in prompt or reply."""

    def __init__(self, prompt: str, lengths: range) -> None:
        """`lengths` are those of the n-grams to look for."""
        super().__init__(prompt, [0, 0.15, 0.3, 0.55, 0.75, 0.9])
        self._lengths = lengths

    def catch_up(self, tokens: list[int]) -> None:
        """Take in those of the sequence's tokens that are new."""
        if not (new := as_text(tokens[len(self._text) :])):
            return
        self._text = text = self._text + new
        if all(map(self._follow, new)):
            return
        end = len(text) - 1
        for length in self._lengths:
            if (found := text.rfind(text[-length:], 0, end)) < 0:
                break
            self._at = end = found + length
            self._run = length

    def _continuation(self, limit: int) -> str:
        # A copy that reaches the end of the text goes on to copy itself.
        return (super()._continuation(limit) * limit)[:limit]


class PredictionLookup(_Lookup):
    """Follows a text that the reply is expected to repeat, and finds its place again after each difference."""

    def __init__(self, prediction: str) -> None:
        super().__init__(prediction, [0.5, 0.7, 0.85, 0.9, 0.95, 0.95])
        self._at = self._anchor = 0  # the anchor is where the reply last surely followed it
        self._recent = ""  # the reply's last tokens
        self._used: set[int] = set()

    def observe(self, token: int) -> bool:
        """Take in the reply's next token. True if a token of the prediction foretold it, and foretold none before."""
        self._recent = self._recent[1 - 2 * _SURE_RUN :] + chr(token)
        if not self._follow(chr(token)):
            self._realign()
            return False
        if self._run >= _SURE_RUN or 0 < self._at - self._anchor <= _NEAR:
            self._anchor = self._at
        is_new = self._at not in self._used
        self._used.add(self._at)
        return is_new

    def _realign(self) -> None:
        text, anchor = self._text, self._anchor
        self._at, self._run = anchor + 1, 0  # unless something is found: one token has replaced another
        if (found := text.find(self._recent[-1], anchor, anchor + _NEAR)) >= 0:
            self._at, self._run = found + 1, 1
        for length in range(2, len(self._recent) + 1):
            ending = self._recent[-length:]
            found = text.find(ending, max(0, anchor - length), anchor + _FAR)
            if found < 0 and (found := text.rfind(ending, max(0, anchor - _FAR), anchor)) < 0:
                break
            self._at, self._run = found + length, length
