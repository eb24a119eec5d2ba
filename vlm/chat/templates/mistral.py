"""Mistral's prompt format, v1 to v15, giving the ids that mistral-common gives.

It also shows what that library refuses: any order of roles, any call id, empty content, and images anywhere.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from vlm.chat.messages import Call, ImagePart, Message, Part, Thought
from vlm.chat.reasoning.history import open_thought, thoughts_as_fields, thoughts_as_text
from vlm.chat.reasoning.style import ThinkingPlan, ThinkingStyle
from vlm.chat.reasoning.syntax import BRACKETS, find_syntax, names_a_syntax
from vlm.chat.templates.rearrange import images_after_results
from vlm.chat.templates.renderer import Chat, Rendered, with_tools_as_text
from vlm.chat.tools.definitions import Tool, accepted_id
from vlm.chat.tools.dialects import mistral
from vlm.chat.tools.selection import named_dialect
from vlm.errors import ConfigError, RequestError
from vlm.tokenizer.mistral import MistralTokenizer, MistralTokenizerFile, ModelSetting

_CONTROLS_BY_FIRST_VERSION = {
    2: "[INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS]",
    7: "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]",
    11: "[ARGS] [CALL_ID]",
    15: "[MODEL_SETTINGS] [/MODEL_SETTINGS]",
}

_BLANK_LINE = "\n\n"
_json = partial(json.dumps, ensure_ascii=False)


class MistralRenderer:
    def __init__(
        self,
        file: MistralTokenizerFile,
        tokenizer: MistralTokenizer,
        parser_name: str | None,
        reasoning_parser: str | None,
        usual_prompt: str,
    ) -> None:
        """`usual_prompt` is the checkpoint's own system prompt. Only that tells a thinking edition from another."""
        self._version = version = file.version
        self._file = file
        self._tokenizer = tokenizer
        self._native = version > 1 and parser_name in (None, "mistral")  # else tools are shown as text
        self._dialect = (
            mistral(tokenizer, listed=version < 11)
            if self._native
            else named_dialect(parser_name or "generic", tokenizer)
        )
        needed = {
            name for first, names in _CONTROLS_BY_FIRST_VERSION.items() if first <= version for name in names.split()
        }
        if missing := needed - file.controls.keys():
            raise ConfigError(f"the tokenizer says that it is v{version}, but lacks {', '.join(sorted(missing))}")
        self._has_thinking_tokens = version >= 13 and {BRACKETS.opener, BRACKETS.closer} <= file.controls.keys()
        syntax = find_syntax(
            reasoning_parser, BRACKETS.opener if self._has_thinking_tokens else usual_prompt, tokenizer
        )
        setting = file.reasoning_effort or ModelSetting()
        prompted = syntax is not None and syntax.opener in usual_prompt
        known = names_a_syntax(reasoning_parser) or prompted or bool({*setting.values} - {"none"})
        self.thinking_style = ThinkingStyle(syntax, known, False, setting.values, setting.default != "none")

    def render(self, chat: Chat) -> Rendered:
        if chat.continue_final_message and chat.messages[-1].role != "assistant":
            raise RequestError("this model can continue only an assistant message", "continue_final_message")
        native, dialect, style, messages = self._native, self._dialect, self.thinking_style, chat.messages
        if not self._has_thinking_tokens:
            messages = thoughts_as_text(messages if style.syntax else thoughts_as_fields(messages), style.syntax)
        turns = _normalized(
            messages if native else with_tools_as_text(messages, chat.offer, dialect.write_calls), self._version
        )
        users = [index for index, turn in enumerate(turns) if turn.role == "user"] or [-1]
        preamble = self._tools(chat.offer.tools if native else ()) + self._settings(chat)

        text = "<s>"
        for index, turn in enumerate(turns):
            if index == users[0 if self._version >= 13 else -1]:
                text += preamble
            if self._version == 2 and index < users[-1] and (turn.calls or turn.answers):
                # v2 forgets calls and results once the user has spoken again.
                turn = Message(turn.role, turn.parts)
                if turn.role == "tool" or not turn.parts:
                    continue
            text += self._turn(turn)
        if chat.continue_final_message:
            text = text.removesuffix("</s>")
        text, plan = self._plan(text, chat)
        plan = chat.room_for(plan)
        if isinstance(forced := chat.offer.choice, Tool) and not plan:  # the reply is the arguments alone
            text += self._opening(forced.name) if native else self._text(dialect.call_opening(forced.name))
        return Rendered(text, [image for turn in turns for image in turn.images], dialect, plan)

    def _plan(self, text: str, chat: Chat) -> tuple[str, ThinkingPlan | None]:
        style, final = self.thinking_style, chat.messages[-1]
        if not chat.continue_final_message or not (final.parts or final.calls):
            return style.plan(text, chat.thinking, chat.messages)
        if not open_thought(final):
            return text, None
        if not (plan := style.continuing(chat.thinking)):
            raise RequestError.about("continue_final_message", "can continue a thinking part only in a thinking model")
        return text, plan

    def _text(self, text: str) -> str:
        """The text escaped, and set apart so that it is tokenized on its own."""
        return text and self._tokenizer.escape(self._file.prefix + text) + self._tokenizer.boundary

    def _content(self, parts: Sequence[Part]) -> str:
        return "".join(map(self._part, parts))

    def _part(self, part: Part) -> str:
        if isinstance(part, Thought):
            return BRACKETS.opener + self._text(part.text) + BRACKETS.closer * part.closed
        return self._text(part) if isinstance(part, str) else self._tokenizer.placeholder or ""

    def _tools(self, tools: Sequence[Tool]) -> str:
        functions = [
            {
                "name": tool.name,
                "description": tool.function.get("description", ""),
                "parameters": tool.function.get("parameters", {}),
            }
            for tool in tools
        ]
        listed = _json([{"type": "function", "function": function} for function in functions])
        return f"[AVAILABLE_TOOLS]{self._text(listed)}[/AVAILABLE_TOOLS]" if tools else ""

    def _settings(self, chat: Chat) -> str:
        setting = self._file.reasoning_effort
        variables = self.thinking_style.variables(chat.thinking, chat.messages, chat.variables)
        if setting is None or (effort := variables.get("reasoning_effort") or setting.default) is None:
            return ""
        if effort not in setting.values:
            raise RequestError(f"reasoning_effort must be one of {', '.join(setting.values)}", "chat_template_kwargs")
        return f"[MODEL_SETTINGS]{self._text(_json({'reasoning_effort': effort}))}[/MODEL_SETTINGS]"

    def _turn(self, turn: Message) -> str:
        if turn.answers:
            return f"[TOOL_RESULTS]{self._result(turn, accepted_id(turn.answers.id))}[/TOOL_RESULTS]"
        if turn.role == "system":
            return f"[SYSTEM_PROMPT]{self._content(turn.parts)}[/SYSTEM_PROMPT]"
        if turn.role == "assistant":
            trim = " " if self._version > 1 and not turn.thoughts else ""
            parts = [part.rstrip(trim) if isinstance(part, str) else part for part in turn.parts]
            return f"{self._content(parts)}{self._calls(turn.calls)}</s>"
        if self._version == 1:  # where [INST] is plain text
            return self._text(f"[INST] {_only_text(turn)} [/INST]")
        return f"[INST]{self._content(turn.parts)}[/INST]"

    def _calls(self, calls: Sequence[Call]) -> str:
        if self._version >= 11:
            return "".join(
                f"[TOOL_CALLS]{self._text(call.name)}"
                + (f"[CALL_ID]{self._text(accepted_id(call.id))}" if self._version == 11 else "")
                + f"[ARGS]{self._text(_as_json(call.arguments))}"
                for call in calls
            )
        objects = [
            f'{{"name": {_json(call.name)}, "arguments": {_as_json(call.arguments)}'
            + (f', "id": "{accepted_id(call.id)}"}}' if self._version > 2 else "}")
            for call in calls
        ]
        return "[TOOL_CALLS]" + self._text(f"[{', '.join(objects)}]") if calls else ""

    def _opening(self, name: str) -> str:
        """A call, up to its arguments."""
        if self._version >= 11:
            return f"[TOOL_CALLS]{self._text(name)}[ARGS]"
        return "[TOOL_CALLS]" + self._text(f'[{{"name": {_json(name)}, "arguments":')

    def _result(self, turn: Message, call_id: str) -> str:
        if self._version >= 13:
            return self._content(turn.parts)
        if self._version >= 7:
            return f"{self._text(call_id)}[TOOL_CONTENT]{self._content(turn.parts)}"
        content = _as_json(_only_text(turn))
        if self._version == 3:
            return self._text(f'{{"content": {content}, "call_id": "{call_id}"}}')
        return self._text(f'[{{"name": {_json(turn.name)}, "content": {content}}}]')


def _only_text(turn: Message) -> str:
    return "".join(part for part in turn.parts if isinstance(part, str))


def _as_json(text: str) -> str:
    """JSON in Python's spacing. Any other text becomes a JSON string."""
    try:
        return _json(json.loads(text or "{}")).encode().decode()  # an escape may stand for a lone surrogate
    except (ValueError, RecursionError):
        return _json(text)


def _normalized(messages: Sequence[Message], version: int) -> list[Message]:
    """The turns as mistral-common merges and orders them.

    No text is empty, and two texts are adjacent only where they are tokenized apart.
    """
    messages = _with_results_in_order(messages, version)
    turns: list[Message] = []
    for role, run in groupby(messages, lambda message: message.role):
        group = [replace(message, parts=_joined(message.parts, _part_separator(version))) for message in run]
        if role in ("system", "tool"):
            turns += group
            continue
        parts = _joined((part for message in group for part in message.parts), _BLANK_LINE)
        if role == "user" and [isinstance(part, ImagePart) for part in parts] == [False, True]:
            parts = parts[::-1]
        turns.append(Message(role, parts, calls=tuple(call for message in group for call in message.calls)))
    if version >= 7:
        return turns
    system = [message for message in messages if message.role == "system" and message.parts]
    return _with_system_text([turn for turn in turns if turn.role != "system"], system, version)


def _part_separator(version: int) -> str:
    return "" if version >= 15 else _BLANK_LINE


def _joined(parts: Iterable[Part], separator: str) -> tuple[Part, ...]:
    """The parts with each run of texts as one text."""
    joined: list[Part] = []
    for is_text, run in groupby(filter(None, parts), lambda part: isinstance(part, str)):
        group = list(run)
        joined += [separator.join(map(str, group))] if is_text else group
    return tuple(joined)


def _with_results_in_order(messages: Sequence[Message], version: int) -> list[Message]:
    """From v11, tool results come in the order of their calls."""
    arranged: list[Message] = []
    call_order: dict[str, int] = {}
    for role, run in groupby(messages, lambda message: message.role):
        group = list(run)
        if role != "tool":
            for call in (call for message in group for call in message.calls):
                call_order.setdefault(call.id, len(call_order))
            arranged += group
            continue
        if version >= 11:
            group.sort(key=lambda result: call_order.get(result.answers.id if result.answers else "", len(call_order)))
        call_order.clear()
        arranged += group
    # Earlier models have seen images in user turns only.
    return arranged if version >= 15 else images_after_results(arranged)


def _with_system_text(turns: list[Message], system: Sequence[Message], version: int) -> list[Message]:
    """Before v7 all system text opens one user turn: the first in v1, then the last."""
    if not turns or turns[0].role != "user":
        turns.insert(0, Message("user", ()))
    opening = _joined((p for message in system for p in (*_joined(message.parts, _BLANK_LINE), _BLANK_LINE)), "")
    if opening and opening != (_BLANK_LINE,):
        at = 0 if version == 1 else max(index for index, turn in enumerate(turns) if turn.role == "user")
        parts = opening + turns[at].parts
        turns[at] = replace(turns[at], parts=parts if turns[at].images else _joined(parts, ""))
    return turns
