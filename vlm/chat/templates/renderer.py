"""The interface that Jinja templates and Mistral's format share, and their fallback for tools."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from vlm.chat.messages import Call, ImagePart, Message
from vlm.chat.reasoning.options import ThinkingOptions
from vlm.chat.reasoning.style import ThinkingPlan
from vlm.chat.tools.definitions import ToolOffer
from vlm.chat.tools.dialect import Dialect, quoted
from vlm.errors import RequestError


@dataclass(frozen=True)
class Chat:
    """What is to be rendered: a request's checked messages, tools and template options."""

    messages: Sequence[Message]
    offer: ToolOffer
    variables: Mapping[str, Any]  # the request's chat_template_kwargs
    add_generation_prompt: bool
    continue_final_message: bool
    content_format: str = "auto"  # the option chat_template_content_format
    thinking: ThinkingOptions = ThinkingOptions()  # noqa: RUF009 (a tuple)
    splits_reasoning: bool = True

    def room_for(self, plan: ThinkingPlan | None) -> ThinkingPlan | None:
        """The plan, if the reply follows it. A forced call waits only for thinking that is expected."""
        if not self.splits_reasoning:
            if plan and plan.budget is not None:
                raise RequestError.about(self.thinking.param, "asks for a budget, which needs a reasoning_parser")
            return None
        return plan if plan and (plan.expected or self.offer.choice in ("auto", "none")) else None


class Rendered(NamedTuple):
    text: str  # with client text escaped, and one placeholder for each image or video
    images: Sequence[ImagePart]  # in the order of their placeholders
    dialect: Dialect  # the syntax of tool calls that the text teaches
    thinking: ThinkingPlan | None = None  # without it, a named call is opened in the text


class Renderer(Protocol):
    def render(self, chat: Chat) -> Rendered:
        """Raises `RequestError` if the chat cannot be shown."""


WriteCalls = Callable[[Sequence[Call]], str]


def with_tools_as_text(messages: Sequence[Message], offer: ToolOffer, write: WriteCalls) -> list[Message]:
    """The conversation with its tools, calls and results written into ordinary turns, for a format without tools."""
    turns: list[Message] = []
    for index, message in enumerate(messages):
        if message.answers:
            result = Message("user", (f"<tool_result name={quoted(message.answers.name)}>",))
            result = result.followed_by("", *message.parts).followed_by("", "</tool_result>")
            turns.append(turns.pop().followed_by("\n", *result.parts) if messages[index - 1].answers else result)
        elif message.calls:
            turns.append(replace(message.followed_by("\n", write(message.calls)), calls=()))
        else:
            turns.append(message)
    if offer.tools:
        system = turns.pop(0) if turns[0].role == "system" else Message("system", ())
        turns.insert(0, system.followed_by("\n\n", _instructions(offer, write)))
    return turns


def _instructions(offer: ToolOffer, write: WriteCalls) -> str:
    example = write([Call("", "NAME", "{...}")])
    usage = "Do not call them now." if offer.choice == "none" else f"To call one, write {example}"
    return "\n".join(["You have these tools:", *(quoted(tool.function) for tool in offer.tools), usage])
