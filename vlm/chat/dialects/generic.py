"""Tools for any template: definitions, calls and results are all ordinary text.

A call is written `<tool_use>{"name": "f", "arguments": {...}}</tool_use>`. The tag is not Hermes' `<tool_call>`,
which some tokenizers hold as an added token that a grammar over text cannot reach.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from vlm.chat.calls import ObjectScanner
from vlm.chat.messages import Message
from vlm.chat.schema import arguments_rule
from vlm.chat.stops import undecided_length
from vlm.chat.tools import ToolOffer, new_call_id
from vlm.outputs import FinishReason, ToolCallDelta

_OPEN, _CLOSE = "<tool_use>", "}</tool_use>"
_HEAD = re.compile(r'\{"name": ("(?:[^"\\]|\\.)*"), "arguments":')
_HOW_TO_CALL = f'To call one, write {_OPEN}{{"name": "NAME", "arguments": {{...}}{_CLOSE}'

_json = partial(json.dumps, ensure_ascii=False)


def opening(name: str) -> str:
    """A call, up to the space before its arguments."""
    return _OPEN + _head(name)


def _head(name: str) -> str:
    return f'{{"name": {_json(name)}, "arguments":'


def rewrite(messages: Sequence[Message], offer: ToolOffer) -> list[Message]:
    """The same conversation, with no tool fields and no tool role."""
    turns: list[Message] = []
    for index, message in enumerate(messages):
        if message.answers:
            result = Message("user", (f"<tool_result name={_json(message.answers.name)}>",))
            result = result.followed_by("", *message.parts).followed_by("", "</tool_result>")
            turns.append(turns.pop().followed_by("\n", *result.parts) if messages[index - 1].answers else result)
        else:
            for call in message.calls:
                message = message.followed_by("\n", f"{opening(call.name)} {call.arguments}{_CLOSE}")
            turns.append(replace(message, calls=()))
    if offer.tools:
        system = turns.pop(0) if turns[0].role == "system" else Message("system", ())
        turns.insert(0, system.followed_by("\n\n", _instructions(offer)))
    return turns


def _instructions(offer: ToolOffer) -> str:
    usage = "Do not call them now." if offer.choice == "none" else _HOW_TO_CALL
    return "\n".join(["You have these tools:", *(_json(tool.function) for tool in offer.tools), usage])


def grammar(offer: ToolOffer) -> str:
    """Under `auto` the text is free until the model opens a call."""
    calls = "call (NEXT_CALL call)*" if offer.parallel else "call"
    lines = [
        f"start: TEXT | text_then_open {calls}" if offer.choice == "auto" else f"start: NEXT_CALL {calls}",
        r"TEXT: /(?s:.*)/",
        f'text_then_open[lazy]: TEXT "{_OPEN}"',
        f'NEXT_CALL: /[ \\n]{{0,2}}/ "{_OPEN}"',
        "call: " + " | ".join(f"call_{index}" for index in range(len(offer.tools))),
    ]
    for index, tool in enumerate(offer.tools):
        lines.append(f"call_{index}: {_json(_head(tool.name) + ' ')} arguments_{index} {_json(_CLOSE)}")
        lines.append(f"arguments_{index}: {arguments_rule(tool)}")
    return "\n".join(lines)


class Parser:
    def __init__(self, call_required: bool) -> None:
        self._held = ""
        self._in_text = not call_required
        self._calls = 0
        self._arguments: ObjectScanner | None = None  # while they are being written

    def feed(self, text: str) -> tuple[str, list[ToolCallDelta]]:
        self._held += text
        content = self._take_text() if self._in_text else ""
        deltas = []
        while not self._in_text and (delta := self._take_call()):
            deltas.append(delta)
        return content, deltas

    def _take_text(self) -> str:
        before, opened, after = self._held.partition(_OPEN)
        if opened:
            self._in_text, self._held = False, opened + after
            return before.rstrip()
        # Space before a call is dropped, so space waits too.
        content = before[: len(before) - undecided_length(before, (_OPEN,))].rstrip()
        self._held = before[len(content) :]
        return content

    def _take_call(self) -> ToolCallDelta | None:
        call_id = name = None
        if self._arguments is None:
            if not (head := _HEAD.search(self._held)):
                return None
            call_id, name = new_call_id(), json.loads(head[1])
            self._held, self._arguments = self._held[head.end() :], ObjectScanner()
            self._calls += 1
        arguments, self._held = self._arguments.take(self._held)
        if self._arguments.done:
            self._arguments = None
        return ToolCallDelta(self._calls - 1, call_id, name, arguments) if name or arguments else None

    def flush(self) -> str:
        return self._held if self._in_text else ""

    @property
    def reason_at_stop(self) -> FinishReason:
        if self._in_text:
            return "stop"
        return "tool_calls" if self._calls and self._arguments is None and _OPEN not in self._held else "length"
