"""Reading `mm_processor_kwargs`, whose names are those of transformers' image processors."""

from collections.abc import Mapping
from typing import Any

from vlm.errors import RequestError

PARAM = "mm_processor_kwargs"


def refusal(name: str, cause: str) -> RequestError:
    return RequestError(f"{PARAM}.{name} {cause}", PARAM)


def flattened(settings: object, *known: str) -> dict[str, Any]:
    """Keyed as `known` is, where `size.longest_edge` is a key inside `size`. Null means not given."""
    if not isinstance(settings, Mapping):
        raise RequestError(f"{PARAM} must be an object", PARAM)
    flat = {}
    for key, value in settings.items():
        nested = isinstance(value, Mapping) and any(name.startswith(f"{key}.") for name in known)
        for name, item in ((f"{key}.{inner}", item) for inner, item in value.items()) if nested else [(key, value)]:
            if item is None:
                continue
            if name not in known:
                raise refusal(ascii(str(name)[:64])[1:-1], f"is not supported; this model takes {', '.join(known)}")
            flat[name] = item
    return flat


def count(flat: Mapping[str, Any], name: str, default: int, most: int) -> int:
    if name not in flat:
        return default
    if type(value := flat[name]) is not int or not 0 < value <= most:
        raise refusal(name, f"must be an integer from 1 to {most}, the limit of this model as it is served")
    return value
