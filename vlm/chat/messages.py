"""OpenAI's messages, checked and brought into one form."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vlm.chat.checks import as_flag, as_json, as_list, as_object, as_text, utf8_size
from vlm.errors import RequestError, excerpt
from vlm.media.pages import PageSelection

MAX_MESSAGES = 8192
MAX_PARTS = 32768  # in a whole conversation, where a tool call counts as one
MAX_CALLS = 1024  # in one message

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
# These would change the answer. All but the first are qwen-vl-utils' and other servers'.
_NOT_FOR_VIDEOS = (
    *("pages", "fps", "sample_fps", "nframes", "num_frames", "min_frames", "max_frames", "video_start", "video_end"),
    *("min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width"),
)
_OMITTED_IMAGE = "(image omitted)"
_URL = re.compile(r"\s*+[A-Za-z]{4,5}:")
# How clients replay a call that had no arguments.
_NO_ARGUMENTS = re.compile(r'\s*+(?:null|\{\s*+\}|\[\s*+\]|"(?:\{\})?")?\s*+')


@dataclass(frozen=True)
class ImagePart:
    source: object  # a URL, bytes, a path or a PIL image; checked when it is loaded
    param: str  # the field that holds it, for errors
    low_detail: bool = False
    pages: PageSelection | None = None


@dataclass(frozen=True)
class VideoPart(ImagePart):
    """It goes wherever an image goes in a conversation, and is among a message's `images`."""


@dataclass(frozen=True)
class Thought:
    """Reasoning in an assistant's message, or an example of it in a system message."""

    text: str
    closed: bool = True  # else it is to be continued


Part = str | ImagePart | Thought


@dataclass(frozen=True)
class Call:
    """A tool call in an assistant message of the history."""

    id: str
    name: str
    arguments: str  # not always valid JSON: a reply that was cut off may come back as history


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[Part, ...]
    sent_as_parts: bool = False  # the content came as a list, not as a string
    name: str | None = None
    calls: tuple[Call, ...] = ()
    answers: Call | None = None  # in a tool message: the call whose result this is
    reasoning: str | None = None  # its thoughts, once they are taken out of `parts` for a template that reads a field

    @property
    def images(self) -> list[ImagePart]:
        return [part for part in self.parts if isinstance(part, ImagePart)]

    @property
    def thoughts(self) -> list[Thought]:
        return [part for part in self.parts if isinstance(part, Thought)]

    @property
    def text_bytes(self) -> int:
        """The size of all its text that a template may show."""
        texts = [
            self.name,
            *(part.text if isinstance(part, Thought) else part for part in self.parts),
            *(text for call in self.calls for text in (call.id, call.name, call.arguments)),
        ]
        if self.answers:
            texts += [self.answers.id, self.answers.name]
        return sum(utf8_size(text) for text in texts if isinstance(text, str))

    def followed_by(self, separator: str, *parts: Part) -> "Message":
        """This message with `parts` appended. Adjacent text is joined, as templates put marks between parts."""
        before, after = list(self.parts), list(parts)
        if not before or not after:
            return replace(self, parts=(*before, *after))
        left = before.pop() if isinstance(before[-1], str) else ""
        right = after.pop(0) if isinstance(after[0], str) else ""
        return replace(self, parts=(*before, f"{left}{separator}{right}", *after))


def parse_messages(messages: object) -> list[Message]:
    parsed: list[Message] = []
    calls: dict[str, Call] = {}
    parts = 0
    for index, raw in enumerate(as_list(messages, "messages", MAX_MESSAGES)):
        parsed.append(_message(raw, calls, f"messages[{index}]"))
        calls.update((call.id, call) for call in parsed[-1].calls)
        if (parts := parts + len(parsed[-1].parts) + len(parsed[-1].calls)) > MAX_PARTS:
            raise RequestError.about("messages", f"may hold at most {MAX_PARTS} parts and tool calls in all")
    if not parsed:
        raise RequestError.about("messages", "must not be empty")
    return parsed


def with_newest_images(messages: list[Message], count: int) -> list[Message]:
    """The conversation with its last `count` images, and a note in place of each older one. Videos all stay."""
    surplus = sum(type(part) is ImagePart for message in messages for part in message.parts) - count
    shown = []
    for message in messages:
        parts = list(message.parts)
        for index, part in enumerate(parts):
            if surplus > 0 and type(part) is ImagePart:
                parts[index], surplus = _OMITTED_IMAGE, surplus - 1
        shown.append(replace(message, parts=tuple(parts)))
    return shown


def with_pages(messages: Sequence[Message], counts: Mapping[str, int]) -> list[Message]:
    """The conversation with a part for each page. `counts` is by the field of each paged file."""

    def repeated(part: Part) -> list[Part]:
        return [part] * (counts.get(part.param, 1) if isinstance(part, ImagePart) else 1)

    return [replace(each, parts=tuple(page for part in each.parts for page in repeated(part))) for each in messages]


def _message(raw: Any, earlier_calls: Mapping[str, Call], param: str) -> Message:
    if hasattr(raw, "model_dump"):  # the openai client's reply, appended to the history as it came
        raw = raw.model_dump()
    raw = as_object(raw, param)
    role = _ROLES.get(as_text(raw.get("role"), f"{param}.role"))
    if role is None:
        raise RequestError.about(f"{param}.role", f"must be one of {', '.join(_ROLES)}")
    for field in ("function_call", "audio"):
        if raw.get(field):
            raise RequestError.about(f"{param}.{field}", "is not supported")

    listed = as_list(raw.get("tool_calls") or (), f"{param}.tool_calls", MAX_CALLS)
    calls = tuple(_call(call, f"{param}.tool_calls[{index}]") for index, call in enumerate(listed))
    if calls and role != "assistant":
        raise RequestError(f"{param}: only an assistant message may have tool_calls", f"{param}.tool_calls")
    answers = None
    if role == "tool":
        call_id = as_text(raw.get("tool_call_id") or "", f"{param}.tool_call_id")
        if (answers := earlier_calls.get(call_id)) is None:
            raise RequestError.about(f"{param}.tool_call_id", f"{excerpt(call_id)} matches no earlier call")

    content = raw.get("content")
    if content is None and role in ("system", "user"):
        raise RequestError.about(f"{param}.content", "is missing")
    parts = _parts(raw.get("refusal") if content is None else content, f"{param}.content")
    thoughts = [part for part in parts if isinstance(part, Thought)]
    if thoughts and role not in ("system", "assistant"):
        raise RequestError.about(f"{param}.content", "may have thinking parts only in a system or assistant message")
    sent_as_parts = len(parts) > len(thoughts) and isinstance(content, list | tuple)
    if role == "assistant" and (reasoning := _reasoning(raw, param)) and Thought(reasoning) not in thoughts:
        parts = (Thought(reasoning), *parts)
    name = as_text(raw["name"], f"{param}.name") if raw.get("name") else None
    return Message(role, parts, sent_as_parts, name, calls, answers)


def _reasoning(raw: Mapping[str, Any], param: str) -> str:
    """A reply has it under two names, and clients send back either or both."""
    first, second = (as_text(raw.get(name) or "", f"{param}.{name}") for name in ("reasoning", "reasoning_content"))
    if first and second and first != second:
        raise RequestError.about(f"{param}.reasoning_content", "differs from the message's reasoning")
    return first or second


def _parts(content: object, param: str) -> tuple[Part, ...]:
    if content is None or isinstance(content, str):
        return (as_text(content, param),) if content else ()
    if not isinstance(content, list | tuple):
        raise RequestError.about(param, "must be a string or a list of parts")
    return tuple(_part(part, f"{param}[{index}]") for index, part in enumerate(as_list(content, param, MAX_PARTS)))


def _part(raw: object, param: str) -> Part:
    if isinstance(raw, str):
        return as_text(raw, param)
    part = as_object(raw, param)
    kind = as_text(part.get("type"), f"{param}.type")
    if kind in ("text", "refusal"):
        return as_text(part.get(kind), f"{param}.{kind}")
    if kind == "thinking":
        return _thought(part, param)
    if kind in ("input_audio", "audio_url", "audio"):
        raise RequestError.about(f"{param}.type", f"is {kind!r}, but audio is not supported")
    if kind not in ("image_url", "image_pil", "image", "file", "video_url", "video"):
        raise RequestError(
            f"{param}: parts of type {excerpt(kind)} are not supported; send text, image_url, video_url or file",
            f"{param}.type",
        )
    source, source_param = part.get(kind), f"{param}.{kind}"
    inner = source if kind in ("image_url", "file", "video_url") and isinstance(source, Mapping) else {}

    def option(name: str) -> tuple[Any, str]:
        """Its value and its field. It may stand beside the source, or beside `type`."""
        return (
            (part.get(name), f"{param}.{name}") if inner.get(name) is None else (inner[name], f"{source_param}.{name}")
        )

    if kind == "file":
        source = _file_data(as_object(source, source_param), source_param)
    elif source is inner:
        source = inner.get("url")
    (detail, detail_param), (pages, pages_param) = option("detail"), option("pages")
    if detail not in (None, "auto", "low", "high", "original"):
        raise RequestError.about(detail_param, "must be auto, low, high or original")
    if source is None:
        raise RequestError.about(source_param, f"holds no {'file_data' if kind == 'file' else kind[:5]}")
    if kind in ("video_url", "video"):
        for _, field in (each for each in map(option, _NOT_FOR_VIDEOS) if each[0] is not None):
            raise RequestError.about(field, "is not supported in a video's part; media_io_kwargs chooses its frames")
        return VideoPart(source, source_param, detail == "low")
    selection = None if pages is None else PageSelection.parse(pages, pages_param)
    return ImagePart(source, source_param, detail == "low", selection)


def _thought(part: Mapping[str, Any], param: str) -> Thought:
    """mistral-common has the text as a string, and Mistral's API as a list of text parts."""
    text, text_param = part.get("thinking"), f"{param}.thinking"
    if isinstance(text, list | tuple):
        pieces = (as_object(piece, text_param).get("text") for piece in as_list(text, text_param, MAX_PARTS))
        text = "".join(as_text(piece, text_param) for piece in pieces)
    closed = part.get("closed") is None or as_flag(part["closed"], f"{param}.closed")
    return Thought(as_text(text, text_param), closed)


def _file_data(file: Mapping[str, Any], param: str) -> object:
    """OpenAI documents `file_data` as base64, and its examples send a data URL."""
    if (data := file.get("file_data")) is None and file.get("file_id") is not None:
        raise RequestError.about(f"{param}.file_id", "is not supported, as no files are stored; send file_data")
    return f"data:;base64,{data}" if isinstance(data, str) and not _URL.match(data) else data


def _call(raw: object, param: str) -> Call:
    call = as_object(raw, param)
    function = as_object(call.get("function"), f"{param}.function")
    arguments, arguments_param = function.get("arguments") or "{}", f"{param}.function.arguments"
    if not isinstance(arguments, str):
        arguments = json.dumps(as_json(arguments, arguments_param), ensure_ascii=False)
    if _NO_ARGUMENTS.fullmatch(arguments):
        arguments = "{}"
    return Call(
        as_text(call.get("id") or "", f"{param}.id"),
        as_text(function.get("name"), f"{param}.function.name"),
        as_text(arguments, arguments_param),
    )
