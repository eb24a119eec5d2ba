"""The life of one request to any API that generates: start it, then give the reply whole or in chunks."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Generic, TypeVar

import msgspec

from vlm.errors import RequestError
from vlm.prompt import PromptInput
from vlm.protocol.common import Fault, Json, openai_error
from vlm.protocol.encoding import encode_in_turns
from vlm.protocol.sampling import SamplingRequest
from vlm.sampling_params import SamplingParams
from vlm.sdk.reply import Reply
from vlm.sdk.serving import ServingLLM

MAX_REPLY_ENTRIES = 2**23  # tokens and their alternatives; one with its logprob takes about 70 bytes of JSON
_PROMPTS_PREPARED_AT_ONCE = 2  # of one request, so that its thousand do not queue ahead of another's one

T = TypeVar("T")
RequestT = TypeVar("RequestT", bound=SamplingRequest)


class Responder(ABC, Generic[RequestT]):
    """Call `whole`, `encoded` or `stream`, and `abort` however that ends. Errors name the client's own fields."""

    typed_events = False  # whether a stream names each event by its chunk's type, and ends without [DONE]
    _reserves_reply = True  # whether `max_tokens` must fit the context, or only caps the reply

    # Set by `_submit`.
    _params: SamplingParams
    _least_tokens: int  # that each choice is sure to have

    def __init__(self, request: RequestT, llm: ServingLLM, model: str) -> None:
        """`model` is the name that the reply gives."""
        self.request = request
        self._llm = llm
        self._model = model
        self._replies: list[Reply] = []
        self._entries = 0

    async def whole(self) -> Json:
        return msgspec.json.decode(await self.encoded())

    async def encoded(self) -> bytes:
        """The whole reply as JSON. A large one is made in turns with the loop's other work."""
        with self._client_field_names():
            await self._start()
            await gather_or_cancel(map(self._wait_for_end, self._replies))
            return await encode_in_turns(self._whole())

    async def stream(self) -> AsyncGenerator[Json, None]:
        """The reply's chunks. A bad request fails here, before the first, while an HTTP status can still say so."""
        with self._client_field_names():
            await self._start()
        return self._chunks()

    def error_chunks(self, fault: Fault) -> Iterator[Json]:
        """What ends a stream that fails after its status has been sent."""
        yield openai_error(fault)

    def abort(self) -> None:
        for reply in self._replies:
            reply.abort()

    def _client_field_names(self) -> AbstractContextManager[None]:
        return self.request.client_field_names()

    def _submit(self, prompts: Sequence[PromptInput], params: SamplingParams) -> None:
        request, self._params = self.request, params
        # Only what the reply is sure to hold is counted beforehand, as clients ask for far more tokens than they get.
        # Lengths and logprobs past their own limits have their own errors.
        least = (params.ignore_eos and params.max_tokens) or params.min_tokens
        self._least_tokens = least if least < self._llm.max_model_len else 0
        if self._least_tokens and not request.stream:
            self._llm.check_logprobs(params)
            self._count_entries(len(prompts) * params.n * self._least_tokens, params.logprobs)
        turns = asyncio.Semaphore(_PROMPTS_PREPARED_AT_ONCE)
        submit = partial(self._llm.submit, priority=request.priority, cache_salt=request.cache_salt, turns=turns)
        self._replies = [
            submit(prompt, params, stream=request.stream, reserves_reply=self._reserves_reply) for prompt in prompts
        ]

    async def _start_reply(self, reply: Reply, prompt_copies: int) -> None:
        """`prompt_copies` is how many times the reply will show its prompt, or its prompt's scores."""
        await reply.start()
        if prompt_copies:
            self._count_entries(prompt_copies * len(reply.output.prompt_token_ids), self._params.prompt_logprobs)

    async def _wait_for_end(self, reply: Reply) -> None:
        counted = self._params.n * self._least_tokens
        async for _ in reply.deltas():  # read, or they would pile up
            if (counted := counted - 1) < 0:
                self._count_entries(1, self._params.logprobs)

    def _count_entries(self, tokens: int, alternatives: int | None) -> None:
        self._entries += tokens * (1 + (self._llm.vocab_size if alternatives == -1 else alternatives or 0))
        if self._entries > MAX_REPLY_ENTRIES:
            raise RequestError(
                f"the reply would hold more than {MAX_REPLY_ENTRIES} tokens and logprobs; "
                "ask for fewer choices, tokens or logprobs, or stream it"
            )

    @abstractmethod
    async def _start(self) -> None:
        """Call `_submit`, then `_start_reply` for each of `_replies`."""

    @abstractmethod
    def _whole(self) -> Json:
        """The finished reply, for `encode_in_turns`."""

    @abstractmethod
    def _chunks(self) -> AsyncGenerator[Json, None]: ...


async def gather_or_cancel(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """As `asyncio.gather`, but the first failure ends the others."""
    first, *others = awaitables
    if not others:  # the usual case needs no task
        return [await first]
    tasks = [asyncio.ensure_future(each) for each in (first, *others)]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
