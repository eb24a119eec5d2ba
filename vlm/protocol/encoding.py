"""Encodes a reply of any size, without holding the event loop or building all of it as objects."""

import asyncio
import io
import time
from collections.abc import Iterator
from typing import Any

import msgspec

_TURN_SECONDS = 0.002
_GAP = b"\0"  # which JSON never holds


async def encode_in_turns(value: Any) -> bytes:
    """`value` as JSON. An iterator in it becomes an array, whose items are made, encoded and dropped one by one."""
    encoded, turn_ends = io.BytesIO(), time.monotonic() + _TURN_SECONDS
    for piece in _pieces(value):
        encoded.write(piece)
        if time.monotonic() > turn_ends:
            await asyncio.sleep(0)
            turn_ends = time.monotonic() + _TURN_SECONDS
    return encoded.getvalue()  # which, unlike a join, makes no copy


def _pieces(value: Any) -> Iterator[bytes]:
    arrays: list[Iterator[Any]] = []

    def leave_gap(items: Iterator[Any]) -> msgspec.Raw:
        arrays.append(items)
        return msgspec.Raw(_GAP)

    encoded = msgspec.json.encode(value, enc_hook=leave_gap)
    first, *others = encoded.split(_GAP) if arrays else [encoded]
    yield first
    for items, after in zip(arrays, others, strict=True):
        yield b"["
        for index, item in enumerate(items):
            if index:
                yield b","
            yield from _pieces(item)
        yield b"]" + after
