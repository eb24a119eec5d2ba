"""The server's log, which never makes it wait. It is set before the engine starts, so keep imports light."""

import json
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any, TextIO

from vlm.server.record import current_request

ACCESS_LOGGER = "vlm.access"

_MAX_WAITING_BYTES = 2**20  # about 4,000 requests' lines
_SECONDS_TO_FLUSH = 2
_BARE_VALUE = re.compile(r"[\w.:/+@-]+", re.ASCII)


@contextmanager
def server_logging(level: int, uvicorn_level: int | None, as_json: bool) -> Iterator[None]:
    """Stand in for the `vlm` command's handler, and take uvicorn's and asyncio's lines too."""
    logger = logging.getLogger("vlm")
    logger.setLevel(level)
    # As in vLLM, where the access log is uvicorn's.
    logging.getLogger(ACCESS_LOGGER).setLevel(max(level, uvicorn_level or 0))
    logging.getLogger("uvicorn.error").setLevel(uvicorn_level or max(level, logging.WARNING))
    if not (logger.handlers and sys.__stderr__):  # the calling program has its own logging, or there is no stderr
        yield
        return
    handler = _QueuedHandler(sys.__stderr__)
    handler.setFormatter(_JsonFormatter() if as_json else _TextFormatter())
    installed = {each: each.handlers for each in map(logging.getLogger, ("vlm", "uvicorn", "asyncio"))}
    for each in installed:
        each.handlers = [handler]
    try:
        yield
    finally:
        for each, handlers in installed.items():
            each.handlers = handlers
        handler.finish()


class _QueuedHandler(logging.Handler):
    """Formats on the caller's thread, which knows the request, and writes on its own. A full queue drops lines."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        # Not through the stream: a thread that is stuck in it holds a lock that Python needs to exit.
        self._descriptor, self._encoding = stream.fileno(), stream.encoding
        self._changed = threading.Condition()
        self._lines: list[bytes] = []
        self._bytes = self._dropped = 0
        self._finished = False
        self._writer = threading.Thread(target=self._write_until_finished, name="vlm-log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self._encode(record)
        except Exception:
            self.handleError(record)
            return
        with self._changed:
            if self._bytes < _MAX_WAITING_BYTES:
                self._lines.append(line)
                self._bytes += len(line)
                self._changed.notify()
            else:
                self._dropped += 1

    def finish(self) -> None:
        with self._changed:
            self._finished = True
            self._changed.notify()
        self._writer.join(_SECONDS_TO_FLUSH)
        if self._writer.is_alive():  # nobody reads, so the command's last line would keep it from exiting
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._descriptor)

    def _encode(self, record: logging.LogRecord) -> bytes:
        return f"{self.format(record)}\n".encode(self._encoding, "backslashreplace")

    def _write_until_finished(self) -> None:
        finished = False
        while not finished:
            with self._changed:
                self._changed.wait_for(lambda: self._lines or self._finished)
                lines, dropped, finished = self._lines, self._dropped, self._finished
                self._lines, self._bytes, self._dropped = [], 0, 0
            if dropped:
                notice = {"levelname": "WARNING", "msg": "The log was read too slowly", "fields": {"dropped": dropped}}
                lines.append(self._encode(logging.makeLogRecord(notice)))
            for line in lines:  # one write each, so that what other processes print falls between lines
                with suppress(OSError):
                    while line:
                        line = line[os.write(self._descriptor, line) :]


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    """What was logged with `extra={"fields": ...}`, after the id of the request that is being served."""
    request = current_request.get()
    return ({"request_id": request.id} if request else {}) | getattr(record, "fields", {})


class _TextFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        pairs = (f"{name}={_quoted(str(value))}" for name, value in _fields(record).items())
        return " ".join((super().formatMessage(record).rstrip(), *pairs))


def _quoted(value: str) -> str:
    """A client's text must not pass for another field or line, or reach a terminal as a control code."""
    return value if _BARE_VALUE.fullmatch(value) else json.dumps(value)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "message": record.getMessage().rstrip(),
            **_fields(record),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)
