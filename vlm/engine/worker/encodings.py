"""A rank's tile encodings, and the passes of its tower that make them."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from vlm.engine.commands import StepPlan
from vlm.kernels import Kernels
from vlm.vision.encoder import Encoder, Pass, finish


class Encodings:
    """The worker's side of the scheduler's `EncoderCache`."""

    def __init__(self, encoder: Encoder | None, kernels: Kernels, *, leads: bool) -> None:
        """Only a rank that `leads` its group times its passes."""
        self._encoder, self._kernels, self._leads = encoder, kernels, leads
        self._rows: dict[bytes, Tensor] = {}
        self._pass: Pass[Sequence[Tensor]] | None = None  # between steps: one that is paused
        self._pass_keys: list[bytes] = []
        self.timer = PassTimer(kernels.device)

    def __getitem__(self, key: bytes) -> Tensor:
        return self._rows[key]

    def update(self, plan: StepPlan) -> None:
        """Drop what the plan evicts, and run its share of a pass."""
        for key in plan.evict:
            if key in self._pass_keys:
                self._end_pass()
            else:
                del self._rows[key]
        if plan.encode:
            assert self._encoder and self._pass is None
            self._pass, self._pass_keys = self._encoder.start(plan.encode), [tile.key for tile in plan.encode]
        if plan.encodes:
            with self.timer.measure(ends=not plan.pause_after) if plan.timed and self._leads else nullcontext():
                self._advance(plan.pause_after)
            if not plan.pause_after:
                self._end_pass()

    def clear(self) -> None:
        self._rows.clear()
        self._end_pass()

    def _advance(self, layers: int) -> None:
        """Run that many layers, or with 0 all the rest."""
        assert self._pass
        for _ in range(layers):
            next(self._pass)
        if not layers:
            for key, rows in zip(self._pass_keys, finish(self._pass), strict=True):
                self._rows[key] = rows.clone()  # a view would keep its batch-mates alive

    def _end_pass(self) -> None:
        self._pass, self._pass_keys = None, []
        self.timer.discard_unended()
        # Not at a pause, or the next layers would have to fault all that memory in again.
        self._kernels.release_large_scratch()


_Mark = float | torch.cuda.Event


class PassTimer:
    """Times passes on a device without waiting for it. What runs while a pass is paused does not count."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._unended: list[tuple[_Mark, _Mark]] = []
        self._ended: deque[list[tuple[_Mark, _Mark]]] = deque()

    @contextmanager
    def measure(self, *, ends: bool) -> Iterator[None]:
        start = self._mark()
        yield
        self._unended.append((start, self._mark()))
        if ends:
            self._ended.append(self._unended)
            self._unended = []

    def discard_unended(self) -> None:
        self._unended = []

    def take(self) -> list[float]:
        """The seconds of each pass that the device has finished since the last call."""
        seconds = []
        while self._ended and (isinstance(last := self._ended[0][-1][1], float) or last.query()):
            seconds.append(sum(_seconds_between(*marks) for marks in self._ended.popleft()))
        return seconds

    def _mark(self) -> _Mark:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def _seconds_between(start: _Mark, end: _Mark) -> float:
    if isinstance(start, float):
        assert isinstance(end, float)
        return end - start
    assert not isinstance(end, float)
    return start.elapsed_time(end) / 1000
