"""Runs a chat template in the Jinja environment that transformers defines, which is what templates are written for."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

# Put after a message that is to be continued, to find where it ends. It is transformers' tag, since it stays in the
# prompt of a template that shows the message twice.
_END_OF_MESSAGE = "CONTINUE_FINAL_MESSAGE_TAG"


def render_template(
    source: str,
    messages: Sequence[dict[str, Any]],
    variables: Mapping[str, Any],
    continue_final_message: bool = False,
) -> str:
    """With `continue_final_message`, the text ends where the last message's own text does."""
    template = compile_template(source)
    variables = {"tools": None, "documents": None, "add_generation_prompt": False, **variables}
    if variables["documents"] is not None and not all(isinstance(each, dict) for each in variables["documents"]):
        raise TypeError("documents must be a list of objects")
    if not continue_final_message:
        return template.render(variables, messages=messages)

    # The space after the tag shows whether the template trims the message.
    final_text, final_message = _with_suffix(messages[-1], f"{_END_OF_MESSAGE} ")
    rendered = template.render(variables, messages=[*messages[:-1], final_message])
    before, found, after = rendered.rpartition(_END_OF_MESSAGE)
    if not found or final_text.strip() not in rendered or "content" not in source:
        raise ValueError("continue_final_message is set, but it does not show the final message's text as it is")
    return before if after.startswith(" ") else before.rstrip()


def _with_suffix(message: dict[str, Any], suffix: str) -> tuple[str, dict[str, Any]]:
    """The message's last text, and a copy of the message with the suffix after that text."""
    content = message["content"]
    if isinstance(content, str):
        return content, message | {"content": content + suffix}
    for index, part in reversed(list(enumerate(content))):
        if "text" in part:
            parts = [*content[:index], part | {"text": part["text"] + suffix}, *content[index + 1 :]]
            return part["text"], message | {"content": parts}
    raise ValueError("continue_final_message is set, but the final message has no text")


@lru_cache(maxsize=128)
def compile_template(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise_exception, strftime_now=_strftime_now, dict=_DictBuilder(), namespace=_PublicNamespace
    )
    return environment.from_string(source)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = parser.stream.expect("name:generation").lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_render_body"), [], [], body, lineno=line)

    def _render_body(self, caller: Callable[[], str]) -> str:
        return caller()


class _DictBuilder:
    """`dict(...)` and `dict.fromkeys(...)`, without the type itself, whose unbound methods could change any dict."""

    def __call__(self, /, *items: Any, **named: Any) -> dict[Any, Any]:
        return dict(*items, **named)

    def fromkeys(self, keys: Any, value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


class _PublicNamespace(Namespace):
    """Refuses names that begin with an underscore, with which a template could forge Python's special attributes."""

    def __init__(self, /, *items: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*items, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(name, str) and name.startswith("_"):
            raise SecurityError(f"the name {name!r} is unsafe in a namespace, as it begins with an underscore")
        super().__setitem__(name, value)
