"""A request's tool fields, checked, and the ids of tool calls."""

import hashlib
import secrets
import string
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from vlm.chat.checks import as_flag, as_json, as_list, as_object, as_text
from vlm.errors import RequestError

CALL_ID_ALPHABET = string.ascii_letters + string.digits
CALL_ID_LENGTH = 9  # Mistral's templates take no other


@dataclass(frozen=True)
class Tool:
    name: str
    function: dict[str, Any]  # as it was sent
    param: str  # its field in the request, for errors


@dataclass(frozen=True)
class ToolOffer:
    """What a request offers the model: its `tools`, `tool_choice` and `parallel_tool_calls`."""

    tools: tuple[Tool, ...]
    choice: Literal["none", "auto", "required"] | Tool  # a Tool is a named tool_choice
    parallel: bool


def parse_offer(tools: object, tool_choice: Any, parallel_tool_calls: object) -> ToolOffer:
    by_name: dict[str, Tool] = {}
    for index, raw in enumerate(as_list(() if tools is None else tools, "tools")):
        tool = _tool(raw, f"tools[{index}]")
        if by_name.setdefault(tool.name, tool) is not tool:
            raise RequestError(f"two tools are named {tool.name!r}", f"{tool.param}.name")
    parallel = parallel_tool_calls is None or as_flag(parallel_tool_calls, "parallel_tool_calls")
    return ToolOffer(tuple(by_name.values()), _choice(tool_choice, by_name), parallel)


def _tool(raw: object, param: str) -> Tool:
    tool = as_object(raw, param)
    if tool.get("type", "function") != "function":
        raise RequestError(f"{param}.type must be 'function'", f"{param}.type")
    param = f"{param}.function"
    function = as_json(dict(as_object(tool.get("function"), param)), param)
    function = {key: value for key, value in function.items() if value is not None}
    name = as_text(function.get("name"), f"{param}.name")
    if not name or not name.isprintable():
        raise RequestError(f"{param}.name must be printable, and not empty", f"{param}.name")
    as_text(function.get("description", ""), f"{param}.description")
    as_object(function.get("parameters", {}), f"{param}.parameters")
    return Tool(name, function, param)


def _choice(choice: Any, tools: Mapping[str, Tool]) -> Literal["none", "auto", "required"] | Tool:
    if choice is None or choice == "auto":
        return "auto" if tools else "none"
    if choice == "required" and not tools:
        raise RequestError("tool_choice is 'required', but there are no tools", "tool_choice")
    if choice in ("none", "required"):
        return choice
    if not isinstance(choice, Mapping) or choice.get("type", "function") != "function":
        raise RequestError(
            'tool_choice must be none, auto, required or {"type": "function", "function": {"name": ...}}', "tool_choice"
        )
    name = as_text(as_object(choice.get("function"), "tool_choice.function").get("name"), "tool_choice.function.name")
    if name not in tools:
        raise RequestError(f"tool_choice names {name!r}, which is not among the tools", "tool_choice")
    return tools[name]


def new_call_id() -> str:
    return "".join(secrets.choice(CALL_ID_ALPHABET) for _ in range(CALL_ID_LENGTH))


def accepted_id(call_id: str) -> str:
    """The id in a form that every template takes. Others are hashed whole, since many share a start or an end."""
    if len(call_id) == CALL_ID_LENGTH and set(call_id) <= set(CALL_ID_ALPHABET):
        return call_id
    digest = hashlib.sha256(call_id.encode()).digest()
    return "".join(CALL_ID_ALPHABET[byte % len(CALL_ID_ALPHABET)] for byte in digest[:CALL_ID_LENGTH])
