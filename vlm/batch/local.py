"""Answers rows with an engine that the job itself starts, on this machine or on Ray."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from os import PathLike
from typing import TYPE_CHECKING, Any, Self

import msgspec

from vlm.batch.identity import engine_identity
from vlm.batch.rows import CHAT, Body, Outcome
from vlm.config import EngineConfig
from vlm.errors import EngineError, RequestError
from vlm.protocol.chat import ChatRequest, chat_completion
from vlm.protocol.common import ModelNotFoundError, describe_error
from vlm.protocol.completions import Completion, CompletionRequest

if TYPE_CHECKING:
    from vlm.batch.paced import PacedLLM


class LocalBackend:
    """Options are the fields of `EngineConfig`. The model is loaded only while this is entered."""

    def __init__(
        self, model: str | PathLike[str], *, served_model_name: str | Sequence[str] | None = None, **options: Any
    ) -> None:
        self._config = EngineConfig.from_options(model=model, **options)
        names = [served_model_name] if isinstance(served_model_name, str) else served_model_name or []
        self._names = [*names, self._config.model]
        self._llm: PacedLLM | None = None

    def identity(self) -> Mapping[str, Any]:
        return engine_identity(self._config)

    def __enter__(self) -> Self:
        from vlm.batch.paced import PacedLLM  # imports torch, which a finished job can do without

        self._llm = PacedLLM(**msgspec.structs.asdict(self._config))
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
        replicas = self._config.data_parallel_size
        while True:
            try:
                return Outcome(200, await asyncio.create_task(self._reply(self._llm, body, endpoint)))
            except EngineError:
                # While the engine lives, only the row's replica has died, and another one takes the row.
                replicas -= 1
                if self._llm.error or not replicas:
                    raise
            except ModelNotFoundError:
                asked, running = body["model"], self._names[0]
                message = f"the row asks for the model {asked!r}, and the job runs {running!r}; see --served-model-name"
                return Outcome.failure(message, 404, "model")
            except RequestError as error:
                return Outcome(400, describe_error(error))
            except Exception as error:  # were it to stop the job, no run would ever get past this row
                if self._llm.error:
                    raise EngineError(*self._llm.error.args) from error
                logging.getLogger("vlm").exception("A row failed")
                return Outcome.failure(f"internal error: {error!r}", 500)

    async def _reply(self, llm: "PacedLLM", body: Body, endpoint: str) -> Body:
        if endpoint == CHAT:
            chat = ChatRequest.parse(body, self._names)
            with chat.own_words():
                return chat_completion(chat, await chat.send_to(llm), self._names[0])
        request = CompletionRequest.parse(body, self._names)
        with request.own_words():
            completion = Completion(request, llm, self._names[0])
            try:
                await completion.start()
                return await completion.whole()
            finally:
                completion.abort()
