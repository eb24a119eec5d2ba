"""Type checks for the plain values in a request. Each returns its value, or raises an error about `param`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from vlm.errors import RequestError

MAX_NESTING = 64
# Copying a JSON value holds the GIL throughout.
MAX_JSON_VALUES = 2**18
MAX_JSON_CHARACTERS = 2**23


def as_text(value: object, param: str) -> str:
    if not isinstance(value, str):
        raise RequestError.about(param, "must be a string")
    try:
        utf8_size(value)
    except UnicodeEncodeError:
        raise RequestError.about(param, "is not valid Unicode: it holds a lone surrogate") from None
    return value


def utf8_size(text: str) -> int:
    if text.isascii():
        return len(text)
    step = 2**20  # a huge text is never copied whole
    return sum(len(text[start : start + step].encode()) for start in range(0, len(text), step))


def as_object(value: object, param: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise RequestError.about(param, "must be an object")
    return value


def as_list(value: object, param: str, most: int | None = None) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise RequestError.about(param, "must be a list")
    if most is not None and len(value) > most:
        raise RequestError.about(param, f"may hold at most {most} items, but has {len(value)}")
    return value


def as_flag(value: object, param: str) -> bool:
    if not isinstance(value, bool):
        raise RequestError.about(param, "must be true or false")
    return value


def as_json(value: object, param: str) -> Any:
    """A copy made of JSON's own types, shallow enough to walk by recursion."""
    _check_json_size(value, param)
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise RequestError.about(param, f"must be JSON: {error}") from None
    return json.loads(as_text(text, param))


def _check_json_size(value: object, param: str) -> None:
    level, values, characters = [value], 0, 0
    for _ in range(MAX_NESTING):
        containers = {id(item): item for item in level if isinstance(item, dict | list | tuple)}.values()
        if (values := values + sum(map(len, containers))) > MAX_JSON_VALUES:
            raise RequestError.about(param, f"may hold at most {MAX_JSON_VALUES} values")
        keys = [key for item in containers if isinstance(item, dict) for key in item]
        characters += sum(len(item) for item in level + keys if isinstance(item, str))
        if characters > MAX_JSON_CHARACTERS:
            raise RequestError.about(param, f"may hold at most {MAX_JSON_CHARACTERS} characters")
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
        if not level:
            return
    raise RequestError.about(param, f"is nested more than {MAX_NESTING} deep")
