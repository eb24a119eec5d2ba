"""Keeps a fork of this process from harming its engines.

A fork shares its parent's sockets, and inherits locks that are held by threads it does not have. As it exits it runs
the parent's finalizers, which would shut those sockets down and wait for those locks.
"""

import os
import socket
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

FORKED = "the engine belongs to the process that this one was forked from"

_T = TypeVar("_T")
_actions: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()


def in_forks(owner: _T, action: Callable[[_T], None]) -> None:
    """Call `action(owner)` first thing in each fork that is made while `owner` lives. It must take no lock."""
    _actions[owner] = action


def close_in_forks(connection: socket.socket) -> None:
    """Leave the parent as the only holder, so that the other end also notices when the parent is killed."""
    in_forks(connection, _close_descriptor)


def _close_descriptor(connection: socket.socket) -> None:
    if (descriptor := connection.detach()) >= 0:  # `close` would leave it open for the socket's reader
        os.close(descriptor)


def _after_fork() -> None:
    for owner, action in list(_actions.items()):
        action(owner)


os.register_at_fork(after_in_child=_after_fork)
