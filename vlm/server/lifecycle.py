"""Runs the app under uvicorn, drains it on SIGTERM, and stops it when the engine dies."""

import asyncio
import logging
import math
import signal
import socket
import ssl
import time
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from vlm.errors import EngineError
from vlm.sdk import AsyncLLM
from vlm.server.middleware import Drain

logger = logging.getLogger("vlm")

# How long the server outlives its engine, so that a probe sees /health answer 503.
_SECONDS_TO_REPORT_DEATH = 2
# Longer than clients and load balancers keep an idle connection, or they would reuse one as it is being closed.
_KEEP_ALIVE_SECONDS = 75


def serve(
    app: ASGIApp, listener: socket.socket, llm: AsyncLLM, shutdown_timeout: float, tls: ssl.SSLContext | None = None
) -> None:
    """Run until Ctrl-C, or until SIGTERM and the end of the open requests. Raises the engine's error if it dies."""
    drain = Drain(app)
    config = uvicorn.Config(
        drain,
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=5,
    )
    config.load()
    config.ssl = tls
    server = _Server(config, llm, drain, shutdown_timeout)
    host, port = listener.getsockname()[:2]
    logger.info("Serving on %s://%s:%d", "https" if tls else "http", f"[{host}]" if ":" in host else host, port)
    server.run([listener])
    if server.engine_error:
        raise server.engine_error


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, llm: AsyncLLM, drain: Drain, shutdown_timeout: float) -> None:
        super().__init__(config)
        self._llm = llm
        self._drain = drain
        self._shutdown_timeout = shutdown_timeout
        self._drain_began = False
        self._deadline = math.inf
        self.engine_error: EngineError | None = None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first SIGTERM begins a drain. A second one, or Ctrl-C, stops the server at once."""
        if sig != signal.SIGTERM:
            super().handle_exit(sig, frame)
        elif self._drain.refusing:
            self.should_exit = True
        else:
            self._drain.refusing = True

    async def on_tick(self, counter: int) -> bool:
        """uvicorn's poll, ten times a second: whether to stop."""
        if self._llm.error and not self.engine_error:
            self.engine_error = self._llm.error
            logger.error("The engine has stopped: %s", self.engine_error)
            self._stop_within(_SECONDS_TO_REPORT_DEATH)
        if self._drain.refusing and not self._drain_began:
            self._drain_began = True
            logger.info("Draining: up to %g s for %d open requests", self._shutdown_timeout, self._drain.open_requests)
            self._stop_within(self._shutdown_timeout)
        if (self._drain_began and not self._drain.open_requests) or time.monotonic() >= self._deadline:
            self.should_exit = True
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._drain.refusing = True
        if self._drain_began and self._drain.open_requests:
            logger.warning("Ending %d unfinished requests", self._drain.open_requests)
        # Closing the engine first ends each open request with an error that its client can read.
        await asyncio.to_thread(self._llm.close)
        await super().shutdown(sockets)

    def _stop_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)
