"""Text completions of one or more prompts: the request, and the reply whole or in chunks."""

import asyncio
import codecs
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import msgspec

from vlm.errors import RequestError
from vlm.outputs import CompletionOutput, Delta, PositionLogprobs, RequestOutput
from vlm.prompt import RawInput
from vlm.protocol.common import Json, Unsupported, header, token_counts, usage
from vlm.protocol.logprobs import completion_logprobs, prompt_logprobs
from vlm.protocol.responder import Responder
from vlm.protocol.sampling import SamplingRequest, StreamOptions
from vlm.sampling_params import SamplingParams
from vlm.sdk.reply import Reply

if TYPE_CHECKING:
    from vlm.tokenizer.base import Tokenizer

MAX_CHOICES_IN_ALL = 1024  # prompts times n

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
        self._header = header("cmpl", "text_completion", self._model)
        self._replies = [
            self._llm.submit(prompt, params, priority=request.priority, cache_salt=request.cache_salt)
            for prompt in request.raw_inputs()
        ]
        self._writers = await asyncio.gather(*map(self._start_prompt, range(len(self._replies))))

    async def _whole(self) -> Json:
        choices = []
        for reply, writers in zip(self._replies, self._writers, strict=True):
            output, scores = await reply, {}
            if output.prompt_logprobs is not None and "prompt_logprobs" in self.request.sampling:
                scores = {"prompt_logprobs": prompt_logprobs(output.prompt_logprobs)}
            choices += [writers[choice.index].write(choice, output) | scores for choice in output.outputs]
        return self._header | {"choices": choices, "usage": self._usage()}

    async def _chunks(self) -> AsyncGenerator[Json, None]:
        options = self.request.stream_options or StreamOptions()
        prompt_lengths = [len(reply.output.prompt_token_ids) for reply in self._replies]
        async with aclosing(_interleaved(self._replies)) as deltas:
            async for number, delta in deltas:
                writer = self._writers[number][delta.index]
                choice = writer.write(delta, None if writer.generated else self._replies[number].output)
                chunk = self._header | {"choices": [choice]}
                if options.include_usage and options.continuous_usage_stats:
                    chunk["usage"] = token_counts(prompt_lengths[number], writer.generated)
                yield chunk
        if options.include_usage:
            yield self._header | {"choices": [], "usage": self._usage()}

    async def _start_prompt(self, number: int) -> list["_ChoiceWriter"]:
        request, reply = self.request, self._replies[number]
        try:
            await reply.start()
        except RequestError as error:
            if len(self._replies) > 1 and error.param in ("prompt", "prompt_token_ids", "max_tokens"):
                raise error.in_item(f"prompt[{number}]") from None
            raise
        prompt = request.prompts[number] if request.echo else ""
        echo = prompt if isinstance(prompt, str) else await self._llm.detokenize(prompt)
        n = len(reply.output.outputs)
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
        async for delta in replies[number].deltas():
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
        """The JSON of one piece. `prompt` is given with the first piece only, which echoes it."""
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
        token_ids, offsets = new.token_ids, list(map(self._advance, new.token_ids))
        positions: list[PositionLogprobs | None] = list(new.logprobs or ())
        if prompt and prompt.prompt_logprobs and self._request.echo:
            token_ids = prompt.prompt_token_ids + token_ids
            offsets = self._offsets_in_echo(prompt.prompt_token_ids) + offsets
            positions = prompt.prompt_logprobs + positions
        tokens = [self._tokenizer.token_bytes(token_id).decode(errors="replace") for token_id in token_ids]
        return {"tokens": tokens, "text_offset": offsets} | completion_logprobs(positions, top)

    def _advance(self, token_id: int) -> int:
        """Move past a token of the reply, and return the offset at which its text begins."""
        start = self._offset
        hidden = token_id in self._tokenizer.control_ids and self._request.sampling.get("skip_special_tokens", True)
        self._offset += len(self._utf8.decode(b"" if hidden else self._tokenizer.token_bytes(token_id)))
        return start

    def _offsets_in_echo(self, token_ids: list[int]) -> list[int]:
        """Each prompt token's offset in the echo. What the tokenizer added, a BOS token or a space, has no width."""
        utf8, offset, offsets = _Utf8Decoder(errors="replace"), 0, []
        for token_id in token_ids:
            offsets.append(offset)
            piece = utf8.decode(self._tokenizer.token_bytes(token_id))
            if self._echo.startswith(piece, offset):
                offset += len(piece)
            elif token_id not in self._tokenizer.control_ids:
                offset = min(offset + len(piece.removeprefix(" ")), len(self._echo))
        return offsets
