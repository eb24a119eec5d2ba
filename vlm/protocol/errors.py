"""Errors in OpenAI's shape."""

from typing import Any

from vlm.errors import EngineError, RequestError

_TYPES = {
    400: "BadRequestError",
    404: "NotFoundError",
    405: "MethodNotAllowedError",
    413: "RequestTooLargeError",
    503: "ServiceUnavailableError",
}


class ModelNotFoundError(RequestError):
    """The request names a model that is not served."""


def error_body(status: int, message: str, param: str | None = None) -> dict[str, Any]:
    kind = _TYPES.get(status, "InternalServerError")
    # A message may quote a lone surrogate, which JSON encoders refuse.
    message = message.encode(errors="replace").decode()
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def describe_error(error: Exception) -> dict[str, Any]:
    """Only the client's own mistakes are spelled out. Other messages may hold paths and belong in the log."""
    if isinstance(error, RequestError):
        return error_body(404 if isinstance(error, ModelNotFoundError) else 400, str(error), error.param)
    if isinstance(error, EngineError):
        return error_body(503, "the engine has stopped; the server's log says why")
    return error_body(500, "internal error; the server's log has the details")
