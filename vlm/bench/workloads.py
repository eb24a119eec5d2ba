"""The conversations that the load generator sends."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vlm.bench.client import Messages
from vlm.bench.inputs import Pictures, unique_text

Ask = Callable[[Messages], str]
"""Sends a request that is not timed, and returns the answer."""


@dataclass(frozen=True)
class Workload:
    conversation: Callable[[Pictures, Ask], Messages]
    """Makes the messages of one timed request."""
    concurrency: int = 1


def _new_image(pictures: Pictures, ask: Ask) -> Messages:
    return [_user(_image(pictures), _text("Describe this picture in detail."))]


def _follow_up(pictures: Pictures, ask: Ask) -> Messages:
    first_turn = _new_image(pictures, ask)
    answer = {"role": "assistant", "content": ask(first_turn)}
    return [*first_turn, answer, {"role": "user", "content": "Which colours stand out, and where?"}]


def _seen_image(pictures: Pictures, ask: Ask) -> Messages:
    # The text comes first, so that the two prompts share no prefix and only a cache of images can help.
    image = _image(pictures)
    ask([_user(_text("What is in this picture?"), image)])
    return [_user(_text("Describe this picture in detail."), image)]


def _story(pictures: Pictures, ask: Ask) -> Messages:
    return [{"role": "user", "content": unique_text("Write a long story about a lighthouse keeper and a storm.")}]


def _user(*parts: dict[str, Any]) -> dict[str, Any]:
    return {"role": "user", "content": list(parts)}


def _image(pictures: Pictures) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": pictures.data_url()}}


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": unique_text(text)}


WORKLOADS = {
    "new-image": Workload(_new_image),
    "follow-up": Workload(_follow_up),
    "seen-image": Workload(_seen_image),
    "concurrent-images": Workload(_new_image, concurrency=8),
    "text": Workload(_story),
    "concurrent-text": Workload(_story, concurrency=16),
}
