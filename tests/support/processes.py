"""Processes, as Linux shows them."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path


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
