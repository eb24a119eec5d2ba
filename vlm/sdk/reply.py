"""One request to an `AsyncLLM`."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from vlm.engine.messages import Failure, Update
from vlm.errors import EngineError, RequestError, VLMError
from vlm.outputs import Delta, RequestOutput
from vlm.sdk.dispatcher import Dispatcher, EngineOutput, Tracker

if TYPE_CHECKING:
    from vlm.sdk.generation import Generation

MAX_UNREAD_TOKENS = 2**17  # of one of the server's streams


def check_backlog(unread: int) -> None:
    if unread > MAX_UNREAD_TOKENS:
        raise RequestError(f"the stream is read too slowly: more than {MAX_UNREAD_TOKENS} tokens are waiting")


class Reply:
    """Await it for the whole answer, or iterate over it or its `deltas()` to stream. Use it from one event loop."""

    def __init__(
        self,
        request_id: str,
        prepare: Callable[[], Awaitable["Generation"]],
        dispatcher: Dispatcher,
        bounds_backlog: bool = False,
    ) -> None:
        self.request_id = request_id
        self._bounds_backlog = bounds_backlog
        self._prepare = prepare
        self._dispatcher = dispatcher
        self._generation: Generation | None = None
        self._tracker: Tracker | None = None
        self._starting = asyncio.Lock()
        self._unread: deque[Delta] = deque()
        self._progressed = asyncio.Event()  # set by each delta, and by the end
        self._ended = asyncio.Event()
        self._aborted = False
        self._error: VLMError | None = None

    async def start(self) -> None:
        """Check and submit the request, if that has not been done. Raises `RequestError` for a bad one."""
        self._dispatcher.check_process()
        async with self._starting:
            if self._generation:
                return
            self._generation = generation = await self._prepare()  # AsyncLLM._prepare
            if self._aborted:
                self.abort()
                return
            try:
                self._dispatcher.subscribe(generation.engine_id, self._receive)
            except EngineError as error:
                self._receive(error)
                raise
            generation.submit(self._dispatcher.send)
            if observer := self._dispatcher.observer:
                self._tracker = observer.track(generation)
            if generation.constrained:
                # Only the engine can find a grammar too costly, and it has by the first token.
                try:
                    await self._progressed.wait()
                except asyncio.CancelledError:
                    self.abort()
                    raise
                if self._error and not self._unread:
                    raise self._error

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        """Each new piece of each choice. Leaving early aborts the request."""
        try:
            await self.start()
            while self._unread or not self._ended.is_set():
                if self._unread:
                    yield self._unread.popleft()
                else:
                    self._progressed.clear()
                    await self._progressed.wait()
            if self._error:
                raise self._error
        finally:
            self.abort()

    async def __aiter__(self) -> AsyncGenerator[RequestOutput, None]:
        """The whole output so far, each time that it has grown."""
        async with aclosing(self.deltas()) as deltas:
            async for _ in deltas:
                self._unread.clear()
                yield self.output

    def __await__(self) -> Generator[Any, None, RequestOutput]:
        return self._whole().__await__()

    async def _whole(self) -> RequestOutput:
        try:
            await self.start()
            await self._ended.wait()
        finally:
            self.abort()
        if self._error:
            raise self._error
        return self.output

    @property
    def output(self) -> RequestOutput:
        """The answer so far, which may be ahead of the deltas that have been read."""
        if self._generation is None:
            raise VLMError("the request has not started; await reply.start() first")
        return self._generation.snapshot()

    def abort(self) -> None:
        """End the unfinished choices with the reason "abort"."""
        self._aborted = True
        if self._generation and not self._ended.is_set():
            self._unread += self._generation.abort()
            if self._tracker:
                self._tracker.on_ended_early("abort")
            self._end()

    def _receive(self, output: EngineOutput) -> None:
        assert self._generation
        if self._ended.is_set():
            return
        if not isinstance(output, Update):
            self._error = self._generation.error_for(output) if isinstance(output, Failure) else output
            if self._tracker:
                self._tracker.on_ended_early("error")
            self._end()
        elif delta := self._generation.advance(output):
            if self._tracker:
                self._tracker.on_token(output, delta)
            self._unread.append(delta)
            self._progressed.set()
            if delta.finish_reason and self._generation.finished:
                self._end()
            elif self._bounds_backlog and len(self._unread) > MAX_UNREAD_TOKENS:
                self._end_if_behind()

    def _end_if_behind(self) -> None:
        try:
            check_backlog(len(self._unread))
        except RequestError as error:
            self._error = error
            self.abort()
            self._unread.clear()

    def _end(self) -> None:
        assert self._generation
        self._dispatcher.unsubscribe(self._generation.engine_id)
        self._ended.set()
        self._progressed.set()
