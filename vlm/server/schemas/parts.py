"""What the schemas are written with."""

from typing import Any

Schema = dict[str, Any]


def ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def typed(kind: str, description: str = "", **keywords: Any) -> Schema:
    return {"type": kind, **keywords} | ({"description": description} if description else {})


def array(items: Schema, description: str = "", **keywords: Any) -> Schema:
    return typed("array", description, items=items, **keywords)


def enum(*words: str) -> Schema:
    return typed("string", enum=list(words))


def any_of(*schemas: Schema, description: str = "") -> Schema:
    return {"anyOf": list(schemas)} | ({"description": description} if description else {})


def or_null(schema: Schema) -> Schema:
    outer = {key: value for key, value in schema.items() if key in ("description", "default")}
    inner = {key: value for key, value in schema.items() if key not in outer}
    return any_of(*inner.get("anyOf", [inner]), typed("null")) | outer


def request(required: dict[str, Schema], **optional: Schema) -> Schema:
    """An object in a request: an optional field may be null, and unknown fields are ignored."""
    properties = required | {name: or_null(schema) for name, schema in optional.items()}
    return typed("object", properties=properties, required=list(required))


def reply(required: dict[str, Schema], **optional: Schema) -> Schema:
    """An object in a reply, which has no other fields."""
    return typed("object", properties=required | optional, required=list(required), additionalProperties=False)


def map_of(values: Schema, description: str = "", **keywords: Any) -> Schema:
    return typed("object", description, additionalProperties=values, **keywords)


TEXT, NUMBER, BOOLEAN, OBJECT = typed("string"), typed("number"), typed("boolean"), typed("object")
COUNT = typed("integer", minimum=0)


def tagged(kind: str, required: dict[str, Schema] | None = None, **optional: Schema) -> Schema:
    """An object in a request whose `type` says what it is."""
    return request({"type": enum(kind), **(required or {})}, **optional)


def tagged_reply(*kinds: str, **required: Schema) -> Schema:
    return reply({"type": enum(*kinds), **required})


def refs(names: str) -> Schema:
    return any_of(*map(ref, names.split()))
