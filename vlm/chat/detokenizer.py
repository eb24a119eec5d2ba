"""Turns one choice's tokens into reasoning, text and tool calls as they arrive."""

import codecs

from vlm.chat.reasoning.splitter import ReasoningSplitter
from vlm.chat.stops import StopFilter
from vlm.chat.tools.parser import CallParser
from vlm.outputs import Delta, FinishReason
from vlm.sampling_params import SamplingParams
from vlm.tokenizer.base import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    def __init__(
        self,
        index: int,
        tokenizer: Tokenizer,
        params: SamplingParams,
        parser: CallParser | None = None,
        splitter: ReasoningSplitter | None = None,
    ) -> None:
        self._index = index
        self._tokenizer = tokenizer
        self._params = params
        self._parser = parser
        self._splitter = splitter
        if parser and params.structured_outputs:
            parser.expect_structured_output()
        self._utf8 = _Utf8Decoder(errors="replace")  # holds the first bytes of a character until the rest come
        self._stops = StopFilter(tuple(params.stop), params.include_stop_str_in_output) if params.stop else None
        self._token_count = 0

    @property
    def reasoning_tokens(self) -> int:
        return self._splitter.reasoning_tokens if self._splitter else 0

    def add_token(
        self, token_id: int, finish_reason: FinishReason | None = None, stop_token_id: int | None = None
    ) -> Delta:
        """The delta for the next token. It has a finish reason if the engine gave one, or at a stop string."""
        last, splitter = finish_reason is not None, self._splitter
        self._token_count += 1
        if splitter:
            splitter.advance(None if finish_reason == "stop" else token_id)
        stop_reason = "repetition_detected" if finish_reason == "repetition" else stop_token_id
        delta = Delta(
            self._index, self._text(token_id, finish_reason), [], [token_id], None, finish_reason, stop_reason
        )

        if splitter:
            delta.reasoning, delta.text = splitter.split(delta.text, last)
        if self._parser:
            delta.text, delta.tool_calls = self._parser.feed(delta.text)
            if last:
                delta.text += self._parser.flush()
            if finish_reason == "stop":
                delta.finish_reason = self._parser.reason_at_stop
        # Only the answer's text is searched: a stop string would leave reasoning with no answer, or a broken call.
        if self._stops:
            may_stop, text_ends = self._token_count > self._params.min_tokens, last or bool(delta.tool_calls)
            delta.text = self._stops.feed(delta.text, may_stop=may_stop, last=text_ends)
            if self._stops.matched:
                delta.tool_calls, delta.finish_reason, delta.stop_reason = [], "stop", self._stops.matched
        return delta

    def _text(self, token_id: int, finish_reason: FinishReason | None) -> str:
        params, splitter = self._params, self._splitter
        hidden_stop = finish_reason == "stop" and not params.include_stop_str_in_output
        in_answer = splitter is None or splitter.answering
        if self._parser and in_answer and not hidden_stop and token_id in self._parser.marker_texts:
            return self._utf8.decode(b"", True) + self._parser.marker_texts[token_id]
        skipped = params.skip_special_tokens and token_id in self._tokenizer.control_ids
        hidden = hidden_stop or (skipped and not (splitter and splitter.at_marker))
        return self._utf8.decode(b"" if hidden else self._tokenizer.token_bytes(token_id), finish_reason is not None)
