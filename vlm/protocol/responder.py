"""The life of one request to any API that generates: start it, then give the reply whole or in chunks."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from typing import Generic, TypeVar

from vlm.protocol.common import Json
from vlm.protocol.sampling import SamplingRequest
from vlm.sdk.reply import Reply
from vlm.sdk.serving import ServingLLM

RequestT = TypeVar("RequestT", bound=SamplingRequest)


class Responder(ABC, Generic[RequestT]):
    """Call `whole` or `stream`, and `abort` however that ends. Errors name the fields that the client sent."""

    def __init__(self, request: RequestT, llm: ServingLLM, model: str) -> None:
        """`model` is the name that the reply gives."""
        self.request = request
        self._llm = llm
        self._model = model
        self._replies: list[Reply] = []

    async def whole(self) -> Json:
        with self.request.client_field_names():
            await self._start()
            return await self._whole()

    async def stream(self) -> AsyncGenerator[Json, None]:
        """The reply's chunks. A bad request fails here, before the first, while an HTTP status can still say so."""
        with self.request.client_field_names():
            await self._start()
        return self._chunks()

    def abort(self) -> None:
        for reply in self._replies:
            reply.abort()

    @abstractmethod
    async def _start(self) -> None:
        """Put a reply for each prompt in `_replies`, and start them."""

    @abstractmethod
    async def _whole(self) -> Json: ...

    @abstractmethod
    def _chunks(self) -> AsyncGenerator[Json, None]: ...
