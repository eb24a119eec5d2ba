"""Text completions of one or more prompts: the request, and the reply whole or in chunks."""

import asyncio
import codecs
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import msgspec

from vlm.errors import RequestError
from vlm.outputs import CompletionOutput, Delta, PositionLogprobs, RequestOutput
from vlm.prompt import RawInput
from vlm.protocol.common import MAX_CHOICES_IN_ALL, Json, Unsupported, header, token_counts, usage
from vlm.protocol.encoding import encode_in_turns
from vlm.protocol.logprobs import completion_logprobs, prompt_logprobs
from vlm.protocol.responder import Responder, gather_or_cancel
from vlm.protocol.sampling import SamplingRequest, StreamOptions
from vlm.sampling_params import SamplingParams, check_bias_count
from vlm.sdk.reply import Reply, check_backlog

if TYPE_CHECKING:
    from vlm.tokenizer.base import Tokenizer

MAX_CHARACTERS_IN_ALL = 2**24  # of a list of prompts

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class CompletionRequest(SamplingRequest, frozen=True, kw_only=True):
    unsupported: ClassVar[Unsupported] = {
        **SamplingRequest.unsupported,
        "multi_modal_data": ({},),
        "prompt_embeds": (),
        "suffix": ("",),
    }

    prompt: str | list[int | str | list[int]]
    max_tokens: Annotated[int, msgspec.Meta(ge=0)] = 16
    echo: bool = False
    logprobs: Annotated[int, msgspec.Meta(ge=-1)] | None = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[str | list[int]]:
        prompt: Any = self.prompt
        return [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt

    def sampling_params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        # The engine scores a prompt on the way to its first token, which the reply then leaves out.
        overrides = {"max_tokens": self.max_tokens or 1, "logprobs": self.logprobs}
        if self.echo and self.logprobs is not None and "prompt_logprobs" not in self.sampling:
            overrides["prompt_logprobs"] = self.logprobs
        return self._sampling_params(defaults, **overrides)

    def raw_inputs(self) -> list[RawInput]:
        return [
            RawInput(prompt if isinstance(prompt, str) else {"prompt_token_ids": prompt}, self.add_special_tokens)
            for prompt in self.prompts
        ]

    def _client_fields(self) -> dict[str, str]:
        return super()._client_fields() | {"prompt_token_ids": "prompt"}

    def _check(self) -> None:
        super()._check()
        if not self.prompt:
            raise RequestError("the prompt is empty", "prompt")
        if isinstance(self.prompt, list) and len(set(map(type, self.prompt))) > 1:
            raise RequestError.about("prompt", "must be a string, a list of token ids, or a list of one of those")
        if not self.max_tokens and not self.echo:
            raise RequestError.about("max_tokens", "must be at least 1, unless echo is true")


class CompletionResponder(Responder[CompletionRequest]):
    _writers: list[list["_ChoiceWriter"]]  # by prompt, then by choice

    async def _start(self) -> None:
        request = self.request
        params = request.sampling_params(self._llm.sampling_defaults)
        if (choices := len(request.prompts) * params.n) > MAX_CHOICES_IN_ALL:
            raise RequestError(f"prompt and n ask for {choices} choices; the limit is {MAX_CHOICES_IN_ALL}", "prompt")
        if len(request.prompts) > 1 and sum(map(len, request.prompts)) > MAX_CHARACTERS_IN_ALL:
            raise RequestError.about("prompt", f"may hold at most {MAX_CHARACTERS_IN_ALL} characters in all")
        check_bias_count(len(request.logit_bias or ()), choices)
        self._header = header("cmpl", "text_completion", self._model)
        self._submit(request.raw_inputs(), params)
        self._writers = await gather_or_cancel(map(self._start_prompt, range(len(self._replies))))

    def _whole(self) -> Json:
        outputs = [reply.output for reply in self._replies]
        generated = None if self.request.max_tokens else 0  # an echo alone leaves its one token out
        return self._header | {"choices": self._whole_choices(outputs), "usage": usage(outputs, generated)}

    def _whole_choices(self, outputs: Sequence[RequestOutput]) -> Iterator[Json]:
        for output, writers in zip(outputs, self._writers, strict=True):
            for choice in output.outputs:
                written = writers[choice.index].write(choice, output)
                if output.prompt_logprobs is not None and "prompt_logprobs" in self.request.sampling:
                    written["prompt_logprobs"] = prompt_logprobs(output.prompt_logprobs)
                yield written

    async def _chunks(self) -> AsyncGenerator[Json, None]:
        options = self.request.stream_options or StreamOptions()
        prompt_lengths = [len(reply.output.prompt_token_ids) for reply in self._replies]
        scored: dict[int, RequestOutput] = {}  # each reply as of its first token, which brings its prompt's scores
        async with aclosing(_interleaved(self._replies)) as deltas:
            async for number, delta in deltas:
                writer = self._writers[number][delta.index]
                choice: Json | msgspec.Raw
                if writer.generated:
                    choice = writer.write(delta, None)
                else:
                    scored[number] = scored.get(number) or self._replies[number].output
                    choice = writer.write(delta, scored[number])
                    if self.request.logprobs is not None:
                        choice = msgspec.Raw(await encode_in_turns(choice))
                chunk = self._header | {"choices": [choice]}
                if options.include_usage and options.continuous_usage_stats:
                    chunk["usage"] = token_counts(prompt_lengths[number], writer.generated)
                yield chunk
        if options.include_usage:
            yield self._header | {"choices": [], "usage": self._usage()}

    async def _start_prompt(self, number: int) -> list["_ChoiceWriter"]:
        request, reply = self.request, self._replies[number]
        try:
            shows_prompt = request.echo or request.return_token_ids or "prompt_logprobs" in request.sampling
            await self._start_reply(reply, prompt_copies=self._params.n if shows_prompt else 0)
        except RequestError as error:
            if len(self._replies) > 1 and error.param in ("prompt", "prompt_token_ids", "max_tokens"):
                raise error.in_item(f"prompt[{number}]") from None
            raise
        prompt = request.prompts[number] if request.echo else ""
        echo = prompt if isinstance(prompt, str) else await self._llm.detokenize(prompt)
        n = self._params.n
        return [_ChoiceWriter(request, number * n + index, echo, self._llm.tokenizer) for index in range(n)]

    def _usage(self) -> Json:
        generated = sum(writer.generated for writers in self._writers for writer in writers)
        return usage([reply.output for reply in self._replies], generated)


async def _interleaved(replies: Sequence[Reply]) -> AsyncGenerator[tuple[int, Delta], None]:
    """Each delta as it comes, with the number of its reply."""
    if len(replies) == 1:  # the usual case needs no task and no queue
        async for delta in replies[0].deltas():
            yield 0, delta
        return
    arrivals: asyncio.Queue[tuple[int, Delta] | asyncio.Task[None]] = asyncio.Queue()

    async def read(number: int) -> None:
        async with aclosing(replies[number].deltas()) as deltas:
            async for delta in deltas:
                check_backlog(arrivals.qsize())
                arrivals.put_nowait((number, delta))

    readers = [asyncio.create_task(read(number)) for number in range(len(replies))]
    for reader in readers:
        reader.add_done_callback(arrivals.put_nowait)
    try:
        for _ in readers:
            while isinstance(item := await arrivals.get(), tuple):
                yield item
            item.result()
    finally:
        for reader in readers:
            reader.cancel()
        await asyncio.gather(*readers, return_exceptions=True)


class _ChoiceWriter:
    """Turns one choice, whole or delta by delta, into JSON, and keeps count of its tokens and text offsets."""

    def __init__(self, request: CompletionRequest, index: int, echo: str, tokenizer: "Tokenizer") -> None:
        """`echo` is the text that goes before the reply."""
        self._request = request
        self._index = index
        self._echo = echo
        self._tokenizer = tokenizer
        self._utf8 = _Utf8Decoder(errors="replace")
        self._offset = len(echo)
        self.generated = 0

    def write(self, new: CompletionOutput | Delta, prompt: RequestOutput | None) -> Json:
        """The JSON of one piece. `prompt` is given with the first piece only, which echoes it.

        That piece may be long, so its logprobs are left for `encode_in_turns` to make.
        """
        request = self._request
        if not request.max_tokens:  # only an echo was asked for
            new = Delta(new.index, finish_reason="length")
        self.generated += len(new.token_ids)
        choice = {
            "index": self._index,
            "text": self._echo + new.text if prompt else new.text,
            "logprobs": None if request.logprobs is None else self._logprobs(new, prompt, request.logprobs),
            "finish_reason": new.finish_reason,
            "stop_reason": new.stop_reason,
        }
        if request.return_token_ids:
            choice["token_ids"] = new.token_ids
            if prompt:
                choice["prompt_token_ids"] = prompt.prompt_token_ids
        return choice

    def _logprobs(self, new: CompletionOutput | Delta, prompt: RequestOutput | None, top: int) -> Json:
        token_ids: Iterable[int] = new.token_ids
        offsets: Iterable[int] = map(self._advance, new.token_ids)
        runs: list[Iterable[PositionLogprobs | None]] = [new.logprobs or ()]
        if prompt and prompt.prompt_logprobs and self._request.echo:
            token_ids = chain(prompt.prompt_token_ids, token_ids)
            offsets = chain(self._offsets_in_echo(prompt.prompt_token_ids), offsets)
            runs.insert(0, prompt.prompt_logprobs)
        tokens = (self._tokenizer.token_bytes(token_id).decode(errors="replace") for token_id in token_ids)
        if prompt:
            return {"tokens": tokens, "text_offset": offsets} | completion_logprobs(runs, top, lazy=True)
        return {"tokens": list(tokens), "text_offset": list(offsets)} | completion_logprobs(runs, top, lazy=False)

    def _advance(self, token_id: int) -> int:
        """Move past a token of the reply, and return the offset at which its text begins."""
        start = self._offset
        hidden = token_id in self._tokenizer.control_ids and self._request.sampling.get("skip_special_tokens", True)
        self._offset += len(self._utf8.decode(b"" if hidden else self._tokenizer.token_bytes(token_id)))
        return start

    def _offsets_in_echo(self, token_ids: list[int]) -> Iterator[int]:
        """Each prompt token's offset in the echo. What the tokenizer added, a BOS token or a space, has no width."""
        utf8, offset = _Utf8Decoder(errors="replace"), 0
        for token_id in token_ids:
            yield offset
            piece = utf8.decode(self._tokenizer.token_bytes(token_id))
            if self._echo.startswith(piece, offset):
                offset += len(piece)
            elif token_id not in self._tokenizer.control_ids:
                offset = min(offset + len(piece.removeprefix(" ")), len(self._echo))
