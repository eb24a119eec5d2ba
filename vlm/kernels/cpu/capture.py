"""Recording a step's operations once for each row count, and replaying them without Python in between."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from ctypes import Structure
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from vlm.kernels.cpu.library import Library, Program

Action = Callable[[], None]


class CapturedStep:
    """Replays a step. Each row count is recorded at first use, and all share one set of buffers."""

    def __init__(
        self, step: Callable[[int], Tensor], max_rows: int, library: Library, active: ContextVar["Recording | None"]
    ) -> None:
        self._step = step
        self._max_rows = max_rows
        self._library = library
        self._active = active
        self._buffers: dict[int, list[np.ndarray]] = defaultdict(list)  # by size
        self._replays: dict[int, tuple[list[Action], Tensor, object]] = {}

    def __call__(self, rows: int) -> Tensor:
        if not 0 <= rows <= self._max_rows:
            raise ValueError(f"this step was captured for up to {self._max_rows} rows, not {rows}")
        if rows not in self._replays:
            recording, result = self._record(rows, None)
            if recording.dropped_calls:
                recording, result = self._record(rows, iter(recording.choices))
            self._replays[rows] = recording.actions(self._library), result, recording.operands
        actions, result, _ = self._replays[rows]
        for action in actions:
            action()
        return result

    def _record(self, rows: int, plan: Iterator[np.ndarray] | None) -> tuple["Recording", Tensor]:
        recording = Recording(self._buffers, self._max_rows, plan)
        token = self._active.set(recording)
        try:
            return recording, self._step(rows)
        finally:
            self._active.reset(token)


class Recording:
    """One trace of a step: its operations and `Kernels.call` callbacks are listed, and none is run.

    An output reuses the first buffer whose last tensor Python has dropped. But a stored callback keeps its tensors
    alive, so their buffers would never be reused. A step with callbacks is therefore traced twice: first dropping them,
    to choose the buffers, then keeping them, with those choices given as `plan`.
    """

    def __init__(self, buffers: dict[int, list[np.ndarray]], max_rows: int, plan: Iterator[np.ndarray] | None) -> None:
        self.choices: list[np.ndarray] = []
        self.dropped_calls = False
        self._buffers = buffers
        self._max_rows = max_rows
        self._plan = plan
        self._users: dict[int, weakref.ref[np.ndarray]] = {}  # by the buffer's id
        self._outputs: set[int] = set()  # addresses
        self._events: list[Structure | Action] = []
        self.operands: dict[int, object] = {}  # keeps alive the inputs that the operations point into, by id

    def empty(self, rows: int, width: int) -> Tensor:
        buffer = self._free_buffer(max(rows, self._max_rows) * width) if self._plan is None else next(self._plan)
        self.choices.append(buffer)
        array = np.ndarray((rows, width), np.float32, buffer)
        self._users[id(buffer)] = weakref.ref(array)
        tensor = torch.from_numpy(array)
        self._outputs.add(tensor.data_ptr())
        return tensor

    def add(self, op: Structure, operands: tuple[object, ...]) -> None:
        self._events.append(op)
        for operand in operands:
            if not (isinstance(operand, Tensor) and operand.untyped_storage().data_ptr() in self._outputs):
                self.operands[id(operand)] = operand

    def call(self, in_place: Action) -> None:
        if self._plan is None:
            self.dropped_calls = True
        else:
            self._events.append(in_place)

    def actions(self, library: Library) -> list[Action]:
        """The calls, and one native call for each run of operations between them."""
        actions: list[Action] = []
        for is_call, group in groupby(self._events, callable):
            events: list = list(group)
            actions += events if is_call else [partial(library.run, Program(events))]
        return actions

    def _free_buffer(self, floats: int) -> np.ndarray:
        for buffer in self._buffers[floats]:
            user = self._users.get(id(buffer))
            if user is None or user() is None:
                return buffer
        self._buffers[floats].append(torch.empty(floats, dtype=torch.float32, device="cpu").numpy())
        return self._buffers[floats][-1]
