"""What every API shares: errors in OpenAI's shape, typed fields, and the envelope of a reply."""

import re
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import msgspec

from vlm.errors import ContextOverflowError, EngineError, OverloadedError, RequestError
from vlm.outputs import RequestOutput
from vlm.sampling_params import MAX_BIASES, MAX_STOP_TOKEN_IDS

Json = dict[str, Any]
T = TypeVar("T")
# Fields of OpenAI, vLLM and other servers that would change the answer, with the values that ask for nothing.
Unsupported = Mapping[str, tuple[Any, ...]]

MAX_FIELDS = 1024
MAX_CHOICES_IN_ALL = 1024  # prompts times n
MAX_PROMPT_IDS = 2**21  # in all of a request's prompts
# The most items in each field that is walked on the event loop.
_MAX_ITEMS = {
    "logit_bias": MAX_BIASES,
    "mm_processor_kwargs": MAX_FIELDS,
    "prompt": MAX_PROMPT_IDS,
    "repetition_detection": MAX_FIELDS,
    "stop_token_ids": MAX_STOP_TOKEN_IDS,
    "structured_outputs": MAX_FIELDS,
    "tokens": MAX_PROMPT_IDS,
    "vllm_xargs": MAX_FIELDS,
}
# JSON has one kind of number, and some clients write every one as a float.
_INTEGER_FIELDS = {
    *("logprobs", "max_completion_tokens", "max_tokens", "min_tokens", "n", "priority", "prompt_logprobs", "seed"),
    *("no_repeat_ngram_size", "repeat_last_n", "top_k", "top_logprobs"),
    *("reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"),
}
_OBJECTS_OF_INTEGERS = {"repetition_detection", "vllm_xargs"}
_TOKEN_ID_FIELDS = {"prompt", "stop_token_ids", "tokens"}

_ERROR_TYPES = {
    400: "BadRequestError",
    401: "AuthenticationError",
    404: "NotFoundError",
    405: "MethodNotAllowedError",
    408: "RequestTimeoutError",
    413: "RequestTooLargeError",
    429: "RateLimitError",
    503: "ServiceUnavailableError",
}
# Where an engine's error turns to what only the log may show: a second line, a traceback or a path.
_PRIVATE = re.compile(r"\n|Traceback|(?<!\S)\S*[/\\]")


class NotFoundError(RequestError):
    """The request names something that the server does not have."""


class ModelNotFoundError(NotFoundError):
    """The request names a model that is not served."""


class Fault(NamedTuple):
    """What a client is told of an error, in whichever shape its API has."""

    status: int
    message: str
    param: str | None = None
    overflow: bool = False  # the prompt does not fit the context

    @property
    def safe_message(self) -> str:
        """A message may quote a lone surrogate, which JSON encoders refuse."""
        return self.message.encode(errors="replace").decode()


def fault_of(error: Exception) -> Fault:
    """A client learns of its own mistakes and of what stopped the engine, no more."""
    if isinstance(error, RequestError):
        status = 404 if isinstance(error, NotFoundError) else 400
        return Fault(status, str(error), error.param, isinstance(error, ContextOverflowError))
    if isinstance(error, OverloadedError):
        return Fault(429, str(error))
    if isinstance(error, EngineError):
        cause = _PRIVATE.split(str(error), maxsplit=1)[0][:300].rstrip(" :;,")
        return Fault(503, f"the engine has stopped: {cause or 'the log of the server says why'}")
    return Fault(500, "internal error; the server's log has the details")


def openai_error(fault: Fault) -> Json:
    kind = _ERROR_TYPES.get(fault.status, "InternalServerError")
    return {"error": {"message": fault.safe_message, "type": kind, "param": fault.param, "code": fault.status}}


def describe_error(error: Exception) -> Json:
    return openai_error(fault_of(error))


def given_fields(body: Any, unsupported: Unsupported) -> dict[str, Any]:
    """The body's fields that are not null, unless one of them is unsupported or too long."""
    if not isinstance(body, dict):
        raise RequestError("the request body must be a JSON object")
    if len(body) > MAX_FIELDS:
        raise RequestError(f"the request body may have at most {MAX_FIELDS} fields")
    fields = {name: value for name, value in body.items() if value is not None}
    for name, value in fields.items():
        if name in unsupported and value not in unsupported[name]:
            raise RequestError.about(name, "is not supported by this server")
        if name in _MAX_ITEMS and isinstance(value, list | dict):
            _check_length(name, value)
        if name in _INTEGER_FIELDS:
            fields[name] = _as_integer(value)
        elif name in _OBJECTS_OF_INTEGERS and type(value) is dict:
            fields[name] = {key: _as_integers(_as_integer(item)) for key, item in value.items()}
        elif name in _TOKEN_ID_FIELDS and type(value) is list:
            fields[name] = list(map(_as_integers, value)) if value and type(value[0]) is list else _as_integers(value)
    return fields


def _check_length(name: str, items: list[Any] | dict[str, Any]) -> None:
    """A list of lists counts as the items of those."""
    count = len(items)
    if count <= _MAX_ITEMS[name] and isinstance(items, list) and list in set(map(type, items)):
        if count > MAX_CHOICES_IN_ALL:
            raise RequestError.about(name, f"holds {count} lists, for more than {MAX_CHOICES_IN_ALL} choices")
        count = sum(len(item) for item in items if type(item) is list)
    if count > _MAX_ITEMS[name]:
        raise RequestError.about(name, f"may hold at most {_MAX_ITEMS[name]} items")


def _as_integer(value: Any) -> Any:
    return int(value) if type(value) is float and value.is_integer() else value


def _as_integers(items: Any) -> Any:
    """A list of numbers with 3 for 3.0. Anything else is left for the checks of types."""
    if type(items) is list and float in (kinds := set(map(type, items))) and kinds <= {int, float}:
        with suppress(msgspec.ValidationError):
            return msgspec.convert(items, list[int], strict=False)
    return items


def convert(value: Any, kind: type[T], param: str = "") -> T:
    """Check `value` against a type, and convert it. `param` is its field, if it is not the whole body."""
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise _validation_error(str(error), param) from None
    except UnicodeEncodeError:  # a batch file's JSON may hold what the server's decoder refuses
        raise _validation_error("it holds a lone surrogate", param) from None


def check_model(model: str | None, model_names: Sequence[str]) -> None:
    if model and model not in model_names:
        served = ", ".join(model_names)
        raise ModelNotFoundError(f"The model `{model[:256]}` does not exist. This server has: {served}", "model")


def _validation_error(complaint: str, param: str) -> RequestError:
    """Read the field and the cause from msgspec, which gives only text: "Expected `bool` - at `$.stream`"."""
    if match := re.fullmatch(r"(.*) - at .*`\$\.([\w.]+).*`", complaint, re.DOTALL):
        complaint, param = match[1], f"{param}.{match[2]}".lstrip(".")
    if match := re.fullmatch(r"Object missing required field `(\w+)`", complaint):
        param = f"{param}.{match[1]}".lstrip(".")
        return RequestError.about(param, "is required")
    if not param:
        return RequestError(f"bad value for the request body: {complaint}")
    return RequestError.about(param, complaint, wording="bad value for {field}: {cause}")


def header(id_prefix: str, kind: str, model: str) -> Json:
    """The fields that a reply and all its chunks begin with."""
    return {"id": f"{id_prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def usage(outputs: Sequence[RequestOutput], generated: int | None = None) -> Json:
    """A reply's `usage`. `generated` replaces the count of the outputs' tokens."""
    if generated is None:
        generated = sum(len(choice.token_ids) for output in outputs for choice in output.outputs)
    details = {
        "cached_tokens": sum(output.num_cached_tokens for output in outputs),
        "image_tokens": sum(sum(output.image_tokens) for output in outputs),
    }
    prompt = sum(len(output.prompt_token_ids) for output in outputs)
    return token_counts(prompt, generated) | {"prompt_tokens_details": details}


def token_counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
