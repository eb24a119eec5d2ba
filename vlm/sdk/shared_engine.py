"""One engine, shared by all the calls that are open on an `LLM`. Whichever call is waiting steps it for them all."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

from vlm.engine.client import EngineClient
from vlm.engine.messages import Failure
from vlm.errors import EngineError, VLMError

if TYPE_CHECKING:
    from vlm.sdk.generation import Generation

# One call's requests that have ended: each one's engine id, and what cut it short, if anything.
FinishedQueue = deque[tuple[str, Failure | VLMError | None]]


class _Running(NamedTuple):
    generation: "Generation"
    finished: FinishedQueue


class SharedEngine:
    def __init__(self, engine: EngineClient, check_process: Callable[[], None]) -> None:
        self.lock = threading.RLock()  # never held while an iterator waits for its caller or its input
        self.closed = False
        self._engine = engine
        self._check_process = check_process
        self._running: dict[str, _Running] = {}  # by engine id
        self._to_abort: deque[str] = deque()
        self._in_use = False

    def check_open(self) -> None:
        self._check_process()
        if self.closed:
            raise EngineError("this LLM has been closed")

    def submit(self, generation: "Generation", finished: FinishedQueue) -> None:
        with self._exclusive():
            self._running[generation.engine_id] = _Running(generation, finished)
            generation.submit(self._engine.send)

    def step_for(self, finished: FinishedQueue) -> None:
        """Step once, unless `finished` holds a request. One that reports to it must be running."""
        with self._exclusive():
            if not finished:  # another thread may have stepped while this one waited for its turn
                self._step()

    def abort_soon(self, engine_ids: Iterable[str]) -> None:
        """Abort these requests now if the engine is free, or else when it next is.

        This never waits: the garbage collector may close an iterator on any thread, even in the middle of a step.
        """
        self._to_abort.extend(engine_ids)
        if self.lock.acquire(blocking=False):
            try:
                if not self._in_use:
                    with suppress(EngineError), self._exclusive():
                        pass
            finally:
                self.lock.release()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Hold the engine for one operation, and send the pending aborts before and after it."""
        with self.lock:
            self.check_open()
            if self._in_use:
                raise VLMError("the LLM cannot be used during its own step, as from a validator or a signal handler")
            try:
                self._in_use = True
                self._send_aborts()
                yield
                self._send_aborts()
            finally:
                self._in_use = False

    def _send_aborts(self) -> None:
        while self._to_abort:
            if request := self._running.pop(self._to_abort.popleft(), None):
                request.generation.abort()

    def _step(self) -> None:
        try:
            updates = self._engine.poll()
            for failure in updates.failures:
                if request := self._running.pop(failure.id, None):
                    request.finished.append((failure.id, failure))
            for update in updates.tokens:
                request = self._running.get(update.id)
                if request and request.generation.advance(update) and request.generation.finished:
                    request.finished.append((update.id, None))
                    del self._running[update.id]
        except EngineError:
            raise  # every other call will hear of it from the engine
        except BaseException as error:
            # The step's tokens may be lost, so no open request can be trusted to be whole, or ever to end.
            cause = f"another call on this LLM was interrupted by {type(error).__name__}, and tokens may have been lost"
            for engine_id, request in self._running.items():
                request.finished.append((engine_id, VLMError(cause)))
            self._to_abort.extend(self._running)
            raise
