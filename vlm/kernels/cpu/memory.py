"""Memory for large tensors: on huge pages, and reused, because a page fault costs more than filling the page."""

import contextlib
import math
import mmap
import threading
import weakref
from collections import defaultdict, deque

import numpy as np
import torch
from torch import Tensor

_SMALL = 128 << 10  # malloc reuses anything smaller by itself
_HUGE_PAGE = 2 << 20
_SLAB = 64 << 20
_IDLE_BLOCKS_PER_SIZE = 4
LARGE_BYTES = 16 << 20


class WeightArena:
    """Lays weights end to end, so that small matrices share a huge page. A slab is freed with its last weight."""

    def __init__(self) -> None:
        self._rest = np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALL:
            return torch.empty(shape, dtype=dtype, device="cpu")
        with self._lock:
            if size > len(self._rest):
                self._rest = np.frombuffer(_map(max(size, _SLAB)), np.uint8)
            taken, self._rest = self._rest[:size], self._rest[size + -size % 64 :]
        return torch.from_numpy(taken).view(dtype).view(shape)


class ActivationPool:
    """Reuses a block of memory once its tensor and every view of it are gone."""

    def __init__(self) -> None:
        self._idle: dict[int, deque[mmap.mmap]] = defaultdict(lambda: deque(maxlen=_IDLE_BLOCKS_PER_SIZE))

    def empty(self, rows: int, width: int) -> Tensor:
        size = rows * width * 4
        if size < _SMALL:
            return torch.empty(rows, width, dtype=torch.float32, device="cpu")
        capacity = 1 << (size - 1).bit_length()
        idle = self._idle[capacity]
        try:
            block = idle.pop()
        except IndexError:
            block = _map(capacity)
        array = np.ndarray((rows, width), np.float32, block)
        weakref.finalize(array, idle.append, block)
        return torch.from_numpy(array)

    def release_large(self) -> None:
        """Unmap the large idle blocks, of which one big image leaves gigabytes."""
        for capacity, idle in list(self._idle.items()):
            if capacity > LARGE_BYTES:
                idle.clear()


def _map(size: int) -> mmap.mmap:
    block = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if size >= _HUGE_PAGE:
        with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
            block.madvise(mmap.MADV_HUGEPAGE)
    return block
