"""Where a reply's thinking begins and ends, as a state machine over tokens.

The engine steers by it and the detokenizer splits by it, so they cannot disagree. States come in three runs: the opener
is being matched, then the closer is, and then a few line breaks may precede the answer.
"""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from vlm.tokenizer.base import Tokenizer

ANSWER = -1  # the last state
_GAP_TOKENS = 2


class Progress(NamedTuple):
    state: int
    tokens: int = 0  # since the opener
    closer_tokens: int = 0  # the last of those, which have begun the closer or completed it

    @property
    def reasoning_tokens(self) -> int:
        return self.tokens - self.closer_tokens


class Thinking(msgspec.Struct, frozen=True):
    # For each state, where tokens lead. Any other token goes on thinking inside the block, and is the answer outside.
    moves: list[dict[int, int]]
    opened: int  # the first state inside the block
    closed: int  # and the first after it
    closing: list[int]  # for each state inside the block, a token that goes on with the closer
    start: int = 0
    call: int | None = None  # a token that ends the block and begins a tool call
    budget: int | None = None

    def inside(self, state: int) -> bool:
        return self.opened <= state < self.closed

    def after(self, progress: Progress, token: int) -> Progress:
        state, tokens, closer_tokens = progress
        if not self.inside(state):
            return Progress(self.moves[state].get(token, ANSWER), tokens, closer_tokens)
        if token == self.call:
            return Progress(ANSWER, tokens)
        following = self.moves[state].get(token, self.opened)
        closes = following > state or following == ANSWER
        return Progress(following, tokens + 1, closer_tokens + 1 if closes else int(following > self.opened))

    @classmethod
    def between(cls, opener: str, closer: str, tokenizer: Tokenizer, vocab_size: int) -> "Thinking":
        """A marker that the tokenizer has a token for counts only as that token. Any other is matched as text."""
        breaks = (token for text in ("\n", "\n\n") for token in tokenizer.encode(text) if token < vocab_size)
        # The text of each token that may matter.
        pieces = {token: text for token in breaks if set(text := _text(tokenizer, token)) == {"\n"}}
        newlines = list(pieces)
        opener, closer = (_with_token(marker, tokenizer, vocab_size, pieces) for marker in (opener, closer))
        if len(opener + closer) > 2:
            ends = {opener[-1], closer[0], closer[-1]}
            for token in set(range(vocab_size)) - tokenizer.control_ids - pieces.keys():
                text = _text(tokenizer, token)
                if text and (text in opener or text in closer or text.isspace() or not ends.isdisjoint(text)):
                    pieces[token] = text

        opened, closed = len(opener), len(opener + closer)
        moves = [_moves((opener + closer)[:state], opener, closer, pieces) for state in range(closed)]
        moves += [dict.fromkeys(newlines, closed + 1 + index) for index in range(_GAP_TOKENS)] + [{}]
        closing = [
            max((len(text), token) for token, text in pieces.items() if closer.startswith(text, matched))[1]
            for matched in range(len(closer))
        ]
        return cls(moves, opened, closed, closing)


def _text(tokenizer: Tokenizer, token: int) -> str:
    """One character for each byte. Markers are ASCII."""
    return tokenizer.token_bytes(token).decode("ascii", "replace")


def _with_token(marker: str, tokenizer: Tokenizer, vocab_size: int, pieces: dict[int, str]) -> str:
    """The marker with one character, which only that token writes, for an added token that it begins with."""
    for length in range(len(marker), 1, -1):
        if (token := tokenizer.added_tokens.get(marker[:length], vocab_size)) < vocab_size:
            pieces[token] = chr(0xE000 + len(pieces))
            return pieces[token] + marker[length:]
    return marker


def _moves(written: str, opener: str, closer: str, pieces: Mapping[int, str]) -> dict[int, int]:
    """Where each token leads after `written`, leaving out those that lead where any other text would."""
    usual = len(opener) if written.startswith(opener) else None
    states = ((token, _state(written + text, opener, closer)) for token, text in pieces.items())
    return {token: state for token, state in states if state is not None and state != usual}


def _state(reply: str, opener: str, closer: str) -> int | None:
    """The state after a reply's first text. None if that is an answer with no thinking."""
    reply = reply.lstrip()
    if not reply.startswith(opener):
        return len(reply) if opener.startswith(reply) else None
    thought, found, rest = reply.removeprefix(opener).partition(closer)
    if found:
        return ANSWER if rest.strip("\n") else len(opener + closer)
    return len(opener) + next(size for size in reversed(range(len(closer))) if thought.endswith(closer[:size]))
