"""What every API shares: errors in OpenAI's shape, typed fields, and the envelope of a reply."""

import re
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from vlm.errors import EngineError, RequestError
from vlm.outputs import RequestOutput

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


T = TypeVar("T")
# Fields of OpenAI and vLLM that would change the answer, with the values that ask for nothing.
Unsupported = Mapping[str, tuple[Any, ...]]


def given_fields(body: Any, unsupported: Unsupported) -> dict[str, Any]:
    """A null field counts as left out."""
    if not isinstance(body, dict):
        raise RequestError("the request body must be a JSON object")
    fields = {name: value for name, value in body.items() if value is not None}
    for name, value in fields.items():
        if name in unsupported and value not in unsupported[name]:
            raise RequestError(f"{name} is not supported by this server", name)
    return fields


def convert(value: Any, kind: type[T], param: str = "") -> T:
    """`param` is where `value` lies in the body, if it is not the body itself."""
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise _naming_the_field(str(error), param) from None


def check_model(model: str | None, model_names: Sequence[str]) -> None:
    if model and model not in model_names:
        served = ", ".join(model_names)
        raise ModelNotFoundError(f"The model `{model}` does not exist. This server has: {served}", "model")


def _naming_the_field(complaint: str, param: str) -> RequestError:
    """Reword msgspec's "Expected `bool`, got `str` - at `$.stream`"."""
    if match := re.fullmatch(r"(.*) - at .*`\$\.([\w.]+).*`", complaint, re.DOTALL):
        complaint, param = match[1], f"{param}.{match[2]}".lstrip(".")
    if match := re.fullmatch(r"Object missing required field `(\w+)`", complaint):
        param = f"{param}.{match[1]}".lstrip(".")
        return RequestError(f"{param} is required", param)
    return RequestError(f"bad value for {param or 'the request body'}: {complaint}", param or None)


Json = dict[str, Any]


def header(id_prefix: str, kind: str, model: str) -> Json:
    return {"id": f"{id_prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def usage(outputs: Sequence[RequestOutput], generated: int | None = None) -> Json:
    if generated is None:
        generated = sum(len(choice.token_ids) for output in outputs for choice in output.outputs)
    details = {
        "cached_tokens": sum(output.num_cached_tokens for output in outputs),
        "image_tokens": sum(sum(output.image_tokens) for output in outputs),
    }
    prompt = sum(len(output.prompt_token_ids) for output in outputs)
    return counts(prompt, generated) | {"prompt_tokens_details": details}


def counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
