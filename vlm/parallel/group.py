"""The collectives of one tensor-parallel group. With one rank they do nothing."""

import ctypes
import mmap
import os
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn import functional

_SHARED_FOLDER = Path("/dev/shm")
_SEMAPHORE_BYTES = 128  # two cache lines, so that no two ranks share one
_PIECE_BYTES = 512 << 10  # stays in cache between its write and its reads
_SPINS = 2000  # a few milliseconds; waking from sleep costs more than most waits


class Group:
    def __init__(self, rank: int = 0, size: int = 1, process_group: "distributed.ProcessGroup | None" = None) -> None:
        """Without `process_group`, a group of several is the whole of torch.distributed's world."""
        self.rank = rank
        self.size = size
        self._process_group = process_group
        self._shared: SharedMemory | None = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> None:
        """Replace each rank's contiguous tensor with the sum of them all."""
        if self._shared:
            flat = tensor.numpy().reshape(-1, copy=False)
            for place, pieces in self._shared.exchange(flat):
                total = np.add(pieces[0], pieces[1], out=flat[place])
                for rank in range(2, self.size):
                    total += pieces[rank]
        elif self.size > 2 and tensor.is_cpu:
            self._sum_in_rank_order(tensor.view(-1))
        elif self.size > 1:
            distributed.all_reduce(tensor, group=self._process_group)

    def _sum_in_rank_order(self, flat: Tensor) -> None:
        """Gloo's own order depends on an item's place in the tensor, and so on a token's batch-mates."""
        padded = functional.pad(flat, (0, -len(flat) % self.size))
        pieces = torch.empty_like(padded)
        distributed.all_to_all_single(pieces, padded, group=self._process_group)
        total = reduce(torch.add, pieces.chunk(self.size))
        distributed.all_gather(list(padded.chunk(self.size)), total, group=self._process_group)
        flat.copy_(padded[: len(flat)])

    def max(self, tensor: Tensor) -> None:
        if self.size > 1:
            distributed.all_reduce(tensor, distributed.ReduceOp.MAX, group=self._process_group)

    def broadcast(self, tensor: Tensor) -> None:
        """Replace each rank's tensor with the leader's."""
        if not self.leads:
            tensor.zero_()
        self.sum(tensor)

    def gather_columns(self, tensor: Tensor, widths: Sequence[int]) -> Tensor | None:
        """Each rank's columns side by side, on the leader alone."""
        if self.size == 1:
            return tensor
        padded = functional.pad(tensor, (0, max(widths) - tensor.shape[1]))
        parts = padded.new_empty(self.size if self.leads else 0, *padded.shape)
        if self._shared:
            for place, pieces in self._shared.exchange(padded.flatten().numpy()):
                if self.leads:
                    parts.flatten(1).numpy()[:, place] = pieces
        else:
            distributed.gather(padded, list(parts) or None, group=self._process_group, group_dst=0)
        return torch.cat([parts[rank, :, :width] for rank, width in enumerate(widths)], 1) if self.leads else None

    def share_memory(self) -> None:
        """Use shared memory if every rank can open the leader's file, which proves that they share a machine."""
        if sys.platform != "linux":
            return
        number, shared = torch.tensor([secrets.randbits(63)]), None
        self.broadcast(number)
        path = _SHARED_FOLDER / f"vlm-{int(number)}"
        with suppress(OSError):
            if self.leads:
                path.touch(0o600, exist_ok=False)
        self.sum(torch.zeros(1))  # a barrier
        with suppress(OSError):
            shared = SharedMemory(path, self.rank, self.size)
        successes = torch.tensor([int(shared is not None)])
        self.sum(successes)
        with suppress(OSError):
            path.unlink()
        if successes == self.size:
            self._shared = shared


class SharedMemory:
    """Passes arrays between the ranks of one machine, since a trip through Gloo's sockets outlasts a layer.

    POSIX semaphores order the writes and reads, on any processor.
    """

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
            self._barrier()
            yield place, pieces

    def _barrier(self) -> None:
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
