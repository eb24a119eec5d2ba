"""Answers rows with an engine that the job itself starts, on this machine or on Ray."""

import asyncio
import logging
import random
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from os import PathLike
from typing import Any, Self

import msgspec

from vlm.batch.identity import engine_identity
from vlm.batch.rows import CHAT, RESPONSES, Body, Outcome, shortened
from vlm.chat.reasoning.syntax import OFF
from vlm.config import EngineConfig
from vlm.errors import EngineError, OverloadedError, RequestError
from vlm.protocol.chat import ChatRequest, ChatResponder
from vlm.protocol.common import ModelNotFoundError, describe_error
from vlm.protocol.completions import CompletionRequest, CompletionResponder
from vlm.protocol.responder import Responder
from vlm.protocol.responses.reply import ResponsesResponder
from vlm.protocol.responses.request import ResponsesMapping
from vlm.sdk.async_llm import ImageThrottle
from vlm.sdk.serving import ServingLLM

MAX_PIXEL_BYTES = 2**29  # of the open rows' tiles; further rows wait before they load their images
_ROWS_LOADING_AT_ONCE = 16
_FIRST_DELAY, _LONGEST_DELAY = 0.05, 5.0


class LocalBackend:
    """Options are the fields of `EngineConfig`. The model is loaded only while this is entered."""

    def __init__(
        self, model: str | PathLike[str], *, served_model_name: str | Sequence[str] | None = None, **options: Any
    ) -> None:
        self._config = EngineConfig.from_options(model=model, **options)
        names = [served_model_name] if isinstance(served_model_name, str) else served_model_name or []
        self._names = self._config.served_names(names if self._config.lora_module else [*names, self._config.model])
        self._llm: ServingLLM | None = None

    def identity(self) -> Mapping[str, Any]:
        return engine_identity(self._config)

    def use_version_1_replies(self) -> None:
        """A job that the first release began has reasoning in its replies' text, so its remaining rows must too."""
        self._config = msgspec.structs.replace(self._config, reasoning_parser=OFF)

    def __enter__(self) -> Self:
        throttle = _PixelThrottle()
        self._llm = ServingLLM(image_throttle=throttle, **msgspec.structs.asdict(self._config))
        throttle.allowance = self._llm.image_allowance
        return self

    def __exit__(self, *_: object) -> None:
        if self._llm:
            self._llm.close()
        self._llm = None

    @asynccontextmanager
    async def session(self) -> AsyncIterator[None]:
        with nullcontext() if self._llm else self:
            yield

    @property
    def concurrency(self) -> int:
        """Twice what can run, so that a prepared row is waiting whenever one ends."""
        return 2 * self._config.max_num_seqs * self._config.data_parallel_size

    async def answer(self, body: Body, endpoint: str = CHAT) -> Outcome:
        assert self._llm
        replicas, delay = self._config.data_parallel_size, _FIRST_DELAY
        while True:
            try:
                # In a task of its own, whose end releases the row's pixels.
                return Outcome(200, await asyncio.create_task(self._reply(self._llm, body, endpoint)))
            except OverloadedError:
                # The job's other rows hold the room, and will finish. Jitter keeps those that wait from colliding.
                await asyncio.sleep(delay * random.uniform(0.5, 1))
                delay = min(2 * delay, _LONGEST_DELAY)
            except EngineError:
                # While the engine lives, only the row's replica has died, and another one takes the row.
                replicas -= 1
                if self._llm.error or not replicas:
                    raise
            except ModelNotFoundError:
                asked, running = shortened(str(body["model"])), self._names[0]
                message = f"the row asks for the model {asked!r}, and the job runs {running!r}"
                message += "" if self._config.lora_module else "; see --served-model-name"
                return Outcome.failure(message, 404, "model")
            except RequestError as error:
                return Outcome(400, describe_error(error))
            except Exception as error:  # were it to stop the job, no run would ever get past this row
                if self._llm.error:
                    raise EngineError(*self._llm.error.args) from error
                logging.getLogger("vlm").exception("A row failed")
                return Outcome.failure(f"internal error: {error!r}", 500)

    async def _reply(self, llm: ServingLLM, body: Body, endpoint: str) -> Body:
        responder: Responder
        if endpoint == CHAT:
            responder = ChatResponder(ChatRequest.parse(body, self._names), llm, self._names[0])
        elif endpoint == RESPONSES:
            mapping = await asyncio.to_thread(ResponsesMapping, body, self._names)
            responder = ResponsesResponder(mapping, llm, self._names[0])
        else:
            responder = CompletionResponder(CompletionRequest.parse(body, self._names), llm, self._names[0])
        try:
            return await responder.whole()
        finally:
            responder.abort()


class _PixelThrottle(ImageThrottle):
    """Bounds the decoded pixels of a job's open rows. A row's pixels count until its task ends."""

    def __init__(self) -> None:
        self._loading = asyncio.Semaphore(_ROWS_LOADING_AT_ONCE)
        self.allowance = 0  # a GPU's host may have room for more than MAX_PIXEL_BYTES
        self._pixel_bytes = 0
        self._released = asyncio.Event()

    @asynccontextmanager
    async def admit(self) -> AsyncIterator[None]:
        async with self._loading:
            while self._pixel_bytes >= max(MAX_PIXEL_BYTES, self.allowance):
                self._released.clear()
                await self._released.wait()
            yield

    def hold(self, pixel_bytes: int) -> None:
        task = asyncio.current_task()
        assert task
        self._pixel_bytes += pixel_bytes
        task.add_done_callback(lambda _: self._release(pixel_bytes))

    def _release(self, pixel_bytes: int) -> None:
        self._pixel_bytes -= pixel_bytes
        self._released.set()
