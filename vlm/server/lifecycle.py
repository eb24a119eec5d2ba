"""uvicorn's server: it opens once the model has loaded, drains on SIGTERM, and stops when the engine dies."""

import asyncio
import logging
import math
import signal
import socket
import threading
import time
from functools import partial
from types import FrameType
from typing import Any, cast

import uvicorn
from prometheus_client import CollectorRegistry
from starlette.applications import Starlette

from vlm.errors import EngineError
from vlm.sdk import AsyncLLM
from vlm.server.access_log import AccessLog
from vlm.server.connection import Connection
from vlm.server.http_metrics import HttpMetrics
from vlm.server.middleware import Gate, RootPath
from vlm.server.options import ServerOptions
from vlm.server.stats_log import StatsLog

logger = logging.getLogger("vlm")

# How long the server outlives its engine, so that a probe sees /health answer 503.
_SECONDS_TO_REPORT_DEATH = 2
# Longer than clients and load balancers keep an idle connection, or they would reuse one as it is being closed.
_KEEP_ALIVE_SECONDS = 75
# How long clients get to read their last bytes, once the server is stopping.
_SECONDS_TO_FLUSH = 5


class Server(uvicorn.Server):
    def __init__(self, options: ServerOptions, stop: threading.Event) -> None:
        self.registry = CollectorRegistry()
        self.engine_error: EngineError | None = None
        self._options = options
        self._stop = stop
        self._llm: AsyncLLM | None = None
        self._stats: StatsLog | None = None
        self._gate = Gate()
        self._access_log = AccessLog(self._gate, HttpMetrics(self.registry), options)
        self._drain_began = False
        self._deadline = math.inf
        connection: Any = partial(Connection, timeout=options.client_timeout, on_bad_head=self._access_log.on_bad_head)
        config = uvicorn.Config(
            RootPath(self._access_log, options.root_path) if options.root_path else self._access_log,
            http=connection,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SECONDS_TO_FLUSH + 2,
        )
        config.load()
        config.ssl = options.tls
        super().__init__(config)

    def open(self, app: Starlette, llm: AsyncLLM) -> None:
        """Let requests through to `app`. It may be called from any thread."""
        self._llm = llm
        if self._options.stats_interval:
            self._stats = StatsLog(self.registry, self._options.stats_interval)
        self._access_log.add_routes(app.routes)
        self._gate.open(app)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first SIGTERM begins a drain. A second one, or Ctrl-C, stops the server at once."""
        if sig != signal.SIGTERM:
            super().handle_exit(sig, frame)
        elif self._gate.refusing:
            self.should_exit = True
        else:
            self._gate.refusing = True

    async def on_tick(self, counter: int) -> bool:
        """uvicorn's poll, ten times a second: whether to stop."""
        now = time.monotonic()
        if counter % 10 == 0:
            for connection in self._connections():
                connection.enforce_timeouts(now)
        if self._stats:
            self._stats.poll()
        if self._llm and self._llm.error and not self.engine_error:
            self.engine_error = self._llm.error
            logger.error("The engine has stopped: %s", self.engine_error)
            self._stop_within(_SECONDS_TO_REPORT_DEATH)
        if self._gate.refusing and not self._drain_began:
            self._drain_began = True
            timeout = self._options.shutdown_timeout
            logger.info("Draining: up to %g s for %d open requests", timeout, self._gate.open_requests)
            self._stop_within(timeout)
        if (self._drain_began and not self._gate.open_requests) or now >= self._deadline or self._stop.is_set():
            self.should_exit = True
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._gate.close()
        if self._drain_began and self._gate.open_requests:
            logger.warning("Ending %d unfinished requests", self._gate.open_requests)
        if self._llm:
            # Closing the engine first ends each open request with an error that its client can read.
            await asyncio.to_thread(self._llm.close)
        # Before uvicorn's own deadline, at which it cancels the requests and logs a traceback for each.
        asyncio.get_running_loop().call_later(_SECONDS_TO_FLUSH, self._cut_off_all)
        await super().shutdown(sockets)

    def _connections(self) -> list[Connection]:
        return cast(list[Connection], list(self.server_state.connections))

    def _cut_off_all(self) -> None:
        for connection in self._connections():
            connection.cut_off()

    def _stop_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)
