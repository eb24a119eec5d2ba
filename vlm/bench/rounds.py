"""One round of one workload: prepare its requests, send them at once, and reduce their times."""

from dataclasses import dataclass, field
from functools import partial
from multiprocessing.pool import ThreadPool
from statistics import median

from vlm.bench.client import BenchError, Messages, Server, TimedReply, timed_chat
from vlm.bench.inputs import Pictures
from vlm.bench.workloads import Workload

_UNTIMED_ANSWER_TOKENS = 16


@dataclass(frozen=True)
class Load:
    max_tokens: int = 64
    pictures: Pictures = field(default_factory=Pictures)


@dataclass(frozen=True)
class Round:
    """Rates cover the whole round, prefill included. The other figures are medians over its requests."""

    time_to_first_token_s: float
    time_per_token_s: float | None
    tokens_per_s: float
    requests_per_s: float
    prompt_tokens: float
    cached_tokens: float | None


def run_round(server: Server, workload: Workload, load: Load) -> Round:
    """Raises BenchError if any request fails or ends early, since either would look fast."""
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
