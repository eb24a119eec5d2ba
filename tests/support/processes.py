"""Processes, as Linux shows them."""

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
