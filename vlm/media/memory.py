"""Bounds the memory that images take while they are decoded, and returns it afterwards."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


class PixelBudget:
    """A semaphore that counts pixels, and serves its waiters in turn. Up to `exempt` pixels never wait."""

    def __init__(self, pixels: int, exempt: int = 0) -> None:
        self._free = self._capacity = pixels
        self._exempt = exempt
        self._first_in_line = threading.Lock()  # held while waiting, so that small images cannot starve a large one
        self._released = threading.Condition()

    @contextmanager
    def holding(self, pixels: int) -> Iterator[None]:
        if pixels <= self._exempt:
            yield
            return
        pixels = min(pixels, self._capacity)
        with self._first_in_line, self._released:
            self._released.wait_for(lambda: self._free >= pixels)
            self._free -= pixels
        try:
            yield
        finally:
            with self._released:
                self._free += pixels
                self._released.notify()


def return_freed_memory() -> None:
    """glibc keeps what a thread has freed, for as long as any block beyond it is in use."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def keep_little_freed_memory() -> None:
    """Fix two thresholds that glibc would raise after large blocks, until each thread kept 64 MiB that no trim frees.

    It holds for the whole process, so only the server asks for it.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**22)
        mallopt(_M_TRIM_THRESHOLD, 2**23)
