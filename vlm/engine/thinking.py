"""Steers a reply while it thinks: holds its grammar back until the answer, and ends its thinking at the budget."""

from collections.abc import Callable, Collection, Iterable

from vlm.engine.matcher import Matcher
from vlm.tokenizer.thinking import ANSWER, Progress, Thinking


class Thinker:
    """One choice, until it is `done`. `matcher` is then its place in the grammar, if it has one."""

    def __init__(
        self,
        thinking: Thinking,
        vocab_size: int,
        end_tokens: Collection[int],
        new_matcher: Callable[[], Matcher] | None = None,
    ) -> None:
        self._thinking, self._vocab_size, self._end_tokens = thinking, vocab_size, end_tokens
        self._new_matcher = new_matcher
        self._progress = Progress(thinking.start)
        self._free_masks: dict[int, bytes] = {}  # by state
        self.matcher = new_matcher() if new_matcher else None

    @property
    def done(self) -> bool:
        state = self._progress.state
        return state == ANSWER or (state >= self._thinking.closed and not self._new_matcher)

    @property
    def error(self) -> str | None:
        return self.matcher.error if self.matcher else None

    def may_steer(self, ahead: int) -> bool:
        """Whether a mask may be needed for the next token, or for any of the `ahead` that follow it."""
        budget = self._thinking.budget
        return self._new_matcher is not None or (budget is not None and self._progress.tokens + ahead >= budget)

    def masks(self, drafts: list[int]) -> list[bytes]:
        """The mask for the next token, then the mask after each draft for as long as the reply would be thinking."""
        thinking, progress = self._thinking, self._progress
        if not thinking.inside(progress.state):
            return [self._mask_outside(progress.state)]
        masks = [self._mask_inside(progress)]
        for draft in drafts:
            if not thinking.inside((progress := thinking.after(progress, draft)).state):
                break
            masks.append(self._mask_inside(progress))
        return masks

    def consume(self, token: int) -> bool:
        """Move past a token of the reply. False if there is then an `error`."""
        thinking, before = self._thinking, self._progress.state
        self._progress = thinking.after(self._progress, token)
        after = self._progress.state
        if not self._new_matcher:
            return True
        if after == ANSWER:
            assert self.matcher
            return self.matcher.consume(token)
        if before < thinking.opened <= after:
            self.matcher = self._new_matcher()
        elif after < thinking.opened and self.matcher:  # so far the reply may be the opener, the answer, or either
            if self.matcher.mask()[token >> 3] >> (token & 7) & 1:
                return self.matcher.consume(token)
            self.matcher = None
        return True

    def _mask_inside(self, progress: Progress) -> bytes:
        thinking, state = self._thinking, progress.state
        if thinking.budget is not None and progress.tokens >= thinking.budget:
            return self._changed(self._mask_of(False), [thinking.closing[state - thinking.opened]], True)
        if state not in self._free_masks:
            # Under a grammar the reply may not end before it has answered, nor may one token both close and answer.
            overruns = [token for token, following in thinking.moves[state].items() if following == ANSWER]
            banned = [*self._end_tokens, *overruns] if self._new_matcher else []
            self._free_masks[state] = self._changed(self._mask_of(True), banned, False)
        return self._free_masks[state]

    def _mask_outside(self, state: int) -> bytes:
        """What the answer may begin with, and what leads on to the block or away from it."""
        if not self._new_matcher:
            return self._mask_of(True)
        moves = self._thinking.moves[state]
        mask = self.matcher.mask() if self.matcher else self._mask_of(False)
        mask = self._changed(mask, (token for token in moves if moves[token] == ANSWER), False)
        return self._changed(mask, (token for token in moves if moves[token] > state), True)

    def _mask_of(self, allowed: bool) -> bytes:
        """Every token or none, in whole 32-bit words as a grammar's masks are."""
        return ((allowed << self._vocab_size) - allowed).to_bytes(-(-self._vocab_size // 32) * 4, "little")

    def _changed(self, mask: bytes, tokens: Iterable[int], allowed: bool) -> bytes:
        bits = bytearray(mask)
        for token in tokens:
            if token < self._vocab_size:
                bits[token >> 3] = bits[token >> 3] & ~(1 << (token & 7)) | allowed << (token & 7)
        return bytes(bits)
