"""A rank's place among pipeline stages and tensor-parallel groups, and the transfers between stages."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from urllib.parse import urlsplit

import torch
from torch import Tensor, distributed

from vlm.parallel.group import Group

# The driver decides when a rank has stalled.
_FOR_EVER = timedelta(days=2)


class Mesh:
    def __init__(self, rank: int, group_size: int, stages: int, rendezvous: str, device: torch.device) -> None:
        """Meet the other ranks, at a file that all can reach or at a `tcp://` store."""
        self.stage, member = divmod(rank, group_size)
        self.is_first, self.is_last = self.stage == 0, self.stage == stages - 1
        self._previous, self._next = rank - group_size, rank + group_size
        self._sending: tuple[distributed.Work | None, Tensor] | None = None
        ranks, process_group = group_size * stages, None
        if ranks > 1:
            backend, store = "nccl" if device.type == "cuda" else "gloo", _store(rendezvous, ranks)
            store.set_timeout(_FOR_EVER)  # NCCL meets there at its first use, so after the slowest rank has loaded
            # No `device_id`: NCCL then uses the current device, and gives each pair of stages a stream of its own.
            with _batch_scheduled_threads():
                distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=_FOR_EVER)
        if group_size > 1 and stages > 1:
            members = [list(range(first, first + group_size)) for first in range(0, ranks, group_size)]
            process_group = [distributed.new_group(stage, timeout=_FOR_EVER) for stage in members][self.stage]
        self.group = Group(member, group_size, process_group)
        if group_size > 1 and device.type == "cpu":
            self.group.share_memory()

    def send_to_next_stage(self, hidden: Tensor) -> None:
        """Send to the same member of the next stage, and go on without waiting for it."""
        if self._sending and self._sending[0]:
            self._sending[0].wait()
        copy = hidden.clone()
        self._sending = distributed.isend(copy, self._next), copy

    def receive_from_previous_stage(self, hidden: Tensor) -> Tensor:
        """Fill a tensor with what the previous stage passed on."""
        distributed.recv(hidden, self._previous)
        return hidden


@contextmanager
def _batch_scheduled_threads() -> Iterator[None]:
    """Threads started here never push a running one off its core.

    Gloo's socket thread would preempt the thread that holds its lock, and then spin on that lock for a time slice.
    """
    if not hasattr(os, "SCHED_BATCH") or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _store(rendezvous: str, ranks: int) -> distributed.Store:
    if not rendezvous.startswith("tcp://"):
        return distributed.FileStore(rendezvous, ranks)
    address = urlsplit(rendezvous)
    return distributed.TCPStore(address.hostname or "", address.port or 0, is_master=False)
