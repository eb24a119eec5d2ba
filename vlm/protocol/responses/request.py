"""A Responses request as a chat request."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from vlm.chat.checks import as_flag, as_list, as_object, as_text
from vlm.chat.reasoning.options import EFFORTS
from vlm.chat.tools.definitions import MAX_TOOLS
from vlm.errors import RequestError
from vlm.protocol.common import MAX_FIELDS, Json, Unsupported, given_fields
from vlm.protocol.mapping import (
    CHAT_ONLY,
    AssistantTurn,
    ChatMapping,
    Content,
    Part,
    flag_at,
    pages_at,
    refuse_unsupported,
    text_at,
    unpack_reasoning,
    word_at,
)
from vlm.protocol.responses.store import ResponseStore, Stored, Turn, place_of_item, size_in_memory

MAX_HISTORY_BYTES = 2**27  # that a request takes from the store: a little more than a body may hold
MAX_METADATA_KEYS, MAX_METADATA_CHARACTERS = 16, 512  # OpenAI's

_UNSUPPORTED: Unsupported = {
    **CHAT_ONLY,
    "background": (False,),
    "context_management": ([],),
    "conversation": (),
    "image": ({}, {"context_compression": "auto"}, {"context_compression": "disabled"}),
    "max_tokens": (),
    "messages": (),
    "moderation": (),
    "prompt": (),
    "system": (),
    "thinking": (),
    "truncation": ("disabled",),
}
_UNSUPPORTED_REASONING: Unsupported = {"context": ("auto",), "experimental": ({},), "mode": ("standard",)}
_ITEMS = ("message", "function_call", "function_call_output", "reasoning", "item_reference")
_ROLES = ("user", "assistant", "system", "developer")


class ResponsesMapping(ChatMapping):
    def __init__(
        self, body: Any, model_names: Sequence[str], store: ResponseStore | None = None, owner: bytes = b""
    ) -> None:
        """Without a `store`, as in a batch job, nothing is kept or looked up."""
        super().__init__("input")
        fields = given_fields(body, _UNSUPPORTED)
        self.store, self.owner = store, owner
        self.echo: Json = {}  # the request's settings, which a response repeats
        self._earlier: Turn | None = None
        self._history_bytes = 0
        self._outputs: dict[str, list[msgspec.Raw]] = {}  # of the stored responses that items refer to

        self.echo["store"] = as_flag(fields.pop("store", True), "store") and bool(store and store.max_responses)
        self.echo["instructions"] = instructions = fields.pop("instructions", None)
        if instructions is not None and as_text(instructions, "instructions"):
            self.add_message("system", instructions, "instructions")
        self._read_history(fields.pop("previous_response_id", None))
        self._first_new = len(self.messages)
        if "input" not in fields and not self._earlier:
            raise RequestError.about("input", "is required")
        self._read_input(fields.pop("input", []))
        self._input_bytes = size_in_memory(self.messages[self._first_new :]) if self.echo["store"] else 0

        self._read_tools(fields.pop("tools", ()), fields.pop("tool_choice", "auto"))
        self._read_text(as_object(fields.pop("text", {}), "text"))
        self._read_reasoning(as_object(fields.pop("reasoning", {}), "reasoning"))
        self.set("max_tokens", fields.pop("max_output_tokens", None), "max_output_tokens")
        self.echo["metadata"] = _metadata(fields.pop("metadata", {}))
        self.packs_reasoning = "reasoning.encrypted_content" in _included(fields.pop("include", ()))
        cache_options = as_object(fields.pop("prompt_cache_options", {}), "prompt_cache_options")
        refuse_unsupported(cache_options, {"prewarm": (False,)}, "prompt_cache_options")
        self.finish(fields, model_names)

    def keep(self, response_id: str, response: bytes, answer: AssistantTurn) -> None:
        """Store the finished response. `answer` becomes a message as it would if its items were sent again."""
        assert self.store
        said = ChatMapping("output")
        said.add_turn(answer)
        messages = self.messages[self._first_new :] + said.messages
        turn = Turn(self._earlier, messages, self._input_bytes + size_in_memory(said.messages))
        self.store.put(self.owner, response_id, Stored(response, turn))

    def _read_history(self, response_id: Any) -> None:
        self.echo[field := "previous_response_id"] = response_id
        if response_id is not None:
            if (stored := self._stored(as_text(response_id, field))) is None:
                raise self._not_found(response_id, field)
            self._earlier = stored.turn
            for turn in self._earlier.conversation():
                self._count_history(turn.size, field)
                for message in turn.messages:
                    self.add(message, field)

    def _read_input(self, items: object) -> None:
        if isinstance(items, str):
            self.add_message("user", as_text(items, "input"), "input")
            return
        if not isinstance(items, list):
            raise RequestError.about("input", "must be a string or a list of items")
        turn = None
        for item, field in self.entries(items, "input"):
            is_id_alone = item.keys() - {"type"} == {"id"}
            kind = word_at(item, "type", field, _ITEMS, "item_reference" if is_id_alone else "message")
            if kind == "item_reference":
                item = self._referenced(text_at(item, "id", field), f"{field}.id")
                kind = item["type"]
            role = word_at(item, "role", field, _ROLES) if kind == "message" else None
            is_assistant = role == "assistant" or kind in ("reasoning", "function_call")
            # An answer ends a turn, unless calls belong to it: their results must follow them directly.
            if turn and (not is_assistant or (turn.parts and not turn.calls and kind != "function_call")):
                self.add_turn(turn)
                turn = None
            if is_assistant:
                turn = turn or AssistantTurn(field)
                self._read_assistant(turn, kind, item, field)
            elif role:
                self.add_message(role, self._content(item.get("content"), f"{field}.content"), field)
            else:
                self.add_result(item, "call_id", self._content(item.get("output"), f"{field}.output"), field)
        if turn:
            self.add_turn(turn)

    def _read_assistant(self, turn: AssistantTurn, kind: str, item: Mapping[str, Any], field: str) -> None:
        if kind == "reasoning":
            turn.reasoning.append(self._reasoning(item, field))
        elif kind == "function_call":
            refuse_unsupported(item, {"namespace": ("",)}, field)
            call_id, name, arguments = (text_at(item, key, field) for key in ("call_id", "name", "arguments"))
            turn.add_call(call_id, name, arguments, f"{field}.arguments")
        else:
            content = self._content(item.get("content"), f"{field}.content")
            turn.parts += [Part.text(content, f"{field}.content")] if isinstance(content, str) else content

    def _reasoning(self, item: Mapping[str, Any], field: str) -> str:
        """Clients keep different parts of a reasoning item, and some only its id."""

        def joined(key: str) -> str:
            parts = self.entries(item.get(key) or (), f"{field}.{key}")
            return "\n\n".join(text_at(part, "text", at) for part, at in parts)

        text = joined("content") or unpack_reasoning(item.get("encrypted_content"))
        if not text and isinstance(item.get("id"), str):
            stored = self._stored_item(item["id"], f"{field}.id")
            text = (stored["content"] or stored["summary"])[0]["text"] if stored and "summary" in stored else ""
        return text or joined("summary")

    def _content(self, content: object, field: str) -> Content:
        if isinstance(content, str):
            return as_text(content, field)
        if not isinstance(content, list):
            raise RequestError.about(field, "must be a string or a list of parts")
        return [_part(part, at) for part, at in self.entries(content, field)]

    def _referenced(self, item_id: str, field: str) -> Json:
        if (item := self._stored_item(item_id, field)) is None:
            raise self._not_found(item_id, field)
        return item

    def _stored_item(self, item_id: str, field: str) -> Json | None:
        """An item of a stored response's output."""
        response_id, index = place_of_item(item_id)
        if response_id not in self._outputs:
            if (stored := self._stored(response_id)) is None:
                return None
            self._count_history(len(stored.response), field)
            self._outputs[response_id] = msgspec.json.decode(stored.response, type=_Output).output
        if index >= len(output := self._outputs[response_id]):
            return None
        self._count_history(len(output[index]), field)
        item = msgspec.json.decode(output[index])
        return item if item["id"] == item_id else None

    def _stored(self, response_id: str) -> Stored | None:
        return self.store.get(self.owner, response_id) if self.store else None

    def _not_found(self, name: str, field: str) -> RequestError:
        if self.store:
            return self.store.not_found(name, field)
        return RequestError.about(field, "cannot be used in a batch job, which stores no responses")

    def _count_history(self, size: int, field: str) -> None:
        self._history_bytes += size
        if self._history_bytes > MAX_HISTORY_BYTES:
            raise RequestError.about(field, f"brings over {MAX_HISTORY_BYTES} bytes of stored responses with it")

    def _read_tools(self, tools: object, choice: object) -> None:
        self.echo["tools"] = []
        for index, given in enumerate(as_list(tools, "tools", MAX_TOOLS)):
            tool = as_object(given, field := f"tools[{index}]")
            word_at(tool, "type", field, ("function",))
            refuse_unsupported(tool, {"async": (False,), "output_schema": ()}, field)
            self.add_tool(tool, "parameters", field)
            self.echo["tools"].append(_picked(tool, "type", "name", "description", "parameters", "strict"))
        self.echo[field := "tool_choice"] = choice
        if isinstance(choice, dict) and word_at(choice, "type", field, ("function", "allowed_tools")) == "function":
            self.echo[field], choice = _picked(choice, "type", "name"), _named_tool(choice, field)
        elif isinstance(choice, dict):
            mode = word_at(choice, "mode", field, ("auto", "required"))
            listed = enumerate(as_list(choice.get("tools"), f"{field}.tools", MAX_TOOLS))
            named = [_named_tool(each, f"{field}.tools[{index}]") for index, each in listed]
            shown = [_picked(each, "type", "name") for each in choice["tools"]]
            self.echo[field] = {"type": "allowed_tools", "mode": mode, "tools": shown}
            choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": named}}
        self.set(field, choice, field)

    def _read_text(self, text: Mapping[str, Any]) -> None:
        refuse_unsupported(text, {"verbosity": ("medium",)}, "text")
        given = as_object(text.get("format") or {"type": "text"}, field := "text.format")
        kind = word_at(given, "type", field, ("text", "json_object", "json_schema"))
        if kind != "json_schema":
            refuse_unsupported(given, {"schema": (), "json_schema": ()}, field)
            self.echo["text"] = {"format": {"type": kind}}
            self.set("response_format", None if kind == "text" else {"type": kind}, field)
            return
        schema = {
            "name": as_text(given.get("name") or "", f"{field}.name"),
            "schema": as_object(given.get("schema"), f"{field}.schema"),
            "strict": flag_at(given, "strict", field),
        }
        self.echo["text"] = {"format": {"type": kind, **schema}}
        self.set("response_format", {"type": kind, kind: schema}, field)

    def _read_reasoning(self, reasoning: Mapping[str, Any]) -> None:
        refuse_unsupported(reasoning, _UNSUPPORTED_REASONING, "reasoning")
        self.echo["reasoning"] = {
            key: None if reasoning.get(key) is None else word_at(reasoning, key, "reasoning", words)
            for key, words in (("effort", EFFORTS), ("summary", ("auto", "concise", "detailed")))
        }
        self.set("reasoning_effort", reasoning.get("effort"), "reasoning.effort")


class _Output(msgspec.Struct):
    output: list[msgspec.Raw]


def _part(part: Mapping[str, Any], field: str) -> Part:
    kind = word_at(part, "type", field, ("input_text", "input_image", "input_file", "output_text", "refusal"))
    if kind not in ("input_image", "input_file"):
        key = "refusal" if kind == "refusal" else "text"
        return Part.text(part.get(key), f"{field}.{key}")
    keys = ("image_url",) if kind == "input_image" else ("file_data", "file_url")
    if len(given := [key for key in keys if part.get(key) is not None]) != 1:
        if not given and part.get("file_id") is not None:
            raise RequestError.about(f"{field}.file_id", f"is not supported, as no files are stored; send {keys[0]}")
        raise RequestError.about(field, f"needs {'either ' * (len(keys) > 1)}{' or '.join(keys)}")
    source, source_field = text_at(part, given[0], field), f"{field}.{given[0]}"
    options = {"detail": word_at(part, "detail", field, ("auto", "low", "high", "original"), "auto")}
    options |= pages_at(part, field)
    if given == ["file_data"]:
        return Part({"type": "file", "file": {"file_data": source, **options}}, source_field)
    return Part.image(source, source_field, **options)


def _named_tool(given: object, field: str) -> Json:
    word_at(given := as_object(given, field), "type", field, ("function",))
    return {"type": "function", "function": {"name": text_at(given, "name", field)}}


def _picked(given: Mapping[str, Any], *keys: str) -> Json:
    return {key: given.get(key) for key in keys}


def _metadata(given: object) -> Mapping[str, str]:
    metadata = as_object(given, "metadata")
    if len(metadata) > MAX_METADATA_KEYS:
        raise RequestError.about("metadata", f"may have at most {MAX_METADATA_KEYS} keys")
    for text in (*metadata, *metadata.values()):
        if not isinstance(text, str) or len(as_text(text, "metadata")) > MAX_METADATA_CHARACTERS:
            raise RequestError.about(
                "metadata", f"may hold only strings, of up to {MAX_METADATA_CHARACTERS} characters"
            )
    return metadata


def _included(given: object) -> Sequence[object]:
    """What is not named here concerns hosted tools and stored inputs, of which a response shows none."""
    if "message.output_text.logprobs" in (included := as_list(given, "include", MAX_FIELDS)):
        raise RequestError.about("include", "asks for message.output_text.logprobs, which only chat completions give")
    return included
