"""Other sequences of turns for a conversation that a template refuses, or would show only in part."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from vlm.chat.messages import Message


def rearrangements(messages: Sequence[Message]) -> Iterator[Sequence[Message]]:
    """The conversation as it is, then ever plainer forms. Each holds all the text, and the images in their order."""
    yield messages
    for step in (
        images_after_results,
        partial(_alternating, keep_system=True),
        partial(_alternating, keep_system=False),
        _assistant_after_results,
        _text_before_calls,
    ):
        if (arranged := step(messages)) != list(messages):
            yield (messages := arranged)


def images_after_results(messages: Sequence[Message]) -> list[Message]:
    """Move the images of tool results to a user turn after them."""
    turns: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        group = list(run)
        if is_result and (images := tuple(image for result in group for image in result.images)):
            group = [replace(result, parts=tuple(p for p in result.parts if isinstance(p, str))) for result in group]
            group.append(Message("user", images))
        turns += group
    return turns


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


def _assistant_after_results(messages: Sequence[Message]) -> list[Message]:
    """Put a blank assistant turn between a tool's result and the user, as Mistral's templates demand."""
    turns: list[Message] = []
    for message in messages:
        if message.role == "user" and turns and turns[-1].role == "tool":
            turns.append(Message("assistant", (" ",)))
        turns.append(message)
    return turns


def _text_before_calls(messages: Sequence[Message]) -> list[Message]:
    """Give text beside calls its own turn, as Mistral's older templates drop it. A blank user turn must follow."""
    turns: list[Message] = []
    for message in messages:
        if message.calls and message.parts:
            turns += [replace(message, calls=()), Message("user", (" ",))]
        turns.append(replace(message, parts=()) if message.calls else message)
    return turns


def one_call_per_turn(messages: Sequence[Message]) -> list[Message]:
    """For Llama's template, which shows neither a second call nor text beside one. Each call precedes its result."""
    turns: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        ids = [turn.calls[0].id for turn in waiting]
        if not message.answers:
            turns += waiting
            waiting = [Message("assistant", (), calls=(call,)) for call in message.calls]
        elif message.answers.id in ids:
            turns.append(waiting.pop(ids.index(message.answers.id)))
        if message.parts or not message.calls:
            turns.append(replace(message, calls=()))
    return turns + waiting


def last_text_before_its_calls(messages: Sequence[Message]) -> Sequence[Message]:
    """For a chat that ends with results: the text beside their calls becomes a turn of its own, before them."""
    last = max((index for index, message in enumerate(messages) if message.role != "tool"), default=0)
    if last == len(messages) - 1 or not ((turn := messages[last]).calls and turn.parts):
        return messages
    apart = replace(turn, calls=(), reasoning=None), replace(turn, parts=())
    return [*messages[:last], *apart, *messages[last + 1 :]]
