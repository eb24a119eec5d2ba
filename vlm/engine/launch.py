"""Starts the processes of one replica's ranks on this machine."""

import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from vlm.config import EngineConfig
from vlm.engine.channel import Child, Peer
from vlm.engine.plan import Answer, Place

# Gloo would otherwise listen on the address that the host's name resolves to.
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "NCCL_SOCKET_IFNAME": "lo"}


@dataclass(frozen=True)
class Launch:
    peers: list[Peer]
    places: list[Place]
    release: Callable[[], None]  # called once the peers are closed


def local_place(config: EngineConfig, replica: int, rank: int, rendezvous: str = "") -> Place:
    return Place(rendezvous, replica * config.ranks + rank, config.data_parallel_size * config.ranks)


def launch_locally(config: EngineConfig, replica: int) -> Launch:
    folder, ranks = tempfile.TemporaryDirectory(prefix="vlm-"), range(config.ranks)
    return Launch(
        [Child(f"rank {rank}", "vlm.engine.rank_main", Answer, config.rank_timeout, _LOOPBACK) for rank in ranks],
        [local_place(config, replica, rank, str(Path(folder.name, "rendezvous"))) for rank in ranks],
        folder.cleanup,
    )
