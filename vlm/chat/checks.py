"""Type checks for the plain values in a request. Each returns its value, or raises an error about `param`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from vlm.errors import RequestError

MAX_NESTING = 64


def as_text(value: object, param: str) -> str:
    if not isinstance(value, str):
        raise RequestError.about(param, "must be a string")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise RequestError.about(param, "is not valid Unicode: it holds a lone surrogate") from None
    return value


def as_object(value: object, param: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise RequestError.about(param, "must be an object")
    return value


def as_list(value: object, param: str) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise RequestError.about(param, "must be a list")
    return value


def as_flag(value: object, param: str) -> bool:
    if not isinstance(value, bool):
        raise RequestError.about(param, "must be true or false")
    return value


def as_json(value: object, param: str) -> Any:
    """A copy made of JSON's own types, shallow enough to walk by recursion."""
    level = [value]
    for _ in range(MAX_NESTING):
        containers = {id(item): item for item in level if isinstance(item, dict | list | tuple)}.values()
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    if level:
        raise RequestError.about(param, f"is nested more than {MAX_NESTING} deep")
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise RequestError.about(param, f"must be JSON: {error}") from None
    return json.loads(as_text(text, param))
