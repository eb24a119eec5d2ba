"""Arranges messages into the turns that each version of Mistral's format was trained on."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from vlm.chat.messages import ImagePart, Message, Part

_BLANK_LINE = "\n\n"


def arrange(messages: Sequence[Message], version: int) -> list[Message]:
    """In the result no text is empty, and two texts are adjacent only where they are tokenized apart."""
    messages = _with_results_arranged(messages, version)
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
    joined: list[Part] = []
    for is_text, run in groupby(filter(None, parts), lambda part: isinstance(part, str)):
        group = list(run)
        joined += [separator.join(map(str, group))] if is_text else group
    return tuple(joined)


def _with_results_arranged(messages: Sequence[Message], version: int) -> list[Message]:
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
        images = tuple(image for result in group for image in result.images)
        if images and version < 15:  # these models have seen images in user turns only
            group = [replace(result, parts=tuple(p for p in result.parts if isinstance(p, str))) for result in group]
            group.append(Message("user", images))
        arranged += group
    return arranged


def _with_system_text(turns: list[Message], system: Sequence[Message], version: int) -> list[Message]:
    """Before v7 all of it opens one user turn: the first in v1, then the last."""
    if not turns or turns[0].role != "user":
        turns.insert(0, Message("user", ()))
    opening = _joined((p for message in system for p in (*_joined(message.parts, _BLANK_LINE), _BLANK_LINE)), "")
    if opening and opening != (_BLANK_LINE,):
        at = 0 if version == 1 else max(index for index, turn in enumerate(turns) if turn.role == "user")
        parts = opening + turns[at].parts
        turns[at] = replace(turns[at], parts=parts if turns[at].images else _joined(parts, ""))
    return turns
