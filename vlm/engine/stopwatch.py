"""Times work on a device without ever waiting for it."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._pending: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()
        self._seconds: list[float] = []

    @contextmanager
    def lap(self) -> Iterator[None]:
        if self._on_gpu:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            yield
            end.record()
            self._pending.append((start, end))
        else:
            began = time.perf_counter()
            yield
            self._seconds.append(time.perf_counter() - began)

    def take(self) -> list[float]:
        """The seconds of each lap that the device has finished since the last call."""
        while self._pending and self._pending[0][1].query():
            start, end = self._pending.popleft()
            self._seconds.append(start.elapsed_time(end) / 1000)
        seconds, self._seconds = self._seconds, []
        return seconds
