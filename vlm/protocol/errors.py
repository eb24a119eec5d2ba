"""Errors in OpenAI's shape."""

import re
from typing import Any

from vlm.errors import EngineError, RequestError

_TYPES = {
    400: "BadRequestError",
    401: "AuthenticationError",
    404: "NotFoundError",
    405: "MethodNotAllowedError",
    413: "RequestTooLargeError",
    429: "RateLimitError",
    503: "ServiceUnavailableError",
}
_PRIVATE = re.compile(r"\n|Traceback|(?<!\S)\S*[/\\]")


class ModelNotFoundError(RequestError):
    """The request names a model that is not served."""


def error_body(status: int, message: str, param: str | None = None) -> dict[str, Any]:
    kind = _TYPES.get(status, "InternalServerError")
    # A message may quote a lone surrogate, which JSON encoders refuse.
    message = message.encode(errors="replace").decode()
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def describe_error(error: Exception) -> dict[str, Any]:
    """A client learns of its own mistakes, and of what stopped the engine. Paths and tracebacks stay in the log."""
    if isinstance(error, RequestError):
        return error_body(404 if isinstance(error, ModelNotFoundError) else 400, str(error), error.param)
    if isinstance(error, EngineError):
        cause = _PRIVATE.split(str(error), maxsplit=1)[0][:300].rstrip(" :;,")
        return error_body(503, f"the engine has stopped: {cause or 'the log of the server says why'}")
    return error_body(500, "internal error; the server's log has the details")
