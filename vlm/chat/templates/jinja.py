"""Renders a conversation with a Jinja chat template, so that all of it reaches the prompt.

Templates disagree on the form of content and the order of roles, and many drop what they do not expect. So a
conversation is tried as it was sent and then in plainer forms, until one shows in full. To see whether it does, each
form is first rendered with tracers, which are unique numbers, in place of its texts.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from vlm.chat.checks import as_json
from vlm.chat.messages import Call, Message, Part, Thought, VideoPart
from vlm.chat.reasoning.history import open_thought, thoughts_as_fields, thoughts_as_text
from vlm.chat.reasoning.style import ThinkingPlan, ThinkingStyle
from vlm.chat.reasoning.syntax import find_syntax, names_a_syntax
from vlm.chat.templates.rearrange import last_text_before_its_calls, one_call_per_turn, rearrangements
from vlm.chat.templates.renderer import Chat, Rendered, with_tools_as_text
from vlm.chat.templates.sandbox import compile_template, render_template
from vlm.chat.tools.definitions import Tool, accepted_id
from vlm.chat.tools.dialect import Dialect
from vlm.chat.tools.selection import PROBE_MESSAGES, PROBE_TOOLS, detect_parser_name, named_dialect
from vlm.errors import ConfigError, RequestError
from vlm.tokenizer.base import Tokenizer, secret_number
from vlm.user_files import user_path

# What chat_template_kwargs may not set. The list is that of transformers' renderer.
RESERVED_VARIABLES = frozenset(
    [
        "messages",
        "conversations",
        "tools",
        "chat_template",
        "add_generation_prompt",
        "continue_final_message",
        "return_assistant_tokens_mask",
        "self",
    ]
)

_REASONING_FIELDS = ("reasoning_content", "reasoning")
_TRACER = secret_number()
_MARKER_STAND_IN = secret_number()
_UNREAD = secret_number()  # shows up only where a template prints a list of parts instead of reading it

# What the template is given for each text: the escaped text, or a tracer.
_Show = Callable[[str], str]
# Whether a message's content goes to the template as a list of parts.
_ContentForm = Callable[[Message], bool]
_CONTENT_FORMS: dict[str, _ContentForm] = {  # by the chat_template_content_format that has it tried first
    "auto": lambda message: message.sent_as_parts or bool(message.images),
    "string": lambda message: bool(message.images),
    "openai": lambda message: True,
}


@dataclass(frozen=True)
class TemplateRenderer:
    source: str
    tokenizer: Tokenizer
    parser_name: str | None = None
    reasoning_parser: str | None = None

    def render(self, chat: Chat) -> Rendered:
        text, dialect, plan = self._render_reply_start(chat)
        plan = chat.room_for(plan)
        if isinstance(forced := chat.offer.choice, Tool) and not plan:  # which saves the model a step for each token
            text += dialect.call_opening(forced.name, self.tokenizer.escape)
        return Rendered(text, [image for message in chat.messages for image in message.images], dialect, plan)

    def _render_reply_start(self, chat: Chat) -> tuple[str, Dialect, ThinkingPlan | None]:
        """The prompt as far as the reply's reasoning, or as far as its answer if it can have none."""
        style, options, messages = self.thinking_style, chat.thinking, chat.messages
        if chat.continue_final_message and (thought := open_thought(messages[-1])):
            return self._continue_thought(chat, thought)
        text, dialect = self._render_turns(chat)
        if style.syntax is None or not (chat.add_generation_prompt or chat.continue_final_message):
            return text, dialect, None
        begun = "".join(part for part in messages[-1].parts if isinstance(part, str)).lstrip()
        if chat.continue_final_message and begun:
            begun = self.tokenizer.escape(begun)  # so a marker that is a control token cannot be typed
            is_open = begun.startswith(style.syntax.opener) and style.syntax.closer not in begun
            return text, dialect, style.continuing(options) if is_open else None
        text, plan = style.plan(text, options, messages)
        # A template that never writes the opener can only have taken it from a client's text.
        if plan and plan.opened and plan.syntax.opener.strip() not in self.source:
            plan = plan._replace(opened=False, expected=style.known)
        return text, dialect, plan

    def _continue_thought(self, chat: Chat, thought: Thought) -> tuple[str, Dialect, ThinkingPlan | None]:
        """Templates close every block, so this one is written after the prompt for a new turn."""
        *earlier, final = chat.messages
        if earlier and final.parts == (thought,) and not final.calls and self.thinking_style.syntax:
            options = chat.thinking._replace(on=True, effort=chat.thinking.effort if chat.thinking.on else None)
            new_turn = replace(chat, messages=earlier, add_generation_prompt=True, continue_final_message=False)
            text, dialect, plan = self._render_reply_start(replace(new_turn, thinking=options))
            if plan:
                text += "" if plan.opened else plan.syntax.opening
                return text + self.tokenizer.escape(thought.text), dialect, self.thinking_style.continuing(options)
        cause = "can continue a thinking part only in a thinking model, and as the whole of the last turn"
        raise RequestError.about("continue_final_message", cause)

    def _render_turns(self, chat: Chat) -> tuple[str, Dialect]:
        style, messages, offer = self.thinking_style, chat.messages, chat.offer
        variables = self.tokenizer.escape(style.variables(chat.thinking, messages, chat.variables))
        variables = self.tokenizer.named_tokens | variables | {"add_generation_prompt": chat.add_generation_prompt}
        template = _Template(self.source, self.tokenizer, variables, chat.continue_final_message, chat.content_format)
        if any(message.thoughts for message in messages) and not self._reads_thinking_parts:
            messages = thoughts_as_text(thoughts_as_fields(messages), style.syntax)
        if (offer.tools or any(message.calls for message in messages)) and (native := self._native_dialect):
            with suppress(RequestError):
                turns = messages if native.allows_text_before_calls else one_call_per_turn(messages)
                if chat.add_generation_prompt and self._writes_text_after_results:
                    turns = last_text_before_its_calls(turns)
                return template.render([native.replayed(turn) for turn in turns], offer.tools), native
        dialect = self._text_dialect
        text = template.render(with_tools_as_text(messages, offer, self._write_calls))
        for marker in dialect.token_markers:
            text = text.replace(f"{_MARKER_STAND_IN}{marker.token:09}", marker.spelling)
        return text, dialect

    def _write_calls(self, calls: Sequence[Call]) -> str:
        """Calls as message text. Numbers stand in for the markers, which would be escaped with the rest of it."""
        escape, dialect = self.tokenizer.escape, self._text_dialect
        text = dialect.write_calls([replace(c, name=escape(c.name), arguments=escape(c.arguments)) for c in calls])
        for marker in dialect.token_markers:
            text = text.replace(marker.spelling, f"{_MARKER_STAND_IN}{marker.token:09}")
        return text

    @cached_property
    def thinking_style(self) -> ThinkingStyle:
        syntax = find_syntax(self.reasoning_parser, self.source, self.tokenizer)
        return ThinkingStyle.probed(syntax, names_a_syntax(self.reasoning_parser), self.source, self.first_prompt)

    def first_prompt(self, variables: dict[str, Any]) -> str | None:
        """The prompt for a made-up first question."""
        return self._probe(PROBE_MESSAGES[:1], variables=variables | {"add_generation_prompt": True})

    @cached_property
    def _reads_thinking_parts(self) -> bool:
        reply = Message("assistant", (Thought(_TRACER), "Ok"))
        return _TRACER in (self._probe([PROBE_MESSAGES[0], reply]) or "")

    @cached_property
    def _writes_text_after_results(self) -> bool:
        """Such a template takes text beside calls for the turn's last words, and so leaves no turn for the reply."""
        question, call, result = PROBE_MESSAGES
        text = self._probe([question, replace(call, parts=(_TRACER,)), replace(result, parts=("Fine",))], PROBE_TOOLS)
        return _TRACER in (text or "").partition("Fine")[2]

    def _probe(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), variables: Mapping[str, Any] | None = None
    ) -> str | None:
        """What the template makes of a made-up chat, or None if it cannot show it."""
        template = _Template(self.source, self.tokenizer, {**self.tokenizer.named_tokens, **(variables or {})})
        try:
            return template.render(messages, tools)
        except RequestError:
            return None

    @cached_property
    def _native_dialect(self) -> Dialect | None:
        """The dialect in which the template itself writes calls. None if it has no tools, or the syntax is unknown."""
        if self.parser_name == "generic" or (rendered_probe := self._probe(PROBE_MESSAGES, PROBE_TOOLS)) is None:
            return None
        name = self.parser_name or detect_parser_name(rendered_probe)
        return named_dialect(name, self.tokenizer, rendered_probe) if name else None

    @cached_property
    def _text_dialect(self) -> Dialect:
        """The dialect to teach in the system prompt, where the template cannot show the tools."""
        # Qwen2.5-VL's template has no tools, but its decoder was trained on the calls that this token opens.
        known = "hermes" if "<tool_call>" in self.tokenizer.added_tokens else "generic"
        return named_dialect(self.parser_name or known, self.tokenizer)


@dataclass(frozen=True)
class _Template:
    """A template with one request's variables."""

    source: str
    tokenizer: Tokenizer
    variables: Mapping[str, Any]
    continue_final_message: bool = False
    content_format: str = "auto"
    videos_as_text: bool = False  # for a template that knows no videos, and is given their placeholders instead

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        """The prompt, with client text escaped. Raises `RequestError` if the template cannot show all of it."""
        causes = []
        tools = [replace(tool, function=self.tokenizer.escape(tool.function)) for tool in tools]  # once, not each try
        forms = [_CONTENT_FORMS[name] for name in dict.fromkeys([self.content_format, *_CONTENT_FORMS])]
        templates = [self, replace(self, videos_as_text=True)] if _count_videos(messages) else [self]
        for arranged in rearrangements(messages):
            for form, template in product(forms, templates):
                try:
                    template._check_nothing_is_dropped(arranged, tools, form)
                    return template._render(arranged, tools, form, self.tokenizer.escape)
                except Exception as error:  # a template is a program, and may raise anything
                    causes.append(self.tokenizer.unescape(str(error)).partition("\n")[0][:200])
        raise RequestError(f"the chat template cannot render these messages: {causes[-1]}", "messages")

    def _check_nothing_is_dropped(self, messages: Sequence[Message], tools: Sequence[Tool], form: _ContentForm) -> None:
        tracers: list[str] = []

        def tracer(text: str) -> str:
            if text:
                tracers.append(f"{_TRACER}{len(tracers):09}")
            return text and tracers[-1]

        rendered = self._render(messages, tools, form, tracer)
        if _UNREAD in rendered or not set(tracers) <= set(re.findall(rf"{_TRACER}\d{{9}}", rendered)):
            raise ValueError("it leaves some of their text out")
        videos = _count_videos(messages)
        images = sum(len(message.images) for message in messages) - videos
        placeholder = self.tokenizer.placeholder
        if placeholder and (written := rendered.count(placeholder)) != images:
            raise ValueError(f"it writes {placeholder} {written} times for {images} images")
        placeholder = self.tokenizer.video_placeholder
        if videos and placeholder and (written := rendered.count(placeholder)) != videos:
            raise ValueError(f"it writes {placeholder} {written} times for {videos} videos")

    def _render(self, messages: Sequence[Message], tools: Sequence[Tool], form: _ContentForm, show: _Show) -> str:
        escape, video_text = self.tokenizer.escape, self.tokenizer.video_placeholder if self.videos_as_text else None
        conversation = [
            {"role": message.role, "content": _content(message, form(message), show, escape, video_text)}
            | ({"name": escape(message.name)} if message.name else {})
            | (dict.fromkeys(_REASONING_FIELDS, escape(message.reasoning)) if message.reasoning else {})
            | _tool_fields(message, show, escape)
            for message in messages
        ]
        variables = {**self.variables, "tools": [_tool_definition(tool, show) for tool in tools] or None}
        return render_template(self.source, conversation, variables, self.continue_final_message)


def _count_videos(messages: Sequence[Message]) -> int:
    return sum(isinstance(part, VideoPart) for message in messages for part in message.parts)


def _content(
    message: Message, as_parts: bool, show: _Show, escape: _Show, video_text: str | None
) -> str | list[dict[str, Any]]:
    if not (as_parts or message.thoughts):
        return show("\n".join(map(str, message.parts)))

    def shown(part: Part) -> dict[str, Any]:
        if isinstance(part, Thought):  # it has no tracer, as a template may leave old reasoning out
            return {"type": "thinking", "thinking": escape(part.text), "closed": part.closed}
        is_video = isinstance(part, VideoPart)
        if (text := show(part) if isinstance(part, str) else video_text if is_video else None) is None:
            return {"type": "video" if is_video else "image"}
        # The first Pixtral template reads `content` where the others read `text`.
        return {"type": "text", "text": text, "content": text, "unread": _UNREAD}

    # A message can be continued only from a text.
    ending = ("",) if not message.parts or isinstance(message.parts[-1], Thought) else ()
    return [shown(part) for part in (*message.parts, *ending)]


def _tool_definition(tool: Tool, show: _Show) -> dict[str, Any]:
    """A tool as templates read it. Its function is escaped already."""
    return {"type": "function", "function": tool.function | {"name": show(tool.name)}}


def _tool_fields(message: Message, show: _Show, escape: Callable[[Any], Any]) -> dict[str, Any]:
    """What a call or a tool's result adds to a message."""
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


def given_template(option: str) -> str:
    """The template that the chat_template option gives, as Jinja text or as a file's name."""
    return _checked(option if re.search(r"{[{%]", option) else _read(user_path(option)))


def template_in(folder: str, default: str | None = None) -> str | None:
    """The template that has a file of its own in the folder, else the default."""
    for name in ("chat_template.json", "chat_template.jinja"):
        if (path := Path(folder, name)).exists():
            return _read(path)
    return default


def _read(path: Path) -> str:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))  # Windows editors write byte-order marks and UTF-16
        return json.loads(text)["chat_template"] if path.suffix == ".json" else text
    except OSError as error:
        raise ConfigError(f"chat_template is neither Jinja text nor a readable file: {error}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"cannot read a chat template from {path}: {type(error).__name__}: {error}") from None


def _checked(source: str) -> str:
    try:
        compile_template(source)
    except TemplateSyntaxError as error:
        raise ConfigError(f"chat_template is not valid Jinja, at line {error.lineno}: {error.message}") from None
    return source
