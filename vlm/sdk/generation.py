"""One request in flight: the engine's updates go in, and deltas and outputs come out."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from vlm.chat.builder import TokenizedPrompt
from vlm.chat.detokenizer import Detokenizer
from vlm.chat.grammar.structured import parsed
from vlm.engine.messages import Abort, Failure, Request, Update
from vlm.errors import EngineError, RequestError, VLMError
from vlm.outputs import CompletionOutput, Delta, RequestMetrics, RequestOutput, ToolCall
from vlm.sampling_params import StructuredOutputsParams
from vlm.sdk.frontend import RequestOptions
from vlm.sdk.logprobs import PackedLogprobs, Scored, position_logprobs
from vlm.tokenizer.base import Tokenizer


class Generation:
    def __init__(
        self,
        request: Request,
        detokenizers: list[Detokenizer],
        tokenizer: Tokenizer,
        *,
        options: RequestOptions,
        reports_prediction: bool,
        prompt_param: str,
        arrival_time: float,
        tokenized: TokenizedPrompt,
        constraint: StructuredOutputsParams | None,
    ) -> None:
        self.constrained = request.grammar is not None
        self.fetch_seconds, self.decode_seconds = tokenized.fetch_seconds, tokenized.decode_seconds
        self._constraint = constraint
        self._prompt_param = prompt_param
        self.engine_id = request.id
        self.prompt_tokens = len(request.prompt.token_ids)
        self.pixel_bytes = sum(len(span.tile.pixels) for span in request.prompt.spans)
        self._request: Request | None = request
        self._detokenizers = detokenizers
        self._tokenizer = tokenizer
        self._packs_logprobs = options.packs_logprobs
        self._unfinished = len(detokenizers)
        self._reports_prediction = reports_prediction
        predicted = len(request.prediction) if reports_prediction else 0
        choices = [CompletionOutput(at, "", [], rejected_prediction_tokens=predicted) for at in range(self._unfinished)]
        if request.params.logprobs is not None and options.keeps_logprobs:
            choices = [replace(choice, cumulative_logprob=0.0, logprobs=self._logprobs(())) for choice in choices]
        self._output = RequestOutput(
            options.request_id,
            tokenized.text,
            request.prompt.token_ids,
            None,
            choices,
            False,
            0,
            RequestMetrics(arrival_time),
        )
        self._output.image_tokens = list(tokenized.image_tokens)

    @property
    def started(self) -> bool:
        """Whether any choice has a token."""
        return self._output.metrics.first_token_time is not None

    @property
    def finished(self) -> bool:
        return self._output.finished

    def submit(self, send: Callable[[Request | Abort], int]) -> None:
        """Send the request to the engine, and drop the reference to its pixels."""
        assert self._request
        self._send = send
        request, self._request = self._request, None
        self.replica = send(request)

    def advance(self, update: Update) -> Delta | None:
        """Add one token to the output. None for a token that the engine made before it heard of an abort."""
        if (choice := self._output.outputs[update.choice]).finished():
            return None
        if self._output.metrics.first_token_time is None:
            self._note_first_token(update)
        detokenizer = self._detokenizers[update.choice]
        delta = detokenizer.add_token(update.token_id, update.finish_reason, update.stop_token_id)
        choice.reasoning_tokens = detokenizer.reasoning_tokens
        if update.logprobs:
            delta.logprobs = self._logprobs([(update.token_id, update.logprobs)])
            if choice.cumulative_logprob is not None:
                choice.cumulative_logprob += update.logprobs.logprob
        if update.predicted and self._reports_prediction:
            choice.accepted_prediction_tokens += 1
            choice.rejected_prediction_tokens -= 1
        if delta.finish_reason and not update.finish_reason:  # a stop string, which the engine cannot see
            self._send(Abort(self.engine_id, update.choice))
        self._collect(delta)
        return delta

    def abort(self) -> list[Delta]:
        """End the unfinished choices, and return their last deltas."""
        deltas = [
            Delta(choice.index, finish_reason="abort") for choice in self._output.outputs if not choice.finished()
        ]
        for delta in deltas:
            self._collect(delta)
        if deltas and self._request is None:  # it has been submitted
            self._send(Abort(self.engine_id))
        return deltas

    def error_for(self, failure: Failure) -> VLMError:
        """The error to raise for a request that the engine has dropped."""
        if failure.replica_died:
            return EngineError(failure.message)
        if failure.too_large:
            return RequestError(failure.message, self._prompt_param)
        param = "structured_outputs" if self._constraint else "tools"
        return RequestError.about(param, failure.message, wording="the reply could not be kept to {field}: {cause}")

    def snapshot(self) -> RequestOutput:
        """The output so far, which later tokens will not change."""
        choices = [
            replace(
                choice,
                token_ids=choice.token_ids.copy(),
                logprobs=None if choice.logprobs is None else choice.logprobs.copy(),
                tool_calls=choice.tool_calls.copy(),
            )
            for choice in self._output.outputs
        ]
        return replace(self._output, outputs=choices)

    def _note_first_token(self, update: Update) -> None:
        output = self._output
        output.metrics = replace(output.metrics, first_token_time=time.time())
        output.num_cached_tokens = update.cached_tokens
        if update.prompt_logprobs is not None:
            scored = zip(output.prompt_token_ids, [None, *update.prompt_logprobs], strict=False)
            output.prompt_logprobs = self._logprobs(scored)

    def _logprobs(self, scored: Iterable[Scored]) -> Any:
        """A list of `PositionLogprobs`, or the server's stand-in for one."""
        if self._packs_logprobs:
            return PackedLogprobs(self._tokenizer, scored)
        return [position_logprobs(self._tokenizer, *each) for each in scored]

    def _collect(self, delta: Delta) -> None:
        """Append a delta to the output. Text comes in no other way, so a stream and a whole reply cannot differ."""
        choice = self._output.outputs[delta.index]
        choice.reasoning += delta.reasoning
        choice.text += delta.text
        choice.token_ids += delta.token_ids
        if delta.logprobs and choice.logprobs is not None:
            choice.logprobs.extend(delta.logprobs)
        for piece in delta.tool_calls:
            if piece.id and piece.name:
                choice.tool_calls.append(ToolCall(piece.id, piece.name, ""))
            call = choice.tool_calls[piece.index]
            choice.tool_calls[piece.index] = ToolCall(call.id, call.name, call.arguments + piece.arguments)
        if delta.finish_reason:
            choice.finish_reason, choice.stop_reason = delta.finish_reason, delta.stop_reason
            if self._constraint and delta.finish_reason == "stop" and not (choice.tool_calls or choice.stop_reason):
                choice.parsed = parsed(self._constraint, choice.text)
            self._unfinished -= 1
            if not self._unfinished:
                self._output.finished = True
                self._output.metrics = replace(self._output.metrics, finished_time=time.time())
