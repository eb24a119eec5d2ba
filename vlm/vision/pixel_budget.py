"""A bound on the pixels that are unpacked at once: a file of a few kilobytes can take a gigabyte to decode."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class PixelBudget:
    def __init__(self, pixels: int) -> None:
        self._free = self._capacity = pixels
        self._front = threading.Lock()  # held while waiting, so that small images cannot starve a large one
        self._released = threading.Condition()

    @contextmanager
    def holding(self, pixels: int) -> Iterator[None]:
        pixels = min(pixels, self._capacity)
        with self._front, self._released:
            self._released.wait_for(lambda: self._free >= pixels)
            self._free -= pixels
        try:
            yield
        finally:
            with self._released:
                self._free += pixels
                self._released.notify()
