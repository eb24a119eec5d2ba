"""An engine's hold on a Ray cluster.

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

import msgspec

from vlm.config import EngineConfig
from vlm.engine.commands import Answer, Placement
from vlm.engine.executor.ipc import Peer
from vlm.engine.executor.launch import Launch
from vlm.engine.executor.ray.handshake import Posts, Refusal, call
from vlm.errors import ConfigError, EngineError

# Carries the ranks' addresses to the drivers, which may be child processes.
POSTS_VARIABLE = "VLM_RAY_POSTS"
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


@contextlib.contextmanager
def joined(config: EngineConfig) -> Iterator[None]:
    """Join a running cluster or start a local one, and start every replica's ranks on it. Other backends skip this."""
    if config.distributed_executor_backend != "ray":
        yield
        return
    if importlib.util.find_spec("ray") is None:
        raise ConfigError("the ray backend needs the ray extra; in a checkout, pip install '.[ray]'")
    address = _find_cluster()
    with _launcher(address) as connection:
        posts = _ask(connection, config)
        nodes = "; ".join(", ".join(post.host for post in replica) for replica in posts)
        logger.info("Ray: %s. Ranks on %s", "started locally" if address == "local" else f"joined {address}", nodes)
        os.environ[POSTS_VARIABLE] = published = msgspec.json.encode(posts).decode()
        try:
            yield
        finally:
            if os.environ.get(POSTS_VARIABLE) == published:  # a later engine may have replaced it
                del os.environ[POSTS_VARIABLE]


def own_ray_environment() -> dict[str, str]:
    """For the nodes and clients of one new cluster."""
    return _QUIET_RAY | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}


def _find_cluster() -> str:
    """An address for `ray.init`."""
    address = os.environ.get("RAY_ADDRESS", "")
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        address = ray.get_runtime_context().gcs_address
    if address in ("", "auto"):
        # What `ray start` leaves, even after its cluster has died.
        folder = os.environ.get("RAY_TMPDIR") or (sys.platform == "linux" and os.environ.get("TMPDIR")) or "/tmp"
        with contextlib.suppress(OSError):
            if _answers(recorded := Path(folder, "ray", "ray_current_cluster").read_text().strip()):
                return recorded
        return address or "local"
    if "://" in address:
        raise ConfigError(f"RAY_ADDRESS is {address}; run on a node of the cluster, and give its head's host:port")
    if address != "local" and not _answers(address):
        raise ConfigError(f"no Ray cluster answers at {address}; RAY_ADDRESS takes the head's host:port")
    return address


def _answers(address: str) -> bool:
    """Ray itself would retry for minutes."""
    host, _, port = address.rpartition(":")
    with contextlib.suppress(OSError, ValueError), socket.create_connection((host.strip("[]"), int(port)), 5):
        return True
    return False


@contextlib.contextmanager
def _launcher(address: str) -> Iterator[socket.socket]:
    imports = os.pathsep.join(entry for entry in sys.path if entry and isinstance(entry, str))
    environment = {**os.environ, **_QUIET_RAY, "PYTHONPATH": imports, "RAY_ADDRESS": address}
    if address == "local":
        environment |= own_ray_environment()
    ours, theirs = socket.socketpair()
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


def _ask(connection: socket.socket, config: EngineConfig) -> Posts:
    connection.settimeout(_START_SECONDS)
    try:
        connection.sendall(msgspec.json.encode(config) + b"\n")
        with connection.makefile("rb") as lines:
            answer = msgspec.json.decode(lines.readline(), type=Posts | Refusal)
    except TimeoutError:
        raise EngineError(f"Ray did not start the ranks in {_START_SECONDS} s") from None
    except (OSError, msgspec.DecodeError):
        raise EngineError("Ray's client exited before it started the ranks") from None
    if isinstance(answer, Refusal):
        raise ConfigError(answer.message) if answer.is_config_error else EngineError(answer.message)
    return answer


def launch(config: EngineConfig, replica: int) -> Launch:
    with ExitStack() as cluster, ExitStack() as opened:
        if POSTS_VARIABLE not in os.environ:  # an engine with no SDK above it
            cluster.enter_context(joined(config))
        posts = msgspec.json.decode(os.environ[POSTS_VARIABLE], type=Posts)[replica]
        names = [f"rank {rank} on {post.host}" for rank, post in enumerate(posts)]
        connections = [opened.enter_context(call(post, name)) for post, name in zip(posts, names, strict=True)]
        peers = [
            Peer(name, connection, Answer, config.rank_timeout)
            for name, connection in zip(names, connections, strict=True)
        ]
        # Ray shows each rank only its own GPU.
        places = [Placement(posts[0].rendezvous, 0, post.local_ranks) for post in posts]
        opened.pop_all()
        return Launch(peers, places, cluster.pop_all().close)
