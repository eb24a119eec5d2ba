"""One request to an `AsyncLLM`."""

from collections.abc import AsyncIterator, Generator
from typing import Any

from vlm.outputs import Delta, RequestOutput


class Reply:
    """Await it for the whole answer, or iterate over it or its `deltas()` to stream."""

    request_id: str

    async def start(self) -> None:
        """Check and submit the request, if that has not been done. Raises `RequestError` for a bad one."""
        raise NotImplementedError

    def deltas(self) -> AsyncIterator[Delta]:
        """What is new, choice by choice. Leaving early aborts the request."""
        raise NotImplementedError

    def __aiter__(self) -> AsyncIterator[RequestOutput]:
        raise NotImplementedError

    def __await__(self) -> Generator[Any, None, RequestOutput]:
        raise NotImplementedError

    @property
    def output(self) -> RequestOutput:
        """The answer as far as it has been read. It exists once the request has started."""
        raise NotImplementedError

    def abort(self) -> None:
        raise NotImplementedError
