"""Processes, as Linux shows them, and ranks that start quickly."""

import hashlib
import multiprocessing
import os
import signal
import socket
import tempfile
import time
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from unittest import mock

from vlm.engine.commands import Answer
from vlm.engine.executor import child as child_program
from vlm.engine.executor.ipc import Peer
from vlm.engine.executor.launch import LOOPBACK, Launch, local_placement

ENGINE, RANK = "vlm.engine.core", "vlm.engine.worker.worker"  # as their command lines show them


def _living():
    """Each process's parent."""
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent = path.read_text().rpartition(")")[2].split()[:2]
            if state != "Z":
                parents[int(path.parent.name)] = int(parent)
    return parents


def children_of(pid):
    return {child for child, parent in _living().items() if parent == pid}


def descendants_of(pid):
    parents, found, generation = _living(), set(), {pid}
    while generation := {child for child, parent in parents.items() if parent in generation}:
        found |= generation
    return found


def running(module, ancestor):
    """The descendants that run `python -m module`, oldest first."""
    started = {}
    for pid in descendants_of(ancestor):
        with suppress(OSError):
            if module.encode() in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0"):
                started[pid] = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]), pid
    return sorted(started, key=started.get)


def has_torch(pid):
    return "libtorch" in Path(f"/proc/{pid}/maps").read_text()


def wait_until(condition, seconds=120):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.02)
    return value


def assert_gone(pids, seconds=10):
    """Kills those that stay, so that a failed test leaves nothing behind."""
    with suppress(AssertionError):
        wait_until(lambda: not _living().keys() & pids, seconds)
    left = _living().keys() & pids
    for pid in left:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    assert not left, f"processes {left} are still there after {seconds} s"


def _compute_for(seconds):
    deadline, data = time.monotonic() + seconds, bytes(2**20)
    while time.monotonic() < deadline:
        hashlib.sha256(data)  # without the GIL, as a kernel


def slow_tower(seconds):
    """A context in which each pass of a tower computes for this much longer."""
    from vlm.vision.vit import PatchEmbedding

    embed = PatchEmbedding.__call__

    def slowly(*arguments, **options):
        _compute_for(seconds)
        return embed(*arguments, **options)

    return mock.patch.object(PatchEmbedding, "__call__", slowly)


@contextmanager
def forked_ranks(context=nullcontext, *arguments):
    """An `LLM`'s ranks are forks of one process that has imported torch, which saves each of them over a second.

    They run the usual program in real processes, inside `context(*arguments)`. Tests of how ranks are started or found
    should not use this.
    """
    with mock.patch("vlm.engine.executor.executor.launch_locally", partial(_fork_ranks, partial(context, *arguments))):
        yield


def _fork_ranks(context, config, replica):
    folder, ranks = tempfile.TemporaryDirectory(), range(config.ranks)
    places = [local_placement(config, replica, rank, f"{folder.name}/rendezvous") for rank in ranks]
    peers = [_ForkedRank(f"rank {rank}", config.rank_timeout, context) for rank in ranks]
    return Launch(peers, places, folder.cleanup)


class _ForkedRank(Peer):
    def __init__(self, name, timeout, context):
        forks = multiprocessing.get_context("forkserver")
        forks.set_forkserver_preload([RANK, __name__])
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = forks.Process(target=_run_rank, args=(theirs, LOOPBACK | os.environ, context), daemon=True)
            self._process.start()
        super().__init__(name, ours, Answer, timeout)

    def kill(self):
        self._process.kill()
        super().kill()

    def close(self):
        super().close()
        self._process.join()


def _run_rank(connection, environment, context):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    with context():
        child_program.run(RANK, connection)
