"""A decoded JSON body becomes a typed request, or an error that names the field."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from vlm.errors import RequestError
from vlm.protocol.errors import ModelNotFoundError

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
