"""Tells a rank that is slow from one that is stuck."""

import threading
import time

# Between two looks. Less could be a thread that woke only to wait again.
_LEAST_SECONDS = 0.005


class WorkMeter:
    """Shows another thread whether the one inside a `with` block is computing.

    One kernel call can last minutes, so calls cannot be counted. But a CPU rank's thread uses processor time in every
    kernel, and sleeps while it waits for other ranks. A GPU's host spins as it waits, so this says nothing of a GPU.
    """

    def __init__(self) -> None:
        self._clock: int | None = None
        self._last_seconds = 0.0

    def __enter__(self) -> None:
        self._clock = _own_clock()

    def __exit__(self, *_: object) -> None:
        self._clock = None

    def has_advanced(self) -> bool:
        """Whether a thread is inside the block, and has computed since the last call."""
        if (clock := self._clock) is None:
            return False
        try:
            seconds = time.clock_gettime(clock)
        except OSError:  # the thread has just ended
            return False
        # The last look may have been at another thread's clock.
        advanced, self._last_seconds = abs(seconds - self._last_seconds) >= _LEAST_SECONDS, seconds
        return advanced


def _own_clock() -> int:
    if hasattr(time, "pthread_getcpuclockid"):
        return time.pthread_getcpuclockid(threading.get_ident())
    return time.CLOCK_PROCESS_CPUTIME_ID
