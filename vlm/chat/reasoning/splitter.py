"""Separates one choice's reasoning from its answer as the tokens arrive."""

from vlm.chat.reasoning.style import ThinkingPlan
from vlm.tokenizer.thinking import ANSWER, Progress, Thinking


class ReasoningSplitter:
    """For each token call `advance`, and then `split` with its text. The space around the markers is dropped."""

    def __init__(self, thinking: Thinking, plan: ThinkingPlan, keeps_answer_space: bool) -> None:
        """`keeps_answer_space` is for a structured output, which may have to begin with a space."""
        self._thinking, self._syntax = thinking, plan.syntax
        self._progress = Progress(thinking.start)
        self._before = thinking.start  # the state before the last token
        self._is_marker = False  # whether the last token is part of a marker, or of the space around one
        self._held = ""  # text that may be part of a marker
        self._space = ""  # that ends the reasoning so far, and is shown only if more follows
        self._reasoning_begun = plan.continued
        self._keeps_answer_space, self._strips_answer = keeps_answer_space, False

    @property
    def reasoning_tokens(self) -> int:
        return self._progress.reasoning_tokens

    @property
    def at_marker(self) -> bool:
        """Whether `split` needs the last token's text even if it is a special token."""
        return self._is_marker

    @property
    def answering(self) -> bool:
        return self._progress.state == ANSWER

    def advance(self, token: int | None) -> None:
        """None is for the token that stops the reply, which changes nothing."""
        self._before = state = self._progress.state
        self._is_marker = state != ANSWER and token in self._thinking.moves[state]
        if state != ANSWER and token is not None:
            self._progress = self._thinking.after(self._progress, token)

    def split(self, text: str, last: bool) -> tuple[str, str]:
        """What can now be shown of the reasoning, and of the answer."""
        thinking, before, after = self._thinking, self._before, self._progress.state
        text, self._held = self._held + text, ""
        if before == ANSWER or before >= thinking.closed:
            return "", "" if self._is_marker else self._answer(text)
        if before < thinking.opened:
            if not self._is_marker or (last and 0 <= after < thinking.opened):
                return "", text
            if 0 <= after < thinking.opened:
                self._held = text
                return "", ""
            text = text.partition(self._syntax.opener)[2]
        if thinking.inside(after):
            decided = len(text) - (0 if last else after - thinking.opened)
            self._held = text[decided:]
            return self._reasoning(text[:decided]), ""
        self._strips_answer = not self._keeps_answer_space
        if not self._is_marker:  # a call has ended the block
            return "", text
        reasoning, _, answer = text.partition(self._syntax.closer)
        return self._reasoning(reasoning), self._answer(answer) if after == ANSWER else ""

    def _reasoning(self, text: str) -> str:
        text = self._space + text if self._reasoning_begun else text.lstrip()
        shown = text.rstrip()
        self._space = text[len(shown) :]
        self._reasoning_begun |= bool(shown)
        return shown

    def _answer(self, text: str) -> str:
        if self._strips_answer:
            text = text.lstrip()
            self._strips_answer = not text
        return text
