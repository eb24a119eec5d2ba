"""A request's tool fields, checked, and the ids of tool calls."""

import hashlib
import secrets
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from vlm.chat.checks import as_flag, as_json, as_list, as_object, as_text
from vlm.chat.grammar.sizes import size_of
from vlm.errors import RequestError

MAX_TOOLS = 1024
MAX_NAME_CHARACTERS = 256
# Of all of a request's tools together.
MAX_TOOLS_VALUES = 100_000
MAX_TOOLS_CHARACTERS = 2_000_000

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
    allowed: tuple[Tool, ...]  # those that "auto" and "required" choose among; the prompt shows them all


def parse_offer(tools: object, tool_choice: Any, parallel_tool_calls: object) -> ToolOffer:
    by_name: dict[str, Tool] = {}
    for index, raw in enumerate(_within_limits(as_list(() if tools is None else tools, "tools"))):
        tool = _tool(raw, f"tools[{index}]")
        if by_name.setdefault(tool.name, tool) is not tool:
            raise RequestError(f"two tools are named {tool.name!r}", f"{tool.param}.name")
    parallel = parallel_tool_calls is None or as_flag(parallel_tool_calls, "parallel_tool_calls")
    offered = tuple(by_name.values())
    if isinstance(tool_choice, Mapping) and tool_choice.get("type") == "allowed_tools":
        tool_choice, by_name = _allowed_tools(tool_choice.get("allowed_tools"), by_name)
    return ToolOffer(offered, _choice(tool_choice, by_name), parallel, tuple(by_name.values()))


def _within_limits(tools: Sequence[Any]) -> Sequence[Any]:
    if len(tools) > MAX_TOOLS:
        raise RequestError.about("tools", f"may hold at most {MAX_TOOLS} tools, but has {len(tools)}")
    values, characters = size_of(tools, MAX_TOOLS_VALUES)
    if values > MAX_TOOLS_VALUES:
        raise RequestError.about("tools", f"may hold at most {MAX_TOOLS_VALUES} JSON values in all")
    if characters > MAX_TOOLS_CHARACTERS:
        raise RequestError.about("tools", f"may hold at most {MAX_TOOLS_CHARACTERS} characters in all")
    return tools


def _tool(raw: object, param: str) -> Tool:
    tool = as_object(raw, param)
    if tool.get("type", "function") != "function":
        raise RequestError(f"{param}.type must be 'function'", f"{param}.type")
    param = f"{param}.function"
    function = as_json(dict(as_object(tool.get("function"), param)), param)
    function = {key: value for key, value in function.items() if value is not None}
    name = as_text(function.get("name"), f"{param}.name")
    if len(name) > MAX_NAME_CHARACTERS:
        raise RequestError.about(f"{param}.name", f"may have at most {MAX_NAME_CHARACTERS} characters")
    if not name or not name.isprintable():
        raise RequestError.about(f"{param}.name", "must be printable, and not empty")
    as_text(function.get("description", ""), f"{param}.description")
    as_object(function.get("parameters", {}), f"{param}.parameters")
    as_flag(function.get("strict", False), f"{param}.strict")
    return Tool(name, function, param)


def _choice(choice: Any, tools: Mapping[str, Tool]) -> Literal["none", "auto", "required"] | Tool:
    if choice is None or choice == "auto":
        return "auto" if tools else "none"
    if choice == "required" and not tools:
        raise RequestError("tool_choice is 'required', but there are no tools", "tool_choice")
    if choice in ("none", "required"):
        return choice
    if not isinstance(choice, Mapping) or choice.get("type", "function") != "function":
        raise RequestError.about(
            "tool_choice", "must be none, auto, required, or an object of the type function or allowed_tools"
        )
    return _named_tool(choice, tools, "tool_choice")


def _allowed_tools(given: object, tools: Mapping[str, Tool]) -> tuple[str, dict[str, Tool]]:
    """The mode, and the tools that may be called, in the order in which they were offered."""
    param = "tool_choice.allowed_tools"
    fields = as_object(given, param)
    if (mode := fields.get("mode")) not in ("auto", "required"):
        raise RequestError.about(f"{param}.mode", "must be auto or required")
    entries = as_list(fields.get("tools"), f"{param}.tools")
    if not (mode == "required") <= len(entries) <= MAX_TOOLS:
        raise RequestError.about(f"{param}.tools", f"must hold {int(mode == 'required')} to {MAX_TOOLS} tools")
    names = {_named_tool(entry, tools, f"{param}.tools[{index}]").name for index, entry in enumerate(entries)}
    return mode, {name: tool for name, tool in tools.items() if name in names}


def _named_tool(given: object, tools: Mapping[str, Tool], param: str) -> Tool:
    fields = as_object(given, param)
    if fields.get("type", "function") != "function":
        raise RequestError.about(f"{param}.type", "must be 'function'")
    name = as_text(as_object(fields.get("function"), f"{param}.function").get("name"), f"{param}.function.name")
    if name not in tools:
        raise RequestError.about(param, f"names {name[:MAX_NAME_CHARACTERS]!r}, which is not among the tools")
    return tools[name]


def new_call_id() -> str:
    return "".join(secrets.choice(CALL_ID_ALPHABET) for _ in range(CALL_ID_LENGTH))


def accepted_id(call_id: str) -> str:
    """The id in a form that every template takes. Others are hashed whole, since many share a start or an end."""
    if len(call_id) == CALL_ID_LENGTH and set(call_id) <= set(CALL_ID_ALPHABET):
        return call_id
    digest = hashlib.sha256(call_id.encode()).digest()
    return "".join(CALL_ID_ALPHABET[byte % len(CALL_ID_ALPHABET)] for byte in digest[:CALL_ID_LENGTH])
