"""Passes arrays between the ranks of one machine through memory. A trip through Gloo's sockets outlasts a layer."""

import ctypes
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

FOLDER = Path("/dev/shm")

_SEMAPHORE_BYTES = 128  # two cache lines, for neighbours not to share one
_PIECE_BYTES = 512 << 10  # stays in cache between its write and its reads
_SPINS = 2000  # a few milliseconds; waking from sleep costs more than most waits


class SharedMemory:
    """POSIX semaphores order the writes and reads, on any processor."""

    def __init__(self, path: Path, rank: int, size: int) -> None:
        """Every rank must have done this before any begins an exchange. OSError if the system cannot."""
        length = size * (_SEMAPHORE_BYTES + 2 * _PIECE_BYTES)
        with path.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, length)  # or a full /dev/shm would be a SIGBUS later
            memory = np.frombuffer(mmap.mmap(file.fileno(), length), np.uint8)
        self._libc = ctypes.CDLL(None)
        self._peers = [ctypes.c_void_p(memory.ctypes.data + index * _SEMAPHORE_BYTES) for index in range(size)]
        self._own = self._peers.pop(rank)
        if self._libc.sem_init(self._own, 1, 0):
            raise OSError("semaphores cannot be shared")
        self._rank = rank
        # Two sets in turn: a rank can be a piece ahead of another, but never two.
        self._now, self._next = memory[size * _SEMAPHORE_BYTES :].reshape(2, size, _PIECE_BYTES)

    def exchange(self, flat: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """For each piece of an array that is equally long on all ranks: its place, and [rank, item] of all of them."""
        items = _PIECE_BYTES // flat.itemsize
        for start in range(0, len(flat), items):
            place = slice(start, start + items)
            piece = flat[place]
            self._now, self._next = self._next, self._now
            pieces = self._now[:, : piece.nbytes].view(flat.dtype)
            pieces[self._rank] = piece
            self._meet()
            yield place, pieces

    def _meet(self) -> None:
        for peer in self._peers:
            self._libc.sem_post(peer)
        for _ in self._peers:
            for _ in range(_SPINS):
                if self._libc.sem_trywait(self._own) == 0:
                    break
                os.sched_yield()
            else:
                while self._libc.sem_wait(self._own):  # a signal woke it
                    pass
