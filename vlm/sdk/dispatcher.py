"""Carries an engine's updates from a reading thread to the event loops that wait for them."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress

from vlm.engine.client import EngineClient
from vlm.engine.messages import Abort, Failure, Request, Update
from vlm.errors import EngineError

News = Update | Failure | EngineError
Receiver = Callable[[News], None]


class Dispatcher:
    def __init__(self, engine: EngineClient) -> None:
        self.error: EngineError | None = None
        self._engine = engine
        self._receivers: dict[str, tuple[asyncio.AbstractEventLoop, Receiver]] = {}
        threading.Thread(target=self._read, name="vlm-updates", daemon=True).start()

    def subscribe(self, request_id: str, receive: Receiver) -> None:
        self._receivers[request_id] = (asyncio.get_running_loop(), receive)
        # Checked second: a death is then either seen here, or announced to this receiver.
        self.check_alive()

    def unsubscribe(self, request_id: str) -> None:
        self._receivers.pop(request_id, None)

    def check_alive(self) -> None:
        if self.error:
            raise EngineError(*self.error.args)

    def send(self, message: Request | Abort) -> None:
        # The reading thread tells every receiver of a death.
        with suppress(EngineError):
            self._engine.send(message)

    def _read(self) -> None:
        try:
            while True:
                updates = self._engine.poll()
                self._post((update.id, update) for update in updates.tokens)
                self._post((failure.id, failure) for failure in updates.failures)
        except Exception as error:  # whatever ends this thread, nobody may be left waiting
            self.error = error if isinstance(error, EngineError) else EngineError(f"lost the engine: {error!r}")
            self._post((request_id, EngineError(*self.error.args)) for request_id in list(self._receivers))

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
