"""Reads a request's JSON, within limits on its size, its shape and the time that it takes to arrive."""

import asyncio
import codecs
from itertools import accumulate
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request

from vlm.errors import RequestError

MAX_BODY_BYTES = 100 * 2**20
MAX_NESTING = 128
# Decoding holds the GIL, so no thread can take it off the event loop. These two bound its time and its memory.
MAX_VALUES = 2**22
MAX_OBJECTS = 2**19  # strings, keys, arrays and objects, which cost several times what a number does
MIN_BYTES_PER_SECOND = 1024

_SCAN_BYTES = 2**16
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # 1 and -1, as signed bytes
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_NUMBER = b"0" * 20  # past 64 bits, the time to decode grows with the square of the length


async def read_json(request: Request) -> Any:
    headers = request.headers
    # A browser sends other content types across sites without a CORS preflight.
    if "origin" in headers and not headers.get("content-type", "").lower().startswith("application/json"):
        raise RequestError("a request from a web page must have the Content-Type application/json")
    _check_size(int(headers.get("content-length", 0)))
    timeout = request.app.state.client_timeout
    try:
        body = await _read(request, timeout)
    except TimeoutError:
        cause = f"the request body stalled for {timeout:g} s, or came at under {MIN_BYTES_PER_SECOND} bytes a second"
        raise HTTPException(408, cause, {"Connection": "close"}) from None
    if body.startswith(codecs.BOM_UTF8):
        del body[: len(codecs.BOM_UTF8)]
    try:
        return msgspec.json.decode(body)
    except ValueError as error:
        raise RequestError(f"the request body is not valid JSON: {error}") from None


async def _read(request: Request, timeout: float) -> bytearray:
    body, shape, scanned = bytearray(), _Shape(), 0
    now = asyncio.get_running_loop().time
    deadline = now() + timeout
    async with asyncio.timeout_at(deadline) as timer:
        async for piece in request.stream():
            body += piece
            _check_size(len(body))
            while len(body) - scanned >= _SCAN_BYTES:
                shape.scan(body[scanned : scanned + _SCAN_BYTES])
                scanned += _SCAN_BYTES
            # Bytes buy time, so that a trickle cannot keep a place in the queue.
            deadline = min(deadline + len(piece) / MIN_BYTES_PER_SECOND, now() + timeout)
            timer.reschedule(deadline)
    shape.scan(body[scanned:])
    return body


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"the request body is over the limit of {MAX_BODY_BYTES} bytes")


class _Shape:
    """Measures JSON as it arrives, without decoding it, and raises once it is past a limit."""

    def __init__(self) -> None:
        self._in_string = False
        self._open_escape = b""
        self._depth = 0
        self._commas = 0
        self._delimiters = 0  # quotes and brackets: two for each object

    def scan(self, piece: bytearray) -> None:
        syntax = self._outside_strings(bytes(piece))
        steps = memoryview(syntax.translate(_DEPTH_STEPS, _NOT_BRACKETS)).cast("b")
        depths = list(accumulate(steps, initial=self._depth))
        if max(depths) > MAX_NESTING:
            raise RequestError(f"the request body is nested more than {MAX_NESTING} deep")
        self._depth = depths[-1]
        self._commas += syntax.count(b",")
        self._delimiters += len(steps) + 2 * syntax.translate(_DIGITS_TO_ZERO).count(_LONG_NUMBER)
        if self._commas >= MAX_VALUES:
            raise HTTPException(413, f"the request body has more than {MAX_VALUES} values")
        if self._delimiters > 2 * MAX_OBJECTS:
            raise HTTPException(413, f"the request body has more than {MAX_OBJECTS} strings, keys, arrays and objects")

    def _outside_strings(self, piece: bytes) -> bytes:
        piece = self._open_escape + piece
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"')
        outside = parts[self._in_string :: 2]
        self._delimiters += len(parts) - 1
        self._in_string ^= len(parts) % 2 == 0
        return b"".join(outside)
