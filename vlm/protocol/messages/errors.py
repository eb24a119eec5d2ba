"""Errors in Anthropic's shape."""

from vlm.protocol.common import Fault, Json

# The clients' types have none for a body that is too large, or for a wrong method.
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def is_messages_path(path: str) -> bool:
    """`path` may begin with a root path."""
    return "/v1/messages/" in f"{path}/"


def messages_error(fault: Fault) -> Json:
    message = fault.safe_message
    if fault.overflow:  # the words by which Anthropic's clients know it
        message = f"prompt is too long: {message}"
    elif fault.param and fault.param not in message:  # this shape has no other place for the field
        message = f"{fault.param}: {message}"
    kind = _ERROR_TYPES.get(fault.status, "invalid_request_error")
    error: Json = {"type": kind, "message": message}
    if fault.param == "thread":  # the client's tool runner asks for one, and at this code sends whole histories instead
        error["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": error}
