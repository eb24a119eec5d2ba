"""Carries an engine's updates from a reading thread to the event loops that wait for them."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Protocol

from vlm.engine.client import EngineClient
from vlm.engine.messages import Abort, Failure, Message, Stats, Update, Watch
from vlm.errors import EngineError
from vlm.outputs import Delta
from vlm.sdk.generation import Generation

News = Update | Failure | EngineError
Receiver = Callable[[News], None]


class Tracker(Protocol):
    """Follows one request, on its event loop."""

    def token(self, update: Update, delta: Delta) -> None: ...

    def cut_short(self, reason: str) -> None:
        """The unfinished choices have ended with "abort" or "error"."""


class Observer(Protocol):
    def track(self, generation: Generation) -> Tracker:
        """A request has just been sent to its replica."""

    def note(self, stats: Stats) -> None: ...

    def lose(self, replica: int | None) -> None:
        """One replica has died, or all of them."""


class Dispatcher:
    def __init__(self, engine: EngineClient) -> None:
        self.error: EngineError | None = None
        self.observer: Observer | None = None
        self._engine = engine
        self._receivers: dict[str, tuple[asyncio.AbstractEventLoop, Receiver]] = {}
        threading.Thread(target=self._read, name="vlm-updates", daemon=True).start()

    def watch(self, observer: Observer) -> None:
        """Until this is called, the engine reports no stats and no request is tracked."""
        self.observer = observer
        self.send(Watch())

    def subscribe(self, request_id: str, receive: Receiver) -> None:
        self._receivers[request_id] = (asyncio.get_running_loop(), receive)
        # Checked second: a death is then either seen here, or announced to this receiver.
        self.check_alive()

    def unsubscribe(self, request_id: str) -> None:
        self._receivers.pop(request_id, None)

    def check_alive(self) -> None:
        if self.error:
            raise EngineError(*self.error.args)

    def send(self, message: Message) -> int:
        # The reading thread tells every receiver of a death.
        with suppress(EngineError):
            return self._engine.send(message)
        return 0

    def _read(self) -> None:
        try:
            while True:
                updates = self._engine.poll()
                # Before the tokens, so that whoever has a reply finds it in the metrics.
                if self.observer and updates.stats:
                    self.observer.note(updates.stats)
                if self.observer and updates.lost_replica is not None:
                    self.observer.lose(updates.lost_replica)
                self._post((update.id, update) for update in updates.tokens)
                self._post((failure.id, failure) for failure in updates.failures)
        except Exception as error:  # whatever ends this thread, nobody may be left waiting
            self.error = error if isinstance(error, EngineError) else EngineError(f"lost the engine: {error!r}")
            self._post((request_id, EngineError(*self.error.args)) for request_id in list(self._receivers))
            if self.observer:
                self.observer.lose(None)

    def _post(self, news: Iterable[tuple[str, News]]) -> None:
        """Wake each loop once, however many of its requests the step advanced."""
        batches: defaultdict[asyncio.AbstractEventLoop, list[tuple[Receiver, News]]] = defaultdict(list)
        for request_id, item in news:
            if subscription := self._receivers.get(request_id):
                loop, receive = subscription
                if loop.is_closed():
                    self.unsubscribe(request_id)
                    self.send(Abort(request_id))
                else:
                    batches[loop].append((receive, item))
        for loop, batch in batches.items():
            with suppress(RuntimeError):  # it closed just now, which the next step will see
                loop.call_soon_threadsafe(_deliver, batch)


def _deliver(batch: list[tuple[Receiver, News]]) -> None:
    for receive, item in batch:
        receive(item)
