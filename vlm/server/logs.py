"""The form of the server's log lines, as text or JSON. It is set before the engine starts, so keep imports light."""

import json
import logging
import re
from datetime import UTC, datetime
from typing import Any

from vlm.server.record import current_request

ACCESS_LOGGER = "vlm.access"

_BARE_VALUE = re.compile(r"[\w.:/+@-]+", re.ASCII)


def configure_logging(level: int, uvicorn_level: int | None, as_json: bool) -> None:
    """Adapt the handler that the `vlm` command has installed, and send uvicorn's and asyncio's lines to it too."""
    logger = logging.getLogger("vlm")
    logger.setLevel(level)
    # As in vLLM, where the access log is uvicorn's.
    logging.getLogger(ACCESS_LOGGER).setLevel(max(level, uvicorn_level or 0))
    logging.getLogger("uvicorn.error").setLevel(uvicorn_level or max(level, logging.WARNING))
    for handler in logger.handlers:
        handler.setFormatter(_JsonFormatter() if as_json else _TextFormatter())
        for name in ("uvicorn", "asyncio"):
            logging.getLogger(name).addHandler(handler)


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
