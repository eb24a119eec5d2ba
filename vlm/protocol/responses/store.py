"""Keeps responses in memory, for `previous_response_id`, within a count and a size."""

import re
import sys
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vlm.errors import excerpt
from vlm.protocol.common import Json, NotFoundError

MAX_STORED_BYTES = 2**29
_TURN_BYTES = 512  # about what the objects below take
_ITEM_ID = re.compile(r"[a-z]{2,3}_([0-9a-f]{32})_([0-9]{1,9})")


@dataclass(eq=False, slots=True)
class Turn:
    """The chat messages that one response added. Conversations that go on from it share it, and never change it."""

    earlier: "Turn | None"
    messages: Sequence[Json]
    size: int
    holders: int = 0  # stored responses and held turns that lead to it

    def conversation(self) -> list["Turn"]:
        turns = [self]
        while turns[-1].earlier:
            turns.append(turns[-1].earlier)
        return turns[::-1]


class Stored(NamedTuple):
    response: bytes  # as JSON
    turn: Turn


class ResponseStore:
    """The response that was used longest ago expires first. Its turn stays while a later response needs it.

    Each belongs to an `owner`, and is not found by any other. It is thread-safe.
    """

    def __init__(self, max_responses: int, max_bytes: int = MAX_STORED_BYTES) -> None:
        self.max_responses, self.max_bytes = max_responses, max_bytes
        self._stored: OrderedDict[tuple[bytes, str], Stored] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def get(self, owner: bytes, response_id: str) -> Stored | None:
        with self._lock:
            if stored := self._stored.get((owner, response_id)):
                self._stored.move_to_end((owner, response_id))
            return stored

    def put(self, owner: bytes, response_id: str, stored: Stored) -> None:
        with self._lock:
            self._stored[owner, response_id] = stored
            self._count(stored, 1)
            while len(self._stored) > self.max_responses or self._size > self.max_bytes:
                self._count(self._stored.popitem(last=False)[1], -1)

    def delete(self, owner: bytes, response_id: str) -> bool:
        """Whether it was there."""
        with self._lock:
            if stored := self._stored.pop((owner, response_id), None):
                self._count(stored, -1)
            return stored is not None

    def not_found(self, name: str, param: str) -> NotFoundError:
        bound = f"the last {self.max_responses} responses, up to {self.max_bytes} bytes, until it restarts"
        cause = f"{excerpt(name)} was not found: it has expired, or was deleted or never stored. This server keeps"
        return NotFoundError.about(param, f"{cause} {bound}")

    def _count(self, stored: Stored, change: int) -> None:
        """Add a response, or take it away, and with it each turn that it alone leads to."""
        self._size += change * len(stored.response)
        turn: Turn | None = stored.turn
        while turn:
            turn.holders += change
            if turn.holders != (change > 0):
                break
            self._size += change * (turn.size + _TURN_BYTES)
            turn = turn.earlier


def item_id(prefix: str, response_id: str, index: int) -> str:
    """An output item's id says where the item is, so the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def place_of_item(item_id: str) -> tuple[str, int]:
    """The id of its response, and its index in the output. For any other id, a place that holds nothing."""
    found = _ITEM_ID.fullmatch(item_id)
    return (f"resp_{found[1]}", int(found[2])) if found else ("", 0)


def size_in_memory(messages: Sequence[Json]) -> int:
    """Keys are left out, as all messages share theirs."""
    size = 0
    values: list[object] = [messages]
    while values:
        size += sys.getsizeof(value := values.pop())
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
    return size
