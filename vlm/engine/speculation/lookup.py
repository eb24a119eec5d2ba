"""Guesses a reply's next tokens from a text that it seems to be copying: its own context, or a prediction.

Tokens are held as the characters of a string, so that `str.find` does the searching and there is no index to build.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

LEARNING_RATE = 0.1  # of a plain share of hits
_RUN_RATE, _TOKEN_RATE = 0.2, 1.0  # of log-odds
_MOST_LEARNED = 128  # tokens at once, when a busy engine has not asked for drafts for a while
LEAST_CHANCE = 0.1  # a less likely draft is not worth its row on any device
# In a prediction, measured in tokens from where the reply last followed it:
_NEAR = 16  # one token is evidence enough this close
_FAR = 8192  # and nothing further is searched
_SURE_RUN = 4  # this many equal tokens move that place, however far
_NO_TOKEN = chr(0x10FFFF)


def as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


class Guess(NamedTuple):
    """Some next tokens of a reply."""

    tokens: list[int]
    chances: list[float]  # for each, that it and all before it are right


class _Lookup:
    """A place in a text. Each new token shows whether the place was right, so chances are learned without drafting.

    A chance's log-odds have a term for the run, and one each for the expected token and the two before it. Those
    learn where markup copies and where it does not: in `<loc_75>`, all but the number.
    """

    def __init__(self, text: str, hit_rates: list[float]) -> None:
        """`hit_rates` are first beliefs, after a run of 0, 1, 2-3, 4-7, 8-15, and 16 or more."""
        self._text = text
        self._at = -1  # the index of the token that is expected next, or -1
        self._run = 0  # how many tokens before it equal the reply's last
        self._recent = _NO_TOKEN * 2  # the reply's last tokens
        self._run_odds = [math.log(rate / (1 - rate)) for rate in hit_rates]
        self._token_odds: tuple[dict[str, float], ...] = ({}, {}, {})

    @property
    def chance(self) -> float:
        """That the next token is the expected one."""
        if not 0 <= self._at < len(self._text):
            return 0
        return self._chance(self._run, self._recent[-2:] + self._text[self._at])

    def guess(self, limit: int) -> Guess:
        guess, chance, last = Guess([], []), 1.0, self._recent
        for run, character in enumerate(self._continuation(limit), self._run):
            last = last[-2:] + character
            if (chance := chance * self._chance(run, last)) < LEAST_CHANCE:
                break
            guess.tokens.append(ord(character))
            guess.chances.append(chance)
        return guess

    def _chance(self, run: int, last: str) -> float:
        first, second, third = self._token_odds
        odds = self._run_odds[_bucket(run)] + first.get(last[0], 0) + second.get(last[1], 0) + third.get(last[2], 0)
        return 1 / (1 + math.exp(-odds))

    def _continuation(self, limit: int) -> str:
        return self._text[self._at : self._at + limit]

    def _follow(self, character: str) -> bool:
        """Move past a new token. False if it is not the expected one, which it is then taken to have replaced."""
        before, hit = self._recent[-2:], False
        if 0 <= self._at < len(self._text):
            expected = self._text[self._at]
            hit = expected == character
            error = hit - self._chance(self._run, before + expected)
            self._run_odds[_bucket(self._run)] += _RUN_RATE * error
            for odds, token in zip(self._token_odds, before + expected, strict=True):
                odds[token] = odds.get(token, 0) + _TOKEN_RATE * error
            self._at, self._run = self._at + 1, self._run + 1 if hit else 0
        self._recent = self._recent[1 - 2 * _SURE_RUN :] + character
        return hit


def _bucket(run: int) -> int:
    return run.bit_length() if run < 16 else 5


class ContextLookup(_Lookup):
    """Expects what followed the latest of the longest earlier occurrences of the last tokens, in prompt or reply."""

    def __init__(self, prompt: str, lengths: range) -> None:
        """`lengths` are those of the n-grams to look for."""
        super().__init__(prompt, [0.05, 0.15, 0.3, 0.55, 0.75, 0.9])
        self._lengths = lengths

    def catch_up(self, tokens: list[int], most_learned: int = _MOST_LEARNED) -> None:
        """Take in those of the sequence's tokens that are new, and learn from the last of them."""
        if len(tokens) == len(self._text):
            return
        new = as_text(tokens[len(self._text) :])
        if len(new) > most_learned:
            self._text, self._at, new = self._text + new[:-most_learned], -1, new[-most_learned:]
            self._recent = _NO_TOKEN * 2 + self._text[-2:]
        self._text += new
        for known, character in enumerate(new, len(self._text) - len(new) + 1):
            if not self._follow(character):
                self._realign(known)

    def _realign(self, known: int) -> None:
        """Look for the n-grams that end the text's first `known` tokens."""
        text, end = self._text, known - 1
        for length in self._lengths:
            if (found := text.rfind(text[max(0, known - length) : known], 0, end)) < 0:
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
        self._used: set[int] = set()

    def observe(self, token: int) -> bool:
        """Take in the reply's next token. True if a token of the prediction foretold it, and foretold none before."""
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
