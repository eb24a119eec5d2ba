"""The schema of a job's replies, and the columns that it makes."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlm.errors import ConfigError
from vlm.user_files import read_text

Schema = Mapping[str, Any] | str | Path | type

_KEYWORDS = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref", "pattern"}
_SLIPS = {
    "[“”\xa0]": "use straight quotes and plain spaces",
    r",\s*[}\]]": "remove the comma before a closing bracket",
    r"(?m)(^|\s)(//|/\*|# )": "JSON has no comments",
}
_EXAMPLE = '{"type": "object", "properties": {"animal": {"type": "string"}}, "required": ["animal"]}'


def load_schema(schema: Schema) -> dict[str, Any]:
    """From a mapping, JSON text, the path of a file, or a Pydantic class."""
    value: Any = schema
    where = "the schema"
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        try:
            value = schema.model_json_schema()
        except Exception as error:  # Pydantic's own, or those of the class's hooks
            raise ConfigError(f"{schema.__name__} has no JSON schema: {error}") from error
    elif isinstance(schema, str | Path):
        if isinstance(schema, Path) or not schema.lstrip().startswith(("{", "[")):
            value, where = read_text(Path(schema)), f"the schema file {schema}"
        value = _parse(value, where)
    for wrapper in ("json_schema", "schema"):  # as copied from a request's response_format
        if isinstance(value, Mapping) and "properties" not in value and isinstance(value.get(wrapper), Mapping):
            value = value[wrapper]
    if not isinstance(value, Mapping) or not _KEYWORDS & value.keys():
        raise ConfigError(f"{where} is not a JSON schema, such as {_EXAMPLE}")
    return dict(value)


def _parse(text: str, where: str) -> Any:
    text = re.sub(r"(?m)^```\w*[ \t]*$", "", text)  # as pasted from a chat or a web page
    if not text.strip():
        raise ConfigError(f"{where} is empty")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        hint = next((f"; {advice}" for pattern, advice in _SLIPS.items() if re.search(pattern, text)), "")
        raise ConfigError(f"{where} is not valid JSON: {error}{hint}") from None
    except (RecursionError, ValueError):
        raise ConfigError(f"{where} is nested too deeply, or holds a number that is too long") from None


def field_kinds(schema: dict[str, Any]) -> dict[str, str]:
    """The properties of a reply, each with its JSON type, or "any" if it may have several."""
    kinds: dict[str, set[str]] = {}
    for branch in _branches(schema, schema):
        properties = branch.get("properties")
        for name, member in properties.items() if isinstance(properties, dict) else ():
            kinds.setdefault(name, set()).update(*map(_types, _branches(member, schema)))
    return {name: _one(types - {"null"}) for name, types in kinds.items()}


def _one(types: set[str]) -> str:
    return "number" if types == {"integer", "number"} else min(types) if len(types) == 1 else "any"


def _types(branch: dict[str, Any]) -> list[str]:
    types = branch.get("type", [])
    return list(map(str, types)) if isinstance(types, list) else [str(types)]


def _branches(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """The schema, and those that it refers to or combines."""
    found = [schema] if isinstance(schema, dict) else []
    for branch in found:
        members = [branch.get(key) for key in ("allOf", "anyOf", "oneOf")]
        for member in [_target(branch.get("$ref"), root), *(m for ms in members if isinstance(ms, list) for m in ms)]:
            if isinstance(member, dict) and not any(member is seen for seen in found):
                found.append(member)
    return found


def _target(reference: Any, root: Any) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    for key in reference.split("/")[1:]:
        root = root.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root
