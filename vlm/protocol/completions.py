"""A text completion of one or more prompts, whole or in chunks."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING

from vlm.errors import RequestError
from vlm.outputs import Delta
from vlm.protocol.completion_choice import ChoiceWriter
from vlm.protocol.completion_request import CompletionRequest
from vlm.protocol.logprobs import prompt_logprobs
from vlm.protocol.replies import Json, counts, header, usage
from vlm.protocol.sampling import StreamOptions

if TYPE_CHECKING:
    from vlm.sdk import Reply
    from vlm.sdk.serving import ServingLLM


class Completion:
    """Call `start`, then `whole` or `chunks`, and `abort` however that ends."""

    def __init__(self, request: CompletionRequest, llm: "ServingLLM", model: str) -> None:
        self._request = request
        self._llm = llm
        self._header = header("cmpl", "text_completion", model)
        self._replies = request.send_to(llm)
        self._writers: list[list[ChoiceWriter]] = []

    async def start(self) -> None:
        self._writers = await asyncio.gather(*map(self._start, range(len(self._replies))))

    def abort(self) -> None:
        for reply in self._replies:
            reply.abort()

    async def whole(self) -> Json:
        choices = []
        for reply, writers in zip(self._replies, self._writers, strict=True):
            output, scores = await reply, {}
            if output.prompt_logprobs is not None and "prompt_logprobs" in self._request.sampling:
                scores = {"prompt_logprobs": prompt_logprobs(output.prompt_logprobs)}
            choices += [writers[choice.index].write(choice, output) | scores for choice in output.outputs]
        return self._header | {"choices": choices, "usage": self._usage()}

    async def chunks(self) -> AsyncGenerator[Json, None]:
        options = self._request.stream_options or StreamOptions()
        prompt_lengths = [len(reply.output.prompt_token_ids) for reply in self._replies]
        async with aclosing(_interleaved(self._replies)) as deltas:
            async for number, delta in deltas:
                writer = self._writers[number][delta.index]
                choice = writer.write(delta, None if writer.generated else self._replies[number].output)
                chunk = self._header | {"choices": [choice]}
                if options.include_usage and options.continuous_usage_stats:
                    chunk["usage"] = counts(prompt_lengths[number], writer.generated)
                yield chunk
        if options.include_usage:
            yield self._header | {"choices": [], "usage": self._usage()}

    async def _start(self, number: int) -> list[ChoiceWriter]:
        request, reply = self._request, self._replies[number]
        try:
            await reply.start()
        except RequestError as error:
            if len(self._replies) > 1 and error.param in ("prompt", "prompt_token_ids", "max_tokens"):
                raise RequestError(f"prompt[{number}]: {error}", error.param) from None
            raise
        prompt = request.prompts[number] if request.echo else ""
        echo = prompt if isinstance(prompt, str) else await self._llm.detokenize(prompt)
        n = len(reply.output.outputs)
        return [ChoiceWriter(request, number * n + index, echo, self._llm.vocabulary) for index in range(n)]

    def _usage(self) -> Json:
        generated = sum(writer.generated for writers in self._writers for writer in writers)
        return usage([reply.output for reply in self._replies], generated)


async def _interleaved(replies: Sequence["Reply"]) -> AsyncGenerator[tuple[int, Delta], None]:
    """Each delta as it comes, with the number of its reply."""
    if len(replies) == 1:  # the usual case needs no task and no queue
        async for delta in replies[0].deltas():
            yield 0, delta
        return
    news: asyncio.Queue[tuple[int, Delta] | asyncio.Task[None]] = asyncio.Queue()

    async def read(number: int) -> None:
        async for delta in replies[number].deltas():
            news.put_nowait((number, delta))

    readers = [asyncio.create_task(read(number)) for number in range(len(replies))]
    for reader in readers:
        reader.add_done_callback(news.put_nowait)
    try:
        for _ in readers:
            while isinstance(item := await news.get(), tuple):
                yield item
            item.result()
    finally:
        for reader in readers:
            reader.cancel()
        await asyncio.gather(*readers, return_exceptions=True)
