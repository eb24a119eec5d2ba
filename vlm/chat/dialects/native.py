"""Tools, calls and results in the fields that transformers' templates read.

`show` is applied to the texts that must reach the prompt, and `escape` to the rest of what the client wrote.
"""

import hashlib
import json
from collections.abc import Callable
from typing import Any

from vlm.chat.checks import as_json
from vlm.chat.messages import Call, Message
from vlm.chat.tools import CALL_ID_ALPHABET, CALL_ID_LENGTH, Tool

Show = Callable[[str], str]
Escape = Callable[[Any], Any]


def definition(tool: Tool, show: Show, escape: Escape) -> dict[str, Any]:
    return {"type": "function", "function": escape(tool.function) | {"name": show(tool.name)}}


def message_fields(message: Message, show: Show, escape: Escape) -> dict[str, Any]:
    if message.answers:
        return {"tool_call_id": _accepted_id(message.answers.id), "name": escape(message.answers.name)}
    calls = [
        {
            "id": _accepted_id(call.id),
            "type": "function",
            "function": {"name": show(call.name), "arguments": escape(_arguments(call))},
        }
        for call in message.calls
    ]
    return {"tool_calls": calls} if calls else {}


def _arguments(call: Call) -> Any:
    try:
        return as_json(json.loads(call.arguments), "arguments")
    except (ValueError, RecursionError):
        return call.arguments


def _accepted_id(call_id: str) -> str:
    """Foreign ids are hashed whole, since many share their first or last characters."""
    if len(call_id) == CALL_ID_LENGTH and set(call_id) <= set(CALL_ID_ALPHABET):
        return call_id
    digest = hashlib.sha256(call_id.encode()).digest()
    return "".join(CALL_ID_ALPHABET[byte % len(CALL_ID_ALPHABET)] for byte in digest[:CALL_ID_LENGTH])
