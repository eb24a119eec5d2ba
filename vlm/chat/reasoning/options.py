"""What a request asks of a model's thinking, in its fields and in its template's variables."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from vlm.chat.checks import as_flag
from vlm.errors import RequestError, excerpt
from vlm.prompt import ChatInput

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
VARIABLES = "chat_template_kwargs"


class ThinkingOptions(NamedTuple):
    on: bool | None = None  # None leaves it to the model
    effort: str | None = None
    param: str = VARIABLES  # the field that asked


def thinking_options(chat: ChatInput, variables: Mapping[str, Any], defaults: Mapping[str, Any]) -> ThinkingOptions:
    """The request's fields and variables must agree. If they are silent, the engine's default variables decide."""
    asked = []
    if (effort := chat.reasoning_effort) is not None:
        if effort not in EFFORTS:
            raise RequestError.about("reasoning_effort", f"must be one of {', '.join(EFFORTS)}, not {excerpt(effort)}")
        asked.append(ThinkingOptions(effort != "none", effort, "reasoning_effort"))
    if chat.enable_thinking is not None:
        asked.append(ThinkingOptions(as_flag(chat.enable_thinking, "enable_thinking"), None, "enable_thinking"))
    if not asked:
        return _in_variables(variables) or _in_variables(defaults) or ThinkingOptions()
    first = asked[0]
    for other in filter(None, [*asked[1:], _in_variables(variables)]):
        if other.on != first.on or (first.effort and other.effort and other.effort != first.effort):
            raise RequestError.about(first.param, f"contradicts {other.param}")
    return first


def _in_variables(variables: Mapping[str, Any]) -> ThinkingOptions | None:
    on, effort = variables.get("enable_thinking"), variables.get("reasoning_effort")
    effort = effort if effort and isinstance(effort, str) else None
    if isinstance(on, bool):
        return ThinkingOptions(on, effort)
    return ThinkingOptions(effort != "none", effort) if effort else None
