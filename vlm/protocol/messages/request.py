"""A Messages request as a chat request."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vlm.chat.checks import as_list, as_object, as_text
from vlm.chat.tools.definitions import MAX_TOOLS
from vlm.errors import RequestError
from vlm.protocol.common import MAX_FIELDS, Unsupported, given_fields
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

_UNSUPPORTED: Unsupported = {
    **CHAT_ONLY,
    "compaction": (),
    "container": (),
    "fallbacks": ([],),
    "instructions": (),
    "mcp_servers": ([],),
    "reasoning": (),
    "resumption": (),
    "thread": (),
}
_MEDIA = ("text", "image", "document")
_DISPLAYS = ("summarized", "omitted", "updates", "titles")  # no model here writes updates or titles, so none are shown
# Claude Code's first system block. It is meant for Anthropic's billing, and it differs in each request.
_BILLING_HEADER = "x-anthropic-billing-header:"
_ERROR_MARK = "Error: "  # templates have no place for is_error


class MessagesMapping(ChatMapping):
    def __init__(self, body: Any, model_names: Sequence[str], counting: bool = False) -> None:
        """`counting` is for count_tokens, which needs no `max_tokens`."""
        super().__init__("messages")
        fields = given_fields(body, _UNSUPPORTED)
        for name in ["messages"] if counting else ["messages", "max_tokens"]:
            if name not in fields:
                raise RequestError.about(name, "is required")
        self.hides_thinking = False
        self._read_system(fields.pop("system", ""))
        prefilled = self._read_messages(fields.pop("messages"))
        self._read_tools(fields.pop("tools", ()), fields.pop("tool_choice", None))
        config = as_object(fields.pop("output_config", {}), "output_config")
        refuse_unsupported(config, {"task_budget": ()}, "output_config")
        self._read_thinking(fields.pop("thinking", None), config)
        self._read_format(config.get("format"), fields.pop("output_format", None), prefilled)
        self.set("stop", fields.pop("stop_sequences", None), "stop_sequences")
        _check_context_edits(fields.pop("context_management", {}))
        self.finish(fields, model_names)

    def _read_system(self, system: object) -> None:
        content = self._content(system, "system", ("text",))
        if not isinstance(content, str):
            content = [part for part in content if not _is_billing_header(part.chat["text"])]
        if content:
            self.add_message("system", content, "system")

    def _read_messages(self, messages: object) -> bool:
        """Returns whether the reply is to continue the last one."""
        if not as_list(messages, "messages"):
            raise RequestError.about("messages", "must not be empty")
        turn = None
        for message, field in self.entries(messages, "messages"):
            role = word_at(message, "role", field, ("user", "assistant", "system"))
            if role == "assistant":
                turn = turn or AssistantTurn(field)  # those in a row are one turn
                self._read_assistant(turn, message.get("content"), f"{field}.content")
                continue
            if turn:
                self.add_turn(turn)
                turn = None
            if role == "user":
                self._read_user(message.get("content"), field)
            else:
                refuse_unsupported(message, {"clear_at": ("never",), "output_config": ({},)}, field)
                self.add_message(role, self._content(message.get("content"), f"{field}.content", ("text",)), field)
        if turn and turn.calls:
            raise RequestError.about(turn.field, "has a tool_use block, so a message with its tool_result must follow")
        if turn and any(part.chat["text"] for part in turn.parts):
            self.add_turn(turn)
            self.set("continue_final_message", True, turn.field)
            return True
        if turn and any(turn.reasoning):
            raise RequestError.about(turn.field, "holds only thinking, which cannot be continued")
        return False

    def _read_user(self, content: object, field: str) -> None:
        if isinstance(content, str):
            self.add_message("user", as_text(content, f"{field}.content"), field)
            return
        parts: list[Part] = []
        has_results = False
        for block, at in self._blocks(content, f"{field}.content"):
            if word_at(block, "type", at, (*_MEDIA, "tool_result")) == "tool_result":
                self._read_result(block, at)
                has_results = True
            else:
                parts += self._parts(block, at)
        if parts or not has_results:
            self.add_message("user", parts, field)

    def _read_result(self, block: Mapping[str, Any], field: str) -> None:
        refuse_unsupported(block, {"status": ("completed", "failed"), "toolset_name": ()}, field)
        content = self._content("" if block.get("content") is None else block["content"], f"{field}.content", _MEDIA)
        if flag_at(block, "is_error", field) or block.get("status") == "failed":
            content = _ERROR_MARK + content if isinstance(content, str) else [Part.text(_ERROR_MARK, field), *content]
        self.add_result(block, "tool_use_id", content, field)

    def _read_assistant(self, turn: AssistantTurn, content: object, field: str) -> None:
        if isinstance(content, str):
            turn.parts.append(Part.text(content, field))
            return
        for block, at in self._blocks(content, field):
            match word_at(block, "type", at, ("text", "thinking", "redacted_thinking", "tool_use")):
                case "text":
                    turn.parts += self._parts(block, at)
                case "thinking":
                    turn.reasoning.append(text_at(block, "thinking", at) or unpack_reasoning(block.get("signature")))
                case "tool_use":
                    refuse_unsupported(block, {"toolset_name": ()}, at)
                    arguments = as_object(block.get("input"), f"{at}.input")
                    turn.add_call(text_at(block, "id", at), text_at(block, "name", at), arguments, f"{at}.input")

    def _blocks(self, content: object, field: str) -> Iterator[tuple[Mapping[str, Any], str]]:
        if not isinstance(content, list):
            raise RequestError.about(field, "must be a string or a list of blocks")
        return self.entries(content, field)

    def _content(self, content: object, field: str, kinds: Sequence[str]) -> Content:
        if isinstance(content, str):
            return as_text(content, field)
        parts: list[Part] = []
        for block, at in self._blocks(content, field):
            word_at(block, "type", at, kinds)
            parts += self._parts(block, at)
        return parts

    def _parts(self, block: Mapping[str, Any], field: str) -> list[Part]:
        """Of a text, image or document block."""
        if block["type"] == "text":
            return [Part.text(block.get("text"), f"{field}.text")]
        source, at = as_object(block.get("source"), f"{field}.source"), f"{field}.source"
        if block["type"] == "image":
            refuse_unsupported(block, {"transformations": ({}, {"oversized_image": "downsize"})}, field)
            word_at(source, "type", at, ("base64", "url"))
            return [_file(block, field)]
        refuse_unsupported(block, {"citations": ({}, {"enabled": False})}, field)
        parts = [Part.text(text_at(block, key, field) + "\n", field) for key in ("title", "context") if block.get(key)]
        kind = word_at(source, "type", at, ("base64", "url", "text", "content"))
        if kind in ("base64", "url"):
            return [*parts, _file(block, field)]
        refuse_unsupported(block, {"pages": ()}, field)
        if kind == "text":
            parts.append(Part.text(source.get("data"), f"{at}.data"))
        else:
            content = self._content(source.get("content"), f"{at}.content", ("text", "image"))
            parts += [Part.text(content, f"{at}.content")] if isinstance(content, str) else content
        return [*parts, Part.text("\n\n", field)]  # or the next block would go on from the document's last word

    def _read_tools(self, tools: object, choice: object) -> None:
        for index, given in enumerate(as_list(tools, "tools", MAX_TOOLS)):
            tool = as_object(given, field := f"tools[{index}]")
            word_at(tool, "type", field, ("custom",), default="custom")
            refuse_unsupported(tool, {"input_examples": ([],)}, field)
            self.add_tool(tool, "input_schema", field)
        if choice is None:
            return
        choice = as_object(choice, field := "tool_choice")
        kind = word_at(choice, "type", field, ("auto", "any", "tool", "none"))
        if kind == "tool":
            self.set(field, {"type": "function", "function": {"name": text_at(choice, "name", field)}}, field)
        else:
            self.set(field, "required" if kind == "any" else kind, field)
        if flag_at(choice, "disable_parallel_tool_use", field):
            self.set("parallel_tool_calls", False, "tool_choice.disable_parallel_tool_use")

    def _read_thinking(self, thinking: object, config: Mapping[str, Any]) -> None:
        """Claude Code asks every model to think, so that becomes the effort "medium", which no model refuses."""
        effort = word_at(config, "effort", "output_config", ("low", "medium", "high", "xhigh", "max"), "high")
        if effort not in ("medium", "high"):  # high is this API's default
            self.set("reasoning_effort", effort, "output_config.effort")
        if thinking is None:
            return
        thinking = as_object(thinking, field := "thinking")
        kind = word_at(thinking, "type", field, ("enabled", "adaptive", "disabled"))
        self.hides_thinking = word_at(thinking, "display", field, _DISPLAYS, "summarized") != "summarized"
        if kind == "disabled" or effort in ("medium", "high"):
            self.set("reasoning_effort", "none" if kind == "disabled" else "medium", "thinking.type")
        if kind == "enabled":
            self.set("thinking_token_budget", thinking.get("budget_tokens"), "thinking.budget_tokens")

    def _read_format(self, given: object, former_format: object, prefilled: bool) -> None:
        field = "output_config.format"
        if former_format is not None:
            if given is not None:
                raise RequestError.about("output_format", f"cannot be used with {field}")
            given, field = former_format, "output_format"
        if given is None:
            return
        word_at(given := as_object(given, field), "type", field, ("json_schema",))
        if prefilled:
            raise RequestError.about(field, "cannot be used when the last message is the assistant's")
        schema = {"schema": as_object(given.get("schema"), f"{field}.schema"), "strict": True}
        self.set("response_format", {"type": "json_schema", "json_schema": schema}, field)


def _file(block: Mapping[str, Any], field: str) -> Part:
    """A file is known by its content, so `media_type` is not read."""
    source, at, pages = block["source"], f"{field}.source", pages_at(block, field)
    if source["type"] == "url":
        return Part.image(text_at(source, "url", at), f"{at}.url", **pages)
    return Part.image("data:;base64," + text_at(source, "data", at), f"{at}.data", **pages)


def _is_billing_header(text: str) -> bool:
    return text.startswith(_BILLING_HEADER) and "\n" not in text.rstrip()


def _check_context_edits(given: object) -> None:
    """Claude Code asks for one edit, which keeps everything."""
    edits = as_object(given, "context_management").get("edits") or ()
    for index, edit in enumerate(as_list(edits, "context_management.edits", MAX_FIELDS)):
        edit = as_object(edit, field := f"context_management.edits[{index}]")
        word_at(edit, "type", field, ("clear_thinking_20251015",))
        if edit.get("keep") not in ("all", {"type": "all"}):
            raise RequestError.about(f"{field}.keep", "must be all, as this server does not edit the context")
