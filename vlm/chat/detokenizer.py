"""Turns one choice's tokens into text and tool calls as they arrive."""

import codecs

from vlm.chat.stops import StopFilter
from vlm.chat.tools.parser import CallParser
from vlm.outputs import Delta, FinishReason
from vlm.sampling_params import SamplingParams
from vlm.tokenizer.base import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    def __init__(
        self, index: int, tokenizer: Tokenizer, params: SamplingParams, parser: CallParser | None = None
    ) -> None:
        self._index = index
        self._tokenizer = tokenizer
        self._params = params
        self._parser = parser
        if parser and params.structured_outputs:
            parser.expect_structured_output()
        self._utf8 = _Utf8Decoder(errors="replace")  # holds the first bytes of a character until the rest come
        self._stops = StopFilter(tuple(params.stop), params.include_stop_str_in_output) if params.stop else None
        self._token_count = 0

    def add_token(
        self, token_id: int, finish_reason: FinishReason | None = None, stop_token_id: int | None = None
    ) -> Delta:
        """The delta for the next token. It has a finish reason if the engine gave one, or at a stop string."""
        params, last = self._params, finish_reason is not None
        self._token_count += 1
        hidden_stop = finish_reason == "stop" and not params.include_stop_str_in_output
        if self._parser and not hidden_stop and token_id in self._parser.marker_texts:
            text = self._utf8.decode(b"", True) + self._parser.marker_texts[token_id]
        else:
            hidden = hidden_stop or (params.skip_special_tokens and token_id in self._tokenizer.control_ids)
            text = self._utf8.decode(b"" if hidden else self._tokenizer.token_bytes(token_id), last)
        stop_reason = "repetition_detected" if finish_reason == "repetition" else stop_token_id
        delta = Delta(self._index, text, [], [token_id], None, finish_reason, stop_reason)

        if self._parser:
            delta.text, delta.tool_calls = self._parser.feed(text)
            if last:
                delta.text += self._parser.flush()
            if finish_reason == "stop":
                delta.finish_reason = self._parser.reason_at_stop
        # Only the text is searched: a stop string inside a call would leave arguments that do not parse.
        if self._stops:
            delta.text = self._stops.feed(delta.text, may_stop=self._token_count > params.min_tokens, last=last)
            if self._stops.matched:
                delta.tool_calls, delta.finish_reason, delta.stop_reason = [], "stop", self._stops.matched
        return delta
