"""Finds a checkpoint's chat template, and renders conversations so that all of each reaches the prompt.

Templates disagree on the form of content and the order of roles, and many drop what they do not expect. So a
conversation is tried as it was sent and then in plainer forms, each first with numbered marks in place of its texts.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from vlm.chat.checks import as_json
from vlm.chat.messages import Call, Message
from vlm.chat.templates.renderer import Chat, Rendered, rewrite
from vlm.chat.templates.sandbox import compile_template, render_template
from vlm.chat.tools.definitions import Tool, accepted_id
from vlm.chat.tools.dialect import Dialect
from vlm.chat.tools.dialects import PROBE, PROBE_TOOLS, name_written_in, named_dialect
from vlm.errors import ConfigError, RequestError
from vlm.tokenizer.base import Tokenizer, secret_number
from vlm.user_files import user_path

# Keywords of transformers' renderer, which a request's own variables must not replace.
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

_MARK = secret_number()
_STAND_IN = secret_number()
_UNREAD = secret_number()  # shows up only where a template prints a list of parts instead of reading it

# Whether a message's content goes to the template as a list of parts.
_Form = Callable[[Message], bool]
_FORMS: tuple[_Form, ...] = (
    lambda message: message.sent_as_parts or bool(message.images),
    lambda message: bool(message.images),
    lambda message: True,
)


def given_template(option: str) -> str:
    """The option holds Jinja text, or a file's name."""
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


@dataclass(frozen=True)
class TemplateRenderer:
    source: str
    vocabulary: Tokenizer
    parser_name: str | None = None

    def render(self, chat: Chat) -> Rendered:
        variables = self.vocabulary.named_tokens | self.vocabulary.escape(dict(chat.variables))
        variables["add_generation_prompt"] = chat.add_generation_prompt
        template = _Template(self.source, self.vocabulary, variables, chat.continue_final_message)
        messages, offer = chat.messages, chat.offer
        if (offer.tools or any(message.calls for message in messages)) and (own := self._own_dialect):
            with suppress(RequestError):
                turns = messages if own.opens_after_text else one_call_a_turn(messages)
                return self._rendered(template.render(turns, offer.tools), chat, own)
        dialect = self._text_dialect
        text = template.render(rewrite(messages, offer, self._write_calls))
        for mark in dialect.tokens:
            text = text.replace(f"{_STAND_IN}{mark.token:09}", mark.spelling)
        return self._rendered(text, chat, dialect)

    def _write_calls(self, calls: Sequence[Call]) -> str:
        """Numbers stand in for the dialect's own tokens, which would be escaped with the rest of the message."""
        escape, dialect = self.vocabulary.escape, self._text_dialect
        text = dialect.written([replace(c, name=escape(c.name), arguments=escape(c.arguments)) for c in calls])
        for mark in dialect.tokens:
            text = text.replace(mark.spelling, f"{_STAND_IN}{mark.token:09}")
        return text

    def _rendered(self, text: str, chat: Chat, dialect: Dialect) -> Rendered:
        if isinstance(forced := chat.offer.choice, Tool):  # opened for the model, which saves it a step for each token
            text += dialect.opening(forced.name, self.vocabulary.escape)
        return Rendered(text, [image for message in chat.messages for image in message.images], dialect)

    @cached_property
    def _own_dialect(self) -> Dialect | None:
        """None unless the template shows tools, and the calls that it teaches can be read back."""
        if self.parser_name == "generic":
            return None
        try:
            template = _Template(self.source, self.vocabulary, self.vocabulary.named_tokens)
            probed = template.render(PROBE, PROBE_TOOLS)
        except RequestError:
            return None
        name = self.parser_name or name_written_in(probed)
        return named_dialect(name, self.vocabulary, probed) if name else None

    @cached_property
    def _text_dialect(self) -> Dialect:
        return named_dialect(self.parser_name or "generic", self.vocabulary)


@dataclass(frozen=True)
class _Template:
    source: str
    vocabulary: Tokenizer
    variables: Mapping[str, Any]
    continue_final_message: bool = False

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        """The prompt, with client text escaped. Raises `RequestError` if the template cannot show all of it."""
        causes = []
        tools = [replace(tool, function=self.vocabulary.escape(tool.function)) for tool in tools]  # once, not each try
        for arranged in arrangements(messages):
            for form in _FORMS:
                try:
                    self._check_nothing_is_dropped(arranged, tools, form)
                    return self._render(arranged, tools, form, self.vocabulary.escape)
                except Exception as error:  # a template is a program, and may raise anything
                    causes.append(self.vocabulary.unescape(str(error)).partition("\n")[0][:200])
        raise RequestError(f"the chat template cannot render these messages: {causes[-1]}", "messages")

    def _check_nothing_is_dropped(self, messages: Sequence[Message], tools: Sequence[Tool], form: _Form) -> None:
        marks: list[str] = []

        def mark(text: str) -> str:
            if text:
                marks.append(f"{_MARK}{len(marks):09}")
            return text and marks[-1]

        rendered = self._render(messages, tools, form, mark)
        if _UNREAD in rendered or not set(marks) <= set(re.findall(rf"{_MARK}\d{{9}}", rendered)):
            raise ValueError("it leaves some of their text out")
        images = sum(len(message.images) for message in messages)
        placeholder = self.vocabulary.placeholder
        if placeholder and (written := rendered.count(placeholder)) != images:
            raise ValueError(f"it writes {placeholder} {written} times for {images} images")

    def _render(
        self, messages: Sequence[Message], tools: Sequence[Tool], form: _Form, show: Callable[[str], str]
    ) -> str:
        escape = self.vocabulary.escape
        conversation = [
            {"role": message.role, "content": _content(message, form(message), show)}
            | ({"name": escape(message.name)} if message.name else {})
            | message_fields(message, show, escape)
            for message in messages
        ]
        variables = {**self.variables, "tools": [definition(tool, show) for tool in tools] or None}
        return render_template(self.source, conversation, variables, self.continue_final_message)


def _content(message: Message, as_parts: bool, show: Callable[[str], str]) -> str | list[dict[str, str]]:
    if not as_parts:
        return show("\n".join(map(str, message.parts)))
    texts = [show(part) if isinstance(part, str) else None for part in message.parts or ("",)]
    # The first Pixtral template reads `content` where the others read `text`.
    return [
        {"type": "image"} if text is None else {"type": "text", "text": text, "content": text, "unread": _UNREAD}
        for text in texts
    ]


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


def arrangements(messages: Sequence[Message]) -> Iterator[Sequence[Message]]:
    """Each holds all the text, and the images in their order."""
    yield messages
    for step in (
        _images_after_results,
        partial(_alternating, keep_system=True),
        partial(_alternating, keep_system=False),
        _assistant_after_results,
        _text_before_calls,
    ):
        if (arranged := step(messages)) != list(messages):
            yield (messages := arranged)


def _images_after_results(messages: Sequence[Message]) -> list[Message]:
    turns: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        group = list(run)
        if is_result and (images := tuple(image for result in group for image in result.images)):
            group = [replace(result, parts=tuple(p for p in result.parts if isinstance(p, str))) for result in group]
            group.append(Message("user", images))
        turns += group
    return turns


def _alternating(messages: Sequence[Message], keep_system: bool) -> list[Message]:
    """Turns that start with the user and never repeat a role. System text that cannot lead becomes the user's."""
    turns: list[Message] = []
    for message in messages:
        leading = not turns or turns[-1].role == "system"
        if message.role == "system" and not (keep_system and leading):
            message = replace(message, role="user")
        if leading and message.role == "assistant":
            turns.append(Message("user", ()))
        if turns and turns[-1].role == message.role != "tool":
            merged = turns[-1].followed_by("\n\n", *message.parts)
            turns[-1] = replace(merged, calls=merged.calls + message.calls)
        else:
            turns.append(message)
    return turns


def _assistant_after_results(messages: Sequence[Message]) -> list[Message]:
    """Mistral's templates let the user speak only after an assistant's text, which may not be empty."""
    turns: list[Message] = []
    for message in messages:
        if message.role == "user" and turns and turns[-1].role == "tool":
            turns.append(Message("assistant", (" ",)))
        turns.append(message)
    return turns


def _text_before_calls(messages: Sequence[Message]) -> list[Message]:
    """Mistral's older templates drop text beside calls, and want the user to speak after an assistant's text."""
    turns: list[Message] = []
    for message in messages:
        if message.calls and message.parts:
            turns += [replace(message, calls=()), Message("user", (" ",))]
        turns.append(replace(message, parts=()) if message.calls else message)
    return turns


def one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """For Llama's template, which shows neither a second call nor text beside one. Each call precedes its result."""
    turns: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        ids = [turn.calls[0].id for turn in waiting]
        if not message.answers:
            turns += waiting
            waiting = [Message("assistant", (), calls=(call,)) for call in message.calls]
        elif message.answers.id in ids:
            turns.append(waiting.pop(ids.index(message.answers.id)))
        if message.parts or not message.calls:
            turns.append(replace(message, calls=()))
    return turns + waiting
