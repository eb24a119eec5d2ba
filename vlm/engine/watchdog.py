"""Notices work that never ends."""

import threading
from collections.abc import Callable

_TICK_SECONDS = 0.5


class Watchdog:
    """Each `with` block may last `timeout` seconds. It counts ticks, so time spent suspended does not count."""

    def __init__(self, timeout: float, on_expiry: Callable[[], None]) -> None:
        self._block: list[float] | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._watch, args=(timeout, on_expiry), name="vlm-watchdog", daemon=True).start()

    def __enter__(self) -> None:
        self._block = [0.0]

    def __exit__(self, *_: object) -> None:
        self._block = None

    def close(self) -> None:
        self._closed.set()

    def _watch(self, timeout: float, on_expiry: Callable[[], None]) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            if block := self._block:
                block[0] += _TICK_SECONDS
                # A silent rank is reported a little sooner, and by name.
                if block[0] > timeout + 2 * _TICK_SECONDS:
                    on_expiry()
                    return
