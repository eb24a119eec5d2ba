"""The metrics of requests, taken from the deltas that replies are made of, so that the two agree."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram

from vlm.engine.messages import Update
from vlm.outputs import Delta

if TYPE_CHECKING:
    from vlm.sdk.generation import Generation

_LABELS = ("model_name", "engine")
# As in vLLM, "abort" stays at zero, so that a sum over the reasons counts only whole replies.
_FINISH_REASONS = ("stop", "length", "abort")
_CUT_REASONS = ("abort", "error")
_SHORT = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1, 2.5, 5, 10, 20, 40, 80)
_LONG = (0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 60, 120, 240, 480, 960, 1920)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_HISTOGRAMS = {
    "time_to_first_token_seconds": (_LONG, "From a request's arrival to a choice's first token."),
    "inter_token_latency_seconds": (_SHORT, "Between two tokens of a choice."),
    "request_time_per_output_token_seconds": (_SHORT, "A choice's mean time between tokens."),
    "e2e_request_latency_seconds": (_LONG, "From a request's arrival to a choice's last token."),
    "request_queue_time_seconds": (_LONG, "From being sent to the engine to getting a seat."),
    "request_prefill_time_seconds": (_LONG, "From getting a seat to the first token."),
    "request_decode_time_seconds": (_LONG, "From a choice's first token to its last."),
    "request_prompt_tokens": (_TOKENS, "The prompt length of each finished choice, images included."),
    "request_generation_tokens": (_TOKENS, "The length of each finished choice."),
    "request_max_num_generation_tokens": (_TOKENS, "The length of each finished request's longest choice."),
    "image_fetch_time_seconds": (_SHORT, "Reading one image from its URL."),
    "image_decode_time_seconds": (_SHORT, "Decoding and resizing one image."),
    "image_encode_time_seconds": (_SHORT, "One pass of the vision encoder, over a step's tiles."),
}


@dataclass(frozen=True)
class Series:
    """One replica's metrics, with their labels looked up once."""

    prompt_tokens: Counter
    generation_tokens: Counter
    finished: dict[str, Counter]
    cut_short: dict[str, Counter]
    histograms: dict[str, Histogram]


class RequestFamilies:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"vllm:{name}", text, (*_LABELS, *labels), registry=registry)

        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens, images and cached ones included.")
        self._generation_tokens = counter("generation_tokens", "Tokens in replies.")
        self._finished = counter("request_success", "Choices that ran to their end.", "finished_reason")
        self._cut_short = counter("request_cut_short", "Choices that were aborted or failed.", "reason")
        self._histograms = {
            name: Histogram(f"vllm:{name}", text, _LABELS, registry=registry, buckets=buckets)
            for name, (buckets, text) in _HISTOGRAMS.items()
        }

    def series(self, model_name: str, replica: int) -> Series:
        return Series(
            self._prompt_tokens.labels(model_name, replica),
            self._generation_tokens.labels(model_name, replica),
            {reason: self._finished.labels(model_name, replica, reason) for reason in _FINISH_REASONS},
            {reason: self._cut_short.labels(model_name, replica, reason) for reason in _CUT_REASONS},
            {name: family.labels(model_name, replica) for name, family in self._histograms.items()},
        )


@dataclass(slots=True)
class _Choice:
    """Times are by `time.monotonic`."""

    tokens: int = 0
    seated: float = 0
    first: float = 0
    last: float = 0


class RequestTracker:
    def __init__(self, series: Series, generation: "Generation") -> None:
        output = generation.snapshot()
        self._series = series
        self._note_gap = series.histograms["inter_token_latency_seconds"].observe
        self._sent = time.monotonic()
        self._arrived = self._sent - max(0, time.time() - output.metrics.arrival_time)
        self._prompt_tokens = len(output.prompt_token_ids)
        self._unfinished = {choice.index: _Choice() for choice in output.outputs}
        self._prefilled = False
        self._longest = 0
        for seconds in generation.fetch_seconds:
            self._observe(image_fetch_time_seconds=seconds)
        for seconds in generation.decode_seconds:
            self._observe(image_decode_time_seconds=seconds)

    def token(self, update: Update, delta: Delta) -> None:
        now, choice = time.monotonic(), self._unfinished[update.choice]
        if choice.tokens:
            self._note_gap(now - choice.last)
        else:
            choice.seated, choice.first = max(self._sent, now - update.prefill_seconds), now
            self._observe(time_to_first_token_seconds=now - self._arrived)
            if not self._prefilled:  # once for all choices, as in a reply's usage
                self._prefilled = True
                self._series.prompt_tokens.inc(self._prompt_tokens)
        choice.tokens += 1
        choice.last = now
        self._series.generation_tokens.inc()
        if delta.finish_reason:
            del self._unfinished[update.choice]
            self._finish(choice, "length" if delta.finish_reason == "length" else "stop")

    def cut_short(self, reason: str) -> None:
        self._series.cut_short[reason].inc(len(self._unfinished))

    def _finish(self, choice: _Choice, reason: str) -> None:
        self._series.finished[reason].inc()
        self._observe(
            e2e_request_latency_seconds=choice.last - self._arrived,
            request_queue_time_seconds=choice.seated - self._sent,
            request_prefill_time_seconds=choice.first - choice.seated,
            request_decode_time_seconds=choice.last - choice.first,
            request_prompt_tokens=self._prompt_tokens,
            request_generation_tokens=choice.tokens,
        )
        if choice.tokens > 1:
            self._observe(request_time_per_output_token_seconds=(choice.last - choice.first) / (choice.tokens - 1))
        self._longest = max(self._longest, choice.tokens)
        if not self._unfinished:
            self._observe(request_max_num_generation_tokens=self._longest)

    def _observe(self, **values: float) -> None:
        for name, value in values.items():
            self._series.histograms[name].observe(value)
