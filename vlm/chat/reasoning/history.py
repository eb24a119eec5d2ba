"""The reasoning of earlier turns, for a format that has no thinking parts."""

from collections.abc import Sequence
from dataclasses import replace

from vlm.chat.messages import Message, Thought
from vlm.chat.reasoning.syntax import Syntax


def open_thought(message: Message) -> Thought | None:
    """The unfinished thought that ends an assistant's message."""
    last = message.parts[-1] if message.parts and message.role == "assistant" and not message.calls else None
    return last if isinstance(last, Thought) and not last.closed else None


def thoughts_as_fields(messages: Sequence[Message]) -> list[Message]:
    """The conversation with the assistant's thoughts in `reasoning`, which a template shows or leaves out."""
    turns = []
    for message in messages:
        if message.role == "assistant" and (thoughts := message.thoughts):
            parts = tuple(part for part in message.parts if not isinstance(part, Thought))
            message = replace(message, parts=parts, reasoning="\n".join(thought.text for thought in thoughts))
        turns.append(message)
    return turns


def thoughts_as_text(messages: Sequence[Message], syntax: Syntax | None) -> list[Message]:
    """The conversation with each thought written into the text around it, between the markers if there are any."""
    opener, closer = (syntax.opener, syntax.closer) if syntax else ("", "")
    turns = []
    for message in messages:
        if message.thoughts:
            parts, message = message.parts, replace(message, parts=())
            for part in parts:
                shown = opener + part.text + closer * part.closed if isinstance(part, Thought) else part
                message = message.followed_by("", shown)
        turns.append(message)
    return turns
