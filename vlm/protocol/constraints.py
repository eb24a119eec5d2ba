"""The several ways in which a request can say what its reply must look like."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from vlm.errors import RequestError
from vlm.protocol.common import convert
from vlm.sampling_params import StructuredOutputsParams

_ALIASES = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}


class JsonSchemaFormat(msgspec.Struct, frozen=True):
    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is always enforced


class ResponseFormat(msgspec.Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None
    schema: Any = None  # where other servers take it

    def __post_init__(self) -> None:
        if self.type != "json_schema" and (self.json_schema or self.schema is not None):
            raise ValueError(f"the type {self.type} takes no schema; use the type json_schema, with json_schema.schema")


def constraint_field(fields: Mapping[str, Any]) -> str | None:
    """The one field that constrains the reply, if any does."""
    names = [name for name in ("structured_outputs", *_ALIASES) if name in fields]
    if convert(fields.get("response_format", {"type": "text"}), ResponseFormat, "response_format").type != "text":
        names.insert(0, "response_format")
    if len(names) > 1:
        raise RequestError(f"{names[0]} and {names[1]} cannot be used together", names[0])
    return names[0] if names else None


def parse_constraint(name: str, value: Any) -> StructuredOutputsParams:
    if name == "response_format":
        return _from_response_format(convert(value, ResponseFormat, name))
    options = {_ALIASES[name]: value} if name in _ALIASES else convert(value, dict[str, Any], name)
    known = StructuredOutputsParams.__struct_fields__
    for key, item in options.items():
        # vLLM's clients send its other options too, switched off.
        if key not in known and item is not None and item is not False:
            raise RequestError(f"{name}.{key} is not supported", name)
    return StructuredOutputsParams(**{key: options[key] for key in known if options.get(key) is not None})


def _from_response_format(given: ResponseFormat) -> StructuredOutputsParams:
    if given.type == "json_object":
        return StructuredOutputsParams(json_object=True)
    if given.json_schema is None:
        raise RequestError("response_format.json_schema is required", "response_format.json_schema")
    return StructuredOutputsParams(json=given.json_schema.schema)
