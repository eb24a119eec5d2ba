"""Finds a checkpoint's chat template, and renders conversations so that all of each reaches the prompt.

Templates disagree on the form of content and the order of roles, and many drop what they do not expect. So a
conversation is tried as it was sent and then in plainer forms, each first with numbered marks in place of its texts.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from vlm.chat.dialects import generic, native
from vlm.chat.messages import Message
from vlm.chat.renderer import Chat, Rendered
from vlm.chat.tools import Tool
from vlm.chat.vocabulary import Vocabulary, secret_number
from vlm.errors import ConfigError, RequestError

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
    ]
)

_MARK = secret_number()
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
    return _checked(option if re.search(r"{[{%]", option) else _read(Path(option).expanduser()))


def find_template(folder: str, tokenizers_own: str | dict[str, str] | None) -> str | None:
    for name in ("chat_template.json", "chat_template.jinja"):
        if (path := Path(folder, name)).exists():
            return _read(path)
    return tokenizers_own.get("default") if isinstance(tokenizers_own, dict) else tokenizers_own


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
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        render_jinja_template([], chat_template=source)
    except TemplateSyntaxError as error:
        raise ConfigError(f"chat_template is not valid Jinja, at line {error.lineno}: {error.message}") from None
    return source


@dataclass(frozen=True)
class TemplateRenderer:
    source: str
    vocabulary: Vocabulary

    def render(self, chat: Chat) -> Rendered:
        variables = self.vocabulary.named_tokens | self.vocabulary.escape(dict(chat.variables))
        variables["add_generation_prompt"] = chat.add_generation_prompt
        variables["continue_final_message"] = chat.continue_final_message
        template = _Template(self.source, self.vocabulary, variables)
        messages, offer = chat.messages, chat.offer
        images = [image for message in messages for image in message.images]

        uses_tools = offer.tools or any(message.calls for message in messages)
        if uses_tools and "tool" in self.source and not chat.may_choose_calls:
            with suppress(RequestError):
                return Rendered(template.render(messages, offer.tools), images)
        text = template.render(generic.rewrite(messages, offer))
        if isinstance(offer.choice, Tool):  # opened for the model, which saves it a step for each of these tokens
            text += self.vocabulary.escape(generic.opening(offer.choice.name))
        return Rendered(text, images)


@dataclass(frozen=True)
class _Template:
    source: str
    vocabulary: Vocabulary
    variables: Mapping[str, Any]

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        """The prompt, with client text escaped. Raises `RequestError` if the template cannot show all of it."""
        causes = []
        for arranged in _arrangements(messages):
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
        from transformers.utils.chat_template_utils import render_jinja_template

        escape = self.vocabulary.escape
        conversation = [
            {"role": message.role, "content": _content(message, form(message), show)}
            | ({"name": escape(message.name)} if message.name else {})
            | native.message_fields(message, show, escape)
            for message in messages
        ]
        definitions: Any = [native.definition(tool, show, escape) for tool in tools] or None
        return render_jinja_template([conversation], definitions, chat_template=self.source, **self.variables)[0][0]


def _content(message: Message, as_parts: bool, show: Callable[[str], str]) -> str | list[dict[str, str]]:
    if not as_parts:
        return show("\n".join(map(str, message.parts)))
    texts = [show(part) if isinstance(part, str) else None for part in message.parts or ("",)]
    # The first Pixtral template reads `content` where the others read `text`.
    return [
        {"type": "image"} if text is None else {"type": "text", "text": text, "content": text, "unread": _UNREAD}
        for text in texts
    ]


def _arrangements(messages: Sequence[Message]) -> Iterator[Sequence[Message]]:
    yield messages
    for keep_system in (True, False):
        if (arranged := _alternating(messages, keep_system)) != messages:
            yield (messages := arranged)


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
