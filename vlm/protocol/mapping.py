"""What the Responses and Messages APIs share on the way in: each of their requests becomes a chat request.

Mapping walks the whole body, so call it on a thread.
"""

import base64
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from vlm.chat.checks import as_flag, as_list, as_object, as_text
from vlm.chat.messages import MAX_MESSAGES, MAX_PARTS
from vlm.errors import RequestError, excerpt
from vlm.media.content import data_url_bytes
from vlm.media.pages import PageSelection
from vlm.protocol.chat import ChatRequest
from vlm.protocol.common import Json, Unsupported
from vlm.sdk.serving import ServingLLM

# Chat's other fields, such as top_k and seed, pass through. These have another name here, or no place in the reply.
CHAT_ONLY: Unsupported = {
    "include_reasoning": (True,),
    "logprobs": (False,),
    "max_completion_tokens": (),
    "n": (1,),
    "prompt_logprobs": (),
    "response_format": (),
    "return_token_ids": (False,),
    "top_logprobs": (0,),
}
_PACKED = "vlm1:"  # with the format's version


class Part(NamedTuple):
    """A part of a chat message, and the client's field that holds its text or its source."""

    chat: Json
    field: str

    @classmethod
    def text(cls, text: object, field: str) -> "Part":
        return cls({"type": "text", "text": as_text(text, field)}, field)

    @classmethod
    def image(cls, url: str, field: str, **options: Any) -> "Part":
        """`url` may hold a document too."""
        return cls({"type": "image_url", "image_url": {"url": url, **options}}, field)


Content = str | Sequence[Part]


class AssistantTurn:
    """One assistant message, which both APIs give in pieces."""

    def __init__(self, field: str) -> None:
        self.field = field
        self.reasoning: list[str] = []
        self.parts: list[Part] = []
        self.calls: list[tuple[Json, str]] = []  # each with the field of its arguments

    def add_call(self, call_id: str | None, name: str | None, arguments: object, field: str) -> None:
        self.calls.append(({"id": call_id, "function": {"name": name, "arguments": arguments}}, field))


class ChatMapping:
    """A chat request in the making, with the client's name for each of its fields."""

    request: ChatRequest  # set by `finish`

    def __init__(self, messages_field: str) -> None:
        self.messages: list[Json] = []
        self._body: Json = {"messages": self.messages}
        self._messages_field = messages_field
        self._fields = {"messages": messages_field}
        self._entries = 0

    def entries(self, value: object, field: str) -> Iterator[tuple[Mapping[str, Any], str]]:
        """The objects of a list in the conversation, each with its field. They are counted before they are walked."""
        listed = as_list(value, field)
        self._entries += len(listed)
        if self._entries > MAX_MESSAGES + MAX_PARTS:
            cause = f"may hold at most {MAX_MESSAGES} messages, with {MAX_PARTS} parts and tool calls in all"
            raise RequestError.about(self._messages_field, cause)
        for index, entry in enumerate(listed):
            yield as_object(entry, f"{field}[{index}]"), f"{field}[{index}]"

    def add(self, message: Json, field: str) -> str:
        """Append a chat message as it is, and return chat's name for it."""
        if len(self.messages) == MAX_MESSAGES:
            raise RequestError.about(self._messages_field, f"may come to at most {MAX_MESSAGES} messages")
        name = f"messages[{len(self.messages)}]"
        self.messages.append(message)
        self._fields[name] = field
        return name

    def add_message(self, role: str, content: Content, field: str, **others: Any) -> str:
        given = content if isinstance(content, str) else [part.chat for part in content]
        name = self.add({"role": role, "content": given, **others}, field)
        if not isinstance(content, str):
            self._fields.update((f"{name}.content[{index}]", part.field) for index, part in enumerate(content))
        return name

    def add_result(self, holder: Mapping[str, Any], id_key: str, content: Content, field: str) -> None:
        """A tool's result. `holder[id_key]` names its call."""
        name = self.add_message("tool", content, field, tool_call_id=text_at(holder, id_key, field))
        self._fields[f"{name}.tool_call_id"] = f"{field}.{id_key}"

    def add_turn(self, turn: AssistantTurn) -> None:
        if not (turn.parts or turn.calls or any(turn.reasoning)):
            return
        content: Content = turn.parts or ""
        if len(turn.parts) == 1 and turn.parts[0].chat["type"] == "text":  # as chat replies, and so as it is replayed
            content = turn.parts[0].chat["text"]
        others = {
            "reasoning": "\n\n".join(filter(None, turn.reasoning)),
            "tool_calls": [call for call, _ in turn.calls],
        }
        name = self.add_message("assistant", content, turn.field, **{key: each for key, each in others.items() if each})
        self._fields.update((f"{name}.tool_calls[{index}]", field) for index, (_, field) in enumerate(turn.calls))

    def add_tool(self, tool: Mapping[str, Any], schema_key: str, field: str) -> None:
        """A function, whose keys come in chat's usual order, since the prompt shows them in theirs."""
        refuse_unsupported(tool, {"allowed_callers": (["direct"],), "defer_loading": (False,)}, field)
        tools, keys = self._body.setdefault("tools", []), ("name", "description", schema_key, "strict")
        function = {}
        for chat_key, key in zip(("name", "description", "parameters", "strict"), keys, strict=True):
            self._fields[f"tools[{len(tools)}].function.{chat_key}"] = f"{field}.{key}"
            function[chat_key] = tool.get(key)
        self._fields[f"tools[{len(tools)}]"] = field
        tools.append({"type": "function", "function": function})

    def set(self, name: str, value: object, field: str) -> None:
        """Give chat's field `name` the value of the client's `field`, unless that is null."""
        if value is not None:
            self._body[name], self._fields[name] = value, field

    def finish(self, others: Mapping[str, Any], model_names: Sequence[str]) -> None:
        """`others` are the body's fields that go to chat as they are."""
        for name in sorted(others.keys() & self._body.keys()):
            raise RequestError.about(name, f"cannot be used with {self._fields[name]}")
        with self.client_field_names():
            self.request = ChatRequest.parse({**others, **self._body}, model_names)

    async def count_tokens(self, llm: ServingLLM, **others: str) -> Json:
        """The reply of a route that counts, with its `others` fields."""
        with self.client_field_names():
            return others | {"input_tokens": len((await llm.tokenize(self.request.chat_input())).token_ids)}

    @contextmanager
    def client_field_names(self) -> Iterator[None]:
        """Report an error about a field of the chat request under the client's field that it came from."""
        try:
            yield
        except RequestError as error:
            name = error.param or ""
            while name and name not in self._fields:  # then the object or list that holds it
                name = name[: max(name.rfind("."), name.rfind("["), 0)]
            if name and self._fields[name] != error.param:
                raise error.for_field(self._fields[name]) from None
            raise


def text_at(holder: Mapping[str, Any], key: str, field: str) -> str:
    return as_text(holder.get(key), f"{field}.{key}")


def flag_at(holder: Mapping[str, Any], key: str, field: str) -> bool:
    return holder.get(key) is not None and as_flag(holder[key], f"{field}.{key}")


def word_at(holder: Mapping[str, Any], key: str, field: str, words: Collection[str], default: str = "") -> str:
    """One of `words`. Any other is refused by name."""
    word, field = default if holder.get(key) is None else holder[key], f"{field}.{key}"
    if not isinstance(word, str) or word not in words:
        fault = f"is {excerpt(word)}, which is not supported here" if word else "is required"
        raise RequestError.about(field, f"{fault}; use {' or '.join(words)}")
    return word


def pages_at(holder: Mapping[str, Any], field: str) -> Json:
    """Chat's `pages` option, if `holder` has it. It is checked here, where the error can have its name."""
    if holder.get("pages") is None:
        return {}
    PageSelection.parse(holder["pages"], f"{field}.pages")
    return {"pages": holder["pages"]}


def refuse_unsupported(holder: Mapping[str, Any], unsupported: Unsupported, field: str) -> None:
    for key, harmless in unsupported.items():
        if holder.get(key) is not None and holder[key] not in harmless:
            raise RequestError.about(f"{field}.{key}", "is not supported by this server")


def pack_reasoning(text: str) -> str:
    """Reasoning for a field that clients send back unread. It is only encoded: the client may see it anyway."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: object) -> str:
    """Empty for what another server has encrypted, which no model but its own can read."""
    if isinstance(packed, str) and packed.startswith(_PACKED):
        with suppress(ValueError):  # in pieces, as one call would hold up every other client for a huge text
            return data_url_bytes("data:;base64," + packed.removeprefix(_PACKED)).decode()
    return ""
