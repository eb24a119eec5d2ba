"""Take a port, serve on it, and stop when told to or when the engine dies."""

import asyncio
import logging
import socket
import time
from typing import TYPE_CHECKING

import uvicorn
from starlette.types import ASGIApp

from vlm.errors import ConfigError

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


def serve(app: ASGIApp, listener: socket.socket, llm: "AsyncLLM") -> None:
    """Run until a signal comes. Raises the engine's error if it dies."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        log_level="warning",
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=5,
    )
    server = _Server(config, llm)
    host, port = listener.getsockname()[:2]
    logger.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    server.run([listener])
    if server.engine_died_at is not None and llm.error:
        raise llm.error


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, llm: "AsyncLLM") -> None:
        super().__init__(config)
        self._llm = llm
        self.engine_died_at: float | None = None

    async def on_tick(self, counter: int) -> bool:
        """Whether to stop. After the engine dies, /health answers 503 for a moment first."""
        if self._llm.error:
            self.engine_died_at = self.engine_died_at or time.monotonic()
            self.should_exit |= time.monotonic() - self.engine_died_at > _SECONDS_TO_REPORT_DEATH
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Closing the engine first ends each open request with an error that its client can read.
        await asyncio.to_thread(self._llm.close)
        await super().shutdown(sockets)
