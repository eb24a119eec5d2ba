"""Starts an engine's ranks on a Ray cluster, and connects its drivers to them.

A launcher process is Ray's client, so Ray's signal handlers, hooks and fatal exits stay out of the caller's process.
"""

import contextlib
import importlib.util
import logging
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from vlm.config import EngineConfig
from vlm.engine.executor.ipc import Peer
from vlm.engine.executor.ray.handshake import Endpoints, RankEndpoint, connect_to_rank
from vlm.engine.forks import close_in_forks
from vlm.errors import ConfigError, EngineError

if TYPE_CHECKING:
    from vlm.engine.executor.launch import Launch

_QUIET_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On any system, this stops Ray from replacing 127.0.0.1 with the address that routes to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Ray says this of every rank that exits. The engine reports the ones that should not have.
    "RAY_DEDUP_LOGS_SKIP_REGEX": "A worker died or was killed",
}
_START_SECONDS = 180
_STOP_SECONDS = 10

logger = logging.getLogger(__name__)
# The ranks of each open `ranks_on_ray`, by the id of its config: engines with equal configs have ranks of their own.
_started: dict[int, Endpoints] = {}


class LaunchFailure(msgspec.Struct):
    """The launcher's answer when it could not start the ranks."""

    message: str
    is_config_error: bool


@contextlib.contextmanager
def ranks_on_ray(config: EngineConfig) -> Iterator[None]:
    """Join a running cluster or start a local one, and start every replica's ranks on it. Other backends skip this.

    The engine that is then started with the same `config` object drives them.
    """
    if config.distributed_executor_backend != "ray":
        yield
        return
    if importlib.util.find_spec("ray") is None:
        raise ConfigError("the ray backend needs the ray extra; in a checkout, pip install '.[ray]'")
    address = _find_cluster()
    with _run_launcher(address) as connection:
        endpoints = _request_ranks(connection, config)
        nodes = "; ".join(", ".join(endpoint.host for endpoint in replica) for replica in endpoints)
        logger.info("Ray: %s. Ranks on %s", "started locally" if address == "local" else f"joined {address}", nodes)
        _started[id(config)] = endpoints
        try:
            yield
        finally:
            if _started.get(id(config)) is endpoints:  # a later engine may have replaced them
                del _started[id(config)]


def started_ranks(config: EngineConfig, replica: int) -> list[RankEndpoint] | None:
    """Where a replica's ranks listen, if this process has started them with `ranks_on_ray`."""
    replicas = _started.get(id(config))
    return replicas[replica] if replicas else None


def launch(config: EngineConfig, replica: int, endpoints: list[RankEndpoint] | None = None) -> "Launch":
    """Connect one replica's driver to its ranks. Give `endpoints` if another process started them."""
    # Only a driver needs these. The HTTP process and the launcher import this module too, and must start quickly.
    from vlm.engine.commands import Answer, Placement
    from vlm.engine.executor.launch import Launch

    with ExitStack() as cluster, ExitStack() as opened:
        if endpoints is None:
            if id(config) not in _started:  # an engine with no SDK above it
                cluster.enter_context(ranks_on_ray(config))
            endpoints = _started[id(config)][replica]
        names = [f"rank {rank} on {endpoint.host}" for rank, endpoint in enumerate(endpoints)]
        connections = [
            opened.enter_context(connect_to_rank(endpoint, name))
            for endpoint, name in zip(endpoints, names, strict=True)
        ]
        peers = [
            Peer(name, connection, Answer, config.rank_timeout)
            for name, connection in zip(names, connections, strict=True)
        ]
        # Ray shows each rank only its own GPU.
        placements = [Placement(endpoints[0].rendezvous, 0, endpoint.local_ranks) for endpoint in endpoints]
        opened.pop_all()
        return Launch(peers, placements, cluster.pop_all().close)


def local_cluster_environment() -> dict[str, str]:
    """The environment for the nodes and clients of one new cluster, with a new token."""
    return _QUIET_RAY | {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # Ranks run as they would without Ray: at full priority, and free to fill memory with their caches.
        "RAY_worker_niceness": "0",
        "RAY_memory_monitor_refresh_ms": "0",
    }


def _find_cluster() -> str:
    """The address to give `ray.init`, which is "local" for a new cluster."""
    address = os.environ.get("RAY_ADDRESS", "")
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        address = ray.get_runtime_context().gcs_address
    if address in ("", "auto"):
        # `ray start` records its address in this file, which outlives the cluster.
        folder = os.environ.get("RAY_TMPDIR") or (sys.platform == "linux" and os.environ.get("TMPDIR")) or "/tmp"
        with contextlib.suppress(OSError):
            if _is_reachable(recorded := Path(folder, "ray", "ray_current_cluster").read_text().strip()):
                return recorded
        return address or "local"
    if "://" in address:
        raise ConfigError(f"RAY_ADDRESS is {address}; run on a node of the cluster, and give its head's host:port")
    if address != "local" and not _is_reachable(address):
        raise ConfigError(f"no Ray cluster answers at {address}; RAY_ADDRESS takes the head's host:port")
    return address


def _is_reachable(address: str) -> bool:
    """Whether the address takes a connection. Ray itself would retry a dead one for minutes."""
    host, _, port = address.rpartition(":")
    with contextlib.suppress(OSError, ValueError), socket.create_connection((host.strip("[]"), int(port)), 5):
        return True
    return False


@contextlib.contextmanager
def _run_launcher(address: str) -> Iterator[socket.socket]:
    """Run the launcher process, which ends the ranks and exits when the yielded socket closes."""
    imports = os.pathsep.join(entry for entry in sys.path if entry and isinstance(entry, str))
    environment = {**os.environ, **_QUIET_RAY, "PYTHONPATH": imports, "RAY_ADDRESS": address}
    if address == "local":
        environment |= local_cluster_environment()
    ours, theirs = socket.socketpair()
    close_in_forks(ours)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "vlm.engine.executor.ray.launcher", str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=2,  # Ray relays what the ranks print
            env=environment,
            start_new_session=True,  # Ctrl-C is for the caller to handle
        )
    try:
        yield ours
    finally:
        with ours, contextlib.suppress(OSError):
            ours.shutdown(socket.SHUT_RDWR)
        try:
            process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _request_ranks(connection: socket.socket, config: EngineConfig) -> Endpoints:
    connection.settimeout(_START_SECONDS)
    try:
        connection.sendall(msgspec.json.encode(config) + b"\n")
        with connection.makefile("rb") as lines:
            answer = msgspec.json.decode(lines.readline(), type=Endpoints | LaunchFailure)
    except TimeoutError:
        raise EngineError(f"Ray did not start the ranks in {_START_SECONDS} s") from None
    except (OSError, msgspec.DecodeError):
        raise EngineError("Ray's client exited before it started the ranks") from None
    if isinstance(answer, LaunchFailure):
        raise ConfigError(answer.message) if answer.is_config_error else EngineError(answer.message)
    return answer
