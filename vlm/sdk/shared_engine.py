"""Steps one engine for all the calls that are open on an `LLM`, and gives each the news of its own requests."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from vlm.engine.client import EngineClient
from vlm.engine.messages import Failure
from vlm.errors import EngineError, VLMError
from vlm.sdk.generation import Generation

# Where a call finds its requests that have ended: each one's engine id, and what cut it short, if anything.
Inbox = deque[tuple[str, Failure | VLMError | None]]


class Stepper:
    def __init__(self, engine: EngineClient) -> None:
        self.lock = threading.RLock()  # never held while an iterator waits for its caller or its input
        self.closed = False
        self._engine = engine
        self._running: dict[str, tuple[Generation, Inbox]] = {}
        self._abandoned: deque[str] = deque()
        self._busy = False

    def check_open(self) -> None:
        if self.closed:
            raise EngineError("this LLM has been closed")

    def submit(self, generation: Generation, inbox: Inbox) -> None:
        with self._turn():
            self._running[generation.engine_id] = (generation, inbox)
            generation.submit(self._engine.send)

    def wait(self, inbox: Inbox) -> None:
        """Step until a request of this inbox has ended. One must be running."""
        while not inbox:
            with self._turn():
                if not inbox:  # another thread may have stepped while this one waited for its turn
                    self._step()

    def abandon(self, engine_ids: Iterable[str]) -> None:
        """Never waits: the garbage collector may close an iterator on any thread, even in the middle of a step."""
        self._abandoned.extend(engine_ids)
        if self.lock.acquire(blocking=False):
            try:
                if not self._busy:
                    with suppress(EngineError), self._turn():
                        pass
            finally:
                self.lock.release()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self.lock:
            self.check_open()
            if self._busy:
                raise VLMError("the LLM cannot be used during its own step, as from a validator or a signal handler")
            try:
                self._busy = True
                self._abort_abandoned()
                yield
                self._abort_abandoned()
            finally:
                self._busy = False

    def _abort_abandoned(self) -> None:
        while self._abandoned:
            if entry := self._running.pop(self._abandoned.popleft(), None):
                entry[0].abort()

    def _step(self) -> None:
        try:
            updates = self._engine.poll()
            for failure in updates.failures:
                if failure.id in self._running:
                    self._running.pop(failure.id)[1].append((failure.id, failure))
            for update in updates.tokens:
                if (entry := self._running.get(update.id)) and entry[0].advance(update) and entry[0].finished:
                    entry[1].append((update.id, None))
                    del self._running[update.id]
        except EngineError:
            raise  # every other call will hear of it from the engine
        except BaseException as error:
            # The step's tokens may be lost, so no open request can be trusted to be whole, or ever to end.
            cause = f"another call on this LLM was interrupted by {type(error).__name__}, and tokens may have been lost"
            for engine_id, (_, inbox) in self._running.items():
                inbox.append((engine_id, VLMError(cause)))
            self._abandoned.extend(self._running)
            raise
