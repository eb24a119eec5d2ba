"""The collectives of one tensor-parallel group. With one rank they do nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor, distributed
from torch.nn import functional


class Group:
    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size

    @classmethod
    def join(cls, rank: int, size: int, rendezvous: str, device: torch.device) -> "Group":
        """Meet the other ranks at a file that they all can reach."""
        if size > 1:
            backend = "nccl" if device.type == "cuda" else "gloo"
            store = distributed.FileStore(rendezvous, size)
            distributed.init_process_group(backend, store=store, rank=rank, world_size=size)
        return cls(rank, size)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> None:
        """Replace each rank's tensor with the sum of them all."""
        if self.size > 1:
            distributed.all_reduce(tensor)

    def broadcast(self, tensor: Tensor) -> None:
        """Replace each rank's tensor with the leader's."""
        if self.size > 1:
            distributed.broadcast(tensor, src=0)

    def gather_columns(self, tensor: Tensor, widths: Sequence[int]) -> Tensor | None:
        """Each rank's columns side by side, on the leader alone."""
        if self.size == 1:
            return tensor
        padded = functional.pad(tensor, (0, max(widths) - tensor.shape[1]))
        parts = [torch.empty_like(padded) for _ in widths] if self.leads else None
        distributed.gather(padded, parts, dst=0)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1) if parts else None
