"""Runs the web server on a thread, so that it answers probes while the main thread loads the model.

This is imported before the engine starts, so uvicorn and the rest are imported on that thread.
"""

import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Self

from vlm.server.options import ServerOptions

if TYPE_CHECKING:
    from starlette.applications import Starlette

    from vlm.sdk import AsyncLLM
    from vlm.server.lifecycle import Server

logger = logging.getLogger("vlm")

# Imports would take the GIL from the main thread, which needs a few milliseconds to start the engine's process.
_HEAD_START_SECONDS = 0.1


class ServerThread:
    """Enter it just before the engine starts. Requests wait until `serve`, and get a 503 if that never comes."""

    def __init__(self, listener: socket.socket, options: ServerOptions) -> None:
        self._listener = listener
        self._options = options
        self._stop = threading.Event()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="vlm-http")
        host, port = listener.getsockname()[:2]
        self._url = f"{'https' if options.tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"

    def __enter__(self) -> Self:
        self._built = self._thread.submit(self._build)
        self._ran = self._thread.submit(self._run)
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.shutdown()

    def server(self) -> "Server":
        """Waits for the thread to finish its imports."""
        server = self._built.result()
        assert server
        return server

    def serve(self, app: "Starlette", llm: "AsyncLLM") -> None:
        """Block until Ctrl-C, or SIGTERM and the end of the open requests. Raises the engine's error if it dies."""
        server = self.server()
        with server.capture_signals():
            logger.info("Serving on %s", self._url)
            server.open(app, llm)
            # In short waits, since a signal that lands on another thread does not wake this one.
            while not wait([self._ran], timeout=0.5).done:
                pass
        self._ran.result()
        if server.engine_error:
            raise server.engine_error

    def _build(self) -> "Server | None":
        if self._stop.wait(_HEAD_START_SECONDS):
            return None
        from vlm.server.lifecycle import Server

        return Server(self._options, self._stop)

    def _run(self) -> None:
        if server := self._built.result():
            logger.debug("Listening on %s", self._url)
            server.run([self._listener])
