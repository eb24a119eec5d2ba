"""One HTTP/1.1 connection: uvicorn's protocol, with limits on clients that stall, and no upgrades."""

import time
from collections import deque
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import httptools
import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from vlm.protocol.common import Fault
from vlm.server.asgi import error_body
from vlm.server.record import ABANDONED

MAX_HEAD_BYTES = 2**16  # the request line and the headers


class Connection(HttpToolsProtocol):
    def __init__(
        self, *, timeout: float, on_bad_head: Callable[[int, tuple[str, int] | None], str], **uvicorns: Any
    ) -> None:
        """`on_bad_head` is told of each refusal that the app does not see, and gives the request an id."""
        super().__init__(**uvicorns)
        self.url = b""  # uvicorn sets it only once a request has begun
        self._timeout = timeout
        self._on_bad_head = on_bad_head
        self._open_cycles: deque[RequestResponseCycle] = deque()  # more than one if the client pipelines
        self._head_began: float | None = None
        self._head_bytes = 0  # received since a request last advanced
        self._head_without_upgrade: bytes | None = None
        self._last_active = self._last_written = time.monotonic()
        self._unsent_bytes = 0
        self._lost_because = "disconnected"

    def enforce_timeouts(self, now: float) -> None:
        """The server calls this every second. A body's timeout is the app's, which knows when it began to read."""
        unsent_bytes = self.transport.get_write_buffer_size()
        if not unsent_bytes or unsent_bytes != self._unsent_bytes:
            self._unsent_bytes, self._last_written = unsent_bytes, now
        if now - self._last_written > self._timeout:
            self.cut_off()
        elif self._open_cycles or self.transport.is_closing():
            return
        elif self._head_began is not None and now - self._head_began > self._timeout:
            self._refuse(408, f"the request's headers took over {self._timeout:g} s to arrive")
        elif self._head_began is None and now - self._last_active > self.timeout_keep_alive:
            self.transport.close()  # uvicorn times only the silence that directly follows a response

    def cut_off(self) -> None:
        """Drop the connection with whatever is unsent. Its request is aborted, as if the client had left."""
        if self.transport.get_write_buffer_size():
            self._lost_because = "not_reading"
        self.transport.abort()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._last_active = time.monotonic()
        rest = memoryview(data)
        try:
            while rest and not self.transport.is_closing():
                # The parser would gather a header of any size, so it gets no more than a head may still take.
                if not (piece := rest[: MAX_HEAD_BYTES - self._head_bytes]):
                    self._refuse(431, f"the request's URL and headers are over the limit of {MAX_HEAD_BYTES} bytes")
                    return
                self._head_bytes += len(piece)
                rest = rest[self._parse(piece) :]
        except httptools.HttpParserError:
            self._refuse(400, "the request is not valid HTTP/1.1")

    def _parse(self, piece: memoryview) -> int:
        """Returns how many bytes were used."""
        try:
            self.parser.feed_data(piece)
        except httptools.HttpParserUpgrade as upgrade:
            # The parser takes what follows an offer to upgrade for another protocol, and so would lose the body.
            # A server may ignore the offer (RFC 9110, 7.8), so the request is parsed again without it.
            head, self._head_without_upgrade = self._head_without_upgrade, None
            if head is None:
                raise httptools.HttpParserError("CONNECT") from None
            self.parser = httptools.HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's is
            self._parse(memoryview(head))
            return upgrade.args[0]
        return len(piece)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_began = self._last_active

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self._head_began = None
            self._open_cycles.append(self.cycle)
        elif (method := self.parser.get_method()) != b"CONNECT":
            start = b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())
            headers = (b"%s: %s" % header for header in self.headers if header[0] != b"upgrade")
            self._head_without_upgrade = b"\r\n".join((start, *headers, b"\r\n"))

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._open_cycles.popleft()
        self._last_active = time.monotonic()
        if self._head_began is not None:  # of a pipelined request, which may have been left unread
            self._head_began = self._last_active
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._last_written = time.monotonic()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        for cycle in self._open_cycles:  # uvicorn tells only the newest
            cycle.scope["state"][ABANDONED] = self._lost_because
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def _refuse(self, status: int, message: str) -> None:
        """Answer a request that cannot be read, unless another's response is under way, and close."""
        if not (self._open_cycles and self._open_cycles[0].response_started):
            path = self.url.partition(b"?")[0].decode("latin-1")
            body = msgspec.json.encode(error_body(path, Fault(status, message)))
            lines = [
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}",
                "content-type: application/json",
                f"content-length: {len(body)}",
                "connection: close",
            ]
            if not self._open_cycles:  # or the app reports it, as abandoned
                lines.append(f"x-request-id: {self._on_bad_head(status, self.client)}")
            self.transport.write("\r\n".join((*lines, "\r\n")).encode() + body)
        self.transport.close()
