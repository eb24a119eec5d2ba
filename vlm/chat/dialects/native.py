"""Tools, calls and results in the fields that transformers' templates read.

`show` is applied to the texts that must reach the prompt, and `escape` to the rest of what the client wrote.
"""

import json
from collections.abc import Callable
from typing import Any

from vlm.chat.checks import as_json
from vlm.chat.messages import Call, Message
from vlm.chat.tools.definitions import Tool, accepted_id

Show = Callable[[str], str]
Escape = Callable[[Any], Any]


def definition(tool: Tool, show: Show) -> dict[str, Any]:
    """The tool's function is escaped already."""
    return {"type": "function", "function": tool.function | {"name": show(tool.name)}}


def message_fields(message: Message, show: Show, escape: Escape) -> dict[str, Any]:
    if message.answers:
        return {"tool_call_id": accepted_id(message.answers.id), "name": escape(message.answers.name)}
    calls = [
        {
            "id": accepted_id(call.id),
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
