"""Carries an engine's updates from a reading thread to the event loops that wait for them."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol

from vlm.engine.client import EngineClient
from vlm.engine.messages import Abort, EnableStats, Failure, Message, Stats, Update
from vlm.errors import EngineError
from vlm.outputs import Delta

if TYPE_CHECKING:
    from vlm.sdk.generation import Generation

# What one request can hear from the engine: a token, its own failure, or the engine's death.
EngineOutput = Update | Failure | EngineError
Receiver = Callable[[EngineOutput], None]


class Tracker(Protocol):
    """Follows one request, on its event loop."""

    def on_token(self, update: Update, delta: Delta) -> None:
        """One choice has a new token."""

    def on_ended_early(self, reason: str) -> None:
        """The unfinished choices have ended with "abort" or "error"."""


class Observer(Protocol):
    """Follows an engine and its requests, as the server's metrics do."""

    def track(self, generation: "Generation") -> Tracker:
        """A request has just been sent to its replica."""

    def on_stats(self, stats: Stats) -> None:
        """A replica has sent new stats. Called on the reading thread."""

    def on_replica_lost(self, replica: int | None) -> None:
        """One replica has died, or with None all of them. Called on the reading thread."""


class Dispatcher:
    def __init__(self, engine: EngineClient, check_process: Callable[[], None]) -> None:
        self.check_process = check_process
        self.error: EngineError | None = None
        self.observer: Observer | None = None
        self._engine = engine
        self._receivers: dict[str, tuple[asyncio.AbstractEventLoop, Receiver]] = {}
        threading.Thread(target=self._read, name="vlm-updates", daemon=True).start()

    def watch(self, observer: Observer) -> None:
        """Set the observer. Until then the engine reports no stats, and no request is tracked."""
        self.observer = observer
        self.send(EnableStats())

    def subscribe(self, request_id: str, receive: Receiver) -> None:
        """Have `receive` called on the running event loop with each output of this request."""
        self._receivers[request_id] = (asyncio.get_running_loop(), receive)
        # Checked second: a death is then either seen here, or announced to this receiver.
        self.check_alive()

    def unsubscribe(self, request_id: str) -> None:
        self._receivers.pop(request_id, None)

    def check_alive(self) -> None:
        self.check_process()
        if self.error:
            raise EngineError(*self.error.args)

    def send(self, message: Message) -> int:
        """Send to the engine, and return the replica that a request went to."""
        with suppress(EngineError):  # the reading thread tells every receiver of a death
            self.check_process()
            return self._engine.send(message)
        return 0

    def _read(self) -> None:
        try:
            while True:
                updates = self._engine.poll()
                # Before the tokens, so that whoever has a reply finds it in the metrics.
                if self.observer and updates.stats:
                    self.observer.on_stats(updates.stats)
                if self.observer and updates.lost_replica is not None:
                    self.observer.on_replica_lost(updates.lost_replica)
                self._post((update.id, update) for update in updates.tokens)
                self._post((failure.id, failure) for failure in updates.failures)
        except Exception as error:  # whatever ends this thread, nobody may be left waiting
            self.error = error if isinstance(error, EngineError) else EngineError(f"lost the engine: {error!r}")
            self._post((request_id, EngineError(*self.error.args)) for request_id in list(self._receivers))
            if self.observer:
                self.observer.on_replica_lost(None)

    def _post(self, outputs: Iterable[tuple[str, EngineOutput]]) -> None:
        """Hand outputs to their receivers. Each loop is woken once, however many of its requests the step advanced."""
        batches: defaultdict[asyncio.AbstractEventLoop, list[tuple[Receiver, EngineOutput]]] = defaultdict(list)
        for request_id, output in outputs:
            if subscription := self._receivers.get(request_id):
                loop, receive = subscription
                if loop.is_closed():
                    self.unsubscribe(request_id)
                    self.send(Abort(request_id))
                else:
                    batches[loop].append((receive, output))
        for loop, batch in batches.items():
            with suppress(RuntimeError):  # it closed just now, which the next step will see
                loop.call_soon_threadsafe(_deliver, batch)


def _deliver(batch: list[tuple[Receiver, EngineOutput]]) -> None:
    for receive, output in batch:
        receive(output)
