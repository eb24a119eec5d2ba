"""The conversations that the load generator sends, and one timed round of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.pool import ThreadPool
from statistics import median
from typing import Any

from vlm.bench.client import BenchError, Messages, Server, TimedReply, timed_chat
from vlm.bench.inputs import Pictures, unique_text

_UNTIMED_ANSWER_TOKENS = 16

Ask = Callable[[Messages], str]
"""Sends a request that is not timed, and returns the answer."""


@dataclass(frozen=True)
class Workload:
    conversation: Callable[[Pictures, Ask], Messages]
    """Makes the messages of one timed request."""
    concurrency: int = 1


@dataclass(frozen=True)
class Load:
    """The length of each reply, and the source of pictures."""

    max_tokens: int = 64
    pictures: Pictures = field(default_factory=Pictures)


@dataclass(frozen=True)
class Round:
    """A round's figures. Rates cover all of it, prefill included; the others are medians over its requests."""

    time_to_first_token_s: float
    time_per_token_s: float | None
    tokens_per_s: float
    requests_per_s: float
    prompt_tokens: float
    cached_tokens: float | None


def run_round(server: Server, workload: Workload, load: Load) -> Round:
    """Send a workload's requests at once. One that fails or ends early would look fast, so it raises BenchError."""
    replies = _send(server, workload, load)
    for reply in replies:
        if reply.completion_tokens != load.max_tokens:
            raise BenchError(
                f"a reply has {reply.completion_tokens} tokens, not {load.max_tokens}; "
                "the server must honour ignore_eos and have room in its context"
            )
    duration = max(reply.last_token for reply in replies) - min(reply.sent for reply in replies)
    decoding = median(reply.last_token - reply.first_token for reply in replies)
    cached = [reply.cached_tokens for reply in replies if reply.cached_tokens is not None]
    return Round(
        time_to_first_token_s=median(reply.first_token - reply.sent for reply in replies),
        time_per_token_s=decoding / (load.max_tokens - 1) if load.max_tokens > 1 else None,
        tokens_per_s=len(replies) * load.max_tokens / duration,
        requests_per_s=len(replies) / duration,
        prompt_tokens=median(reply.prompt_tokens for reply in replies),
        cached_tokens=median(cached) if cached else None,
    )


def _send(server: Server, workload: Workload, load: Load) -> list[TimedReply]:
    def ask(messages: Messages) -> str:
        return timed_chat(server, server.request_body(messages, _UNTIMED_ANSWER_TOKENS)).text

    conversations = [workload.conversation(load.pictures, ask) for _ in range(workload.concurrency)]
    bodies = [server.request_body(messages, load.max_tokens) for messages in conversations]
    # Unlike an executor's, this pool's threads do not hold up Ctrl-C.
    with ThreadPool(len(bodies)) as threads:
        return threads.map(partial(timed_chat, server), bodies, chunksize=1)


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
