"""Take a port, serve on it, and stop when told to or when the engine dies."""

import asyncio
import logging
import math
import signal
import socket
import ssl
import time
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn
from starlette.types import ASGIApp

from vlm.errors import ConfigError, EngineError
from vlm.server.gate import Gate

if TYPE_CHECKING:
    from vlm.sdk import AsyncLLM

logger = logging.getLogger("vlm")

_SECONDS_TO_REPORT_DEATH = 2
# Longer than clients and load balancers keep an idle connection, or they would reuse one as it is being closed.
_KEEP_ALIVE_SECONDS = 75


def listen(host: str, port: int) -> socket.socket:
    """Connections wait in the socket's backlog until `serve` begins."""
    try:
        addresses = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        cause = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        raise ConfigError(f"cannot listen on {host}:{port}: {cause}; choose another --port or --host") from None
    # Connections inherit this. Without it a token can wait 40 ms for the acknowledgement of the last one.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(
    app: ASGIApp, listener: socket.socket, llm: "AsyncLLM", shutdown_timeout: float, tls: ssl.SSLContext | None = None
) -> None:
    """Run until Ctrl-C, or until SIGTERM and the end of the open requests. Raises the engine's error if it dies."""
    gate = Gate(app)
    config = uvicorn.Config(
        gate,
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=5,
    )
    config.load()
    config.ssl = tls
    server = _Server(config, llm, gate, shutdown_timeout)
    host, port = listener.getsockname()[:2]
    logger.info("Serving on %s://%s:%d", "https" if tls else "http", f"[{host}]" if ":" in host else host, port)
    server.run([listener])
    if server.engine_error:
        raise server.engine_error


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, llm: "AsyncLLM", gate: Gate, shutdown_timeout: float) -> None:
        super().__init__(config)
        self._llm = llm
        self._gate = gate
        self._shutdown_timeout = shutdown_timeout
        self._draining = False
        self._deadline = math.inf
        self.engine_error: EngineError | None = None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig != signal.SIGTERM:
            super().handle_exit(sig, frame)
        elif self._gate.closed:
            self.should_exit = True
        else:
            self._gate.closed = True

    async def on_tick(self, counter: int) -> bool:
        """Whether to stop. After the engine dies, /health answers 503 for a moment first."""
        if self._llm.error and not self.engine_error:
            self.engine_error = self._llm.error
            logger.error("The engine has stopped: %s", self.engine_error)
            self._stop_within(_SECONDS_TO_REPORT_DEATH)
        if self._gate.closed and not self._draining:
            self._draining = True
            logger.info("Draining: up to %g s for %d open requests", self._shutdown_timeout, self._gate.open_requests)
            self._stop_within(self._shutdown_timeout)
        if (self._draining and not self._gate.open_requests) or time.monotonic() >= self._deadline:
            self.should_exit = True
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._gate.closed = True
        if self._draining and self._gate.open_requests:
            logger.warning("Ending %d unfinished requests", self._gate.open_requests)
        # Closing the engine first ends each open request with an error that its client can read.
        await asyncio.to_thread(self._llm.close)
        await super().shutdown(sockets)

    def _stop_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)
