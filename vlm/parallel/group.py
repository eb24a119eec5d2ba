"""The collectives of one tensor-parallel group. With one rank they do nothing."""

import secrets
import sys
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn import functional

from vlm.parallel import shared_memory
from vlm.parallel.shared_memory import SharedMemory


class Group:
    def __init__(self, rank: int = 0, size: int = 1, links: "distributed.ProcessGroup | None" = None) -> None:
        """Without `links`, a group of several is the whole of torch.distributed's world."""
        self.rank = rank
        self.size = size
        self._links = links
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
        elif self.size > 1:
            distributed.all_reduce(tensor, group=self._links)

    def max(self, tensor: Tensor) -> None:
        if self.size > 1:
            distributed.all_reduce(tensor, distributed.ReduceOp.MAX, group=self._links)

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
            distributed.gather(padded, list(parts) or None, group=self._links, group_dst=0)
        return torch.cat([parts[rank, :, :width] for rank, width in enumerate(widths)], 1) if self.leads else None

    def share_memory(self) -> None:
        """Use shared memory if every rank can open the leader's file, which proves that they share a machine."""
        if sys.platform != "linux":
            return
        number, shared = torch.tensor([secrets.randbits(63)]), None
        self.broadcast(number)
        path = shared_memory.FOLDER / f"vlm-{int(number)}"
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
