"""The JSON schemas of the OpenAPI document. They describe; requests are checked in `vlm.protocol` and the SDK."""

from vlm.server.schemas import chat, messages, responses
from vlm.server.schemas.parts import Schema, ref

__all__ = ["SCHEMAS", "Schema", "ref"]

SCHEMAS = chat.SCHEMAS | responses.SCHEMAS | messages.SCHEMAS
