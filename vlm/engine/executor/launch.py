"""Starts the processes of one replica's ranks on this machine."""

import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vlm.config import EngineConfig
from vlm.engine.commands import Answer, Placement
from vlm.engine.executor.ipc import Child, Peer

# Gloo would otherwise listen on the address that the host's name resolves to.
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "NCCL_SOCKET_IFNAME": "lo"}


@dataclass(frozen=True)
class Launch:
    """A replica's started ranks, in rank order."""

    peers: list[Peer]
    placements: list[Placement]
    release: Callable[[], None]  # called once the peers are closed


def local_placement(config: EngineConfig, replica: int, rank: int, rendezvous: str = "") -> Placement:
    return Placement(rendezvous, replica * config.ranks + rank, config.data_parallel_size * config.ranks)


def launch_locally(config: EngineConfig, replica: int) -> Launch:
    ranks = range(config.ranks)
    rendezvous, descriptors, release = _rendezvous_file()
    peers: list[Peer] = [
        Child(f"rank {rank}", "vlm.engine.worker.worker", Answer, config.rank_timeout, LOOPBACK, descriptors)
        for rank in ranks
    ]
    return Launch(peers, [local_placement(config, replica, rank, rendezvous) for rank in ranks], release)


def _rendezvous_file() -> tuple[str, tuple[int, ...], Callable[[], None]]:
    """A file at which ranks find each other: its path in a rank, the descriptors to inherit, and its clean-up."""
    if Path("/proc/self/fd").is_dir():
        # A file with no name, because an engine process exits without cleaning up.
        file = tempfile.TemporaryFile()  # noqa: SIM115
        return f"/proc/self/fd/{file.fileno()}", (file.fileno(),), file.close
    folder = tempfile.mkdtemp(prefix="vlm-")  # a TemporaryDirectory would be removed by any fork that exits
    return str(Path(folder, "rendezvous")), (), partial(shutil.rmtree, folder, ignore_errors=True)
