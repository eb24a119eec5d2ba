"""GET /metrics, under vLLM's names.

Engine metrics come from the stats that each replica reports. Request metrics come from the deltas that replies are made
of, so they agree with the replies' usage.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial

from msgspec.structs import replace
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from vlm.engine.messages import Stats, Update
from vlm.outputs import Delta
from vlm.sdk.generation import Generation
from vlm.sdk.serving import ServingLLM
from vlm.server.asgi import route
from vlm.server.record import ChoiceProgress, RequestRecord, current_request
from vlm.server.token_metrics import TokenMetrics, TokenTally

# For each field of `Stats`: its metric's name and help text.
_GAUGES = {
    "running": ("num_requests_running", "Choices in the running batch."),
    "waiting": ("num_requests_waiting", "Choices that wait to be scheduled, or for their grammar to compile."),
    "kv_usage": ("kv_cache_usage_perc", "The share of KV blocks that requests hold, from 0 to 1."),
    "encoder_rows": ("encoder_cache_rows_in_use", "Rows of image encodings that requests hold."),
}
_COUNTERS = {
    "preemptions": ("num_preemptions", "Times that a choice was preempted to free its KV blocks."),
    "prefix_queries": ("prefix_cache_queries", "Prompt tokens looked up in the prefix cache."),
    "prefix_hits": ("prefix_cache_hits", "Prompt tokens found in the prefix cache."),
    "encoder_queries": ("encoder_cache_queries", "Image tiles looked up in the encoder cache."),
    "encoder_hits": ("encoder_cache_hits", "Image tiles found in the encoder cache."),
    "drafts": ("spec_decode_num_drafts", "Times that a step verified draft tokens for a choice."),
    "draft_tokens": ("spec_decode_num_draft_tokens", "Draft tokens that were verified."),
    "accepted_tokens": ("spec_decode_num_accepted_tokens", "Draft tokens that were accepted."),
}

_LABELS = ("model_name", "engine")
# As in vLLM, "abort" stays at zero, so that a sum over the reasons counts only whole replies.
_FINISH_REASONS = ("stop", "length", "repetition", "abort")
_CUT_SHORT_REASONS = ("abort", "error")
# Bucket bounds: short times and long times in seconds, and counts of tokens.
_SHORT = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1, 2.5, 5, 10, 20, 40, 80)
_LONG = (0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 60, 120, 240, 480, 960, 1920)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_HISTOGRAMS = {
    "time_to_first_token_seconds": (_LONG, "From a request's arrival to a choice's first token."),
    "request_time_per_output_token_seconds": (_SHORT, "A choice's mean time between tokens."),
    "e2e_request_latency_seconds": (_LONG, "From a request's arrival to a choice's last token."),
    "request_queue_time_seconds": (_LONG, "From being sent to the engine to first being scheduled."),
    "request_prefill_time_seconds": (_LONG, "From first being scheduled to the first token."),
    "request_decode_time_seconds": (_LONG, "From a choice's first token to its last."),
    "request_prompt_tokens": (_TOKENS, "The prompt length of each finished choice, images included."),
    "request_generation_tokens": (_TOKENS, "The length of each finished choice."),
    "request_max_num_generation_tokens": (_TOKENS, "The length of each finished request's longest choice."),
    "image_fetch_time_seconds": (_SHORT, "Reading one image from its URL."),
    "image_decode_time_seconds": (_SHORT, "Decoding and resizing one image."),
    "image_encode_time_seconds": (_SHORT, "One pass of the vision encoder, without its pauses."),
}


def metrics_route(llm: ServingLLM, model_name: str, registry: CollectorRegistry) -> Route:
    """Begins to record the metrics of `llm`."""
    llm.watch(_Observer(registry, model_name))

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return route("GET", "/metrics", metrics)


class _Observer:
    """What the SDK calls when a request is sent, a replica reports its stats, or a replica dies."""

    def __init__(self, registry: CollectorRegistry, model_name: str) -> None:
        self._engines = _EngineCollector(model_name)
        registry.register(self._engines)
        self._series_of = cache(partial(_RequestMetrics(registry).series, model_name))

    def track(self, generation: Generation) -> "_RequestTracker":
        return _RequestTracker(self._series_of(generation.replica), generation)

    def on_stats(self, stats: Stats) -> None:
        self._engines.on_stats(stats)
        # This lookup also creates the replica's series, so they show as zero before its first request.
        encode_time = self._series_of(stats.replica).histograms["image_encode_time_seconds"]
        for seconds in stats.encode_seconds:
            encode_time.observe(seconds)

    def on_replica_lost(self, replica: int | None) -> None:
        self._engines.on_replica_lost(replica)


class _EngineCollector(Collector):
    """Keeps each replica's latest stats, and turns them into metrics when scraped."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._latest: dict[int, Stats] = {}
        self._cache_configs: dict[int, dict[str, str]] = {}
        self._lost: set[int] = set()

    def on_stats(self, stats: Stats) -> None:
        if stats.cache_config:
            self._cache_configs[stats.replica] = stats.cache_config
        self._latest[stats.replica] = stats

    def on_replica_lost(self, replica: int | None) -> None:
        """Mark one replica as dead, or all of them if it is None."""
        for index in self._latest.keys() if replica is None else self._latest.keys() & {replica}:
            self._latest[index] = replace(self._latest[index], **dict.fromkeys(_GAUGES, 0))
            self._lost.add(index)

    def collect(self) -> Iterator[Metric]:
        replicas = [
            ({"model_name": self._model_name, "engine": str(index)}, stats)
            for index, stats in sorted(self._latest.copy().items())
        ]
        for kind, suffix, table in ((GaugeMetricFamily, "", _GAUGES), (CounterMetricFamily, "_total", _COUNTERS)):
            for field, (name, text) in table.items():
                family = kind(f"vllm:{name}", text)
                for labels, stats in replicas:
                    family.add_sample(family.name + suffix, labels, getattr(stats, field))
                yield family
        up = GaugeMetricFamily("vllm:engine_up", "1 while the replica serves, and 0 once it has died.")
        info = GaugeMetricFamily("vllm:cache_config_info", "The KV cache's settings, as labels.")
        accepted = CounterMetricFamily("vllm:spec_decode_num_accepted_tokens_per_pos", "Accepted tokens, by position.")
        for labels, stats in replicas:
            for position, count in enumerate(stats.accepted_by_position):
                accepted.add_sample(f"{accepted.name}_total", labels | {"position": str(position)}, count)
            up.add_sample(up.name, labels, stats.replica not in self._lost)
            info.add_sample(info.name, labels | self._cache_configs.get(stats.replica, {}), 1)
        yield from (up, info, accepted)


@dataclass(frozen=True)
class _Series:
    """One replica's request metrics, with their labels looked up once."""

    prompt_tokens: Counter
    tally: TokenTally
    finished: dict[str, Counter]
    cut_short: dict[str, Counter]
    histograms: dict[str, Histogram]


class _RequestMetrics:
    """Registers the counters and histograms of requests."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"vllm:{name}", text, (*_LABELS, *labels), registry=registry)

        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens, images and cached ones included.")
        self._tokens = TokenMetrics(_LABELS, _SHORT)
        registry.register(self._tokens)
        self._finished = counter("request_success", "Choices that ran to their end.", "finished_reason")
        self._cut_short = counter("request_cut_short", "Choices that were aborted or failed.", "reason")
        self._histograms = {
            name: Histogram(f"vllm:{name}", text, _LABELS, registry=registry, buckets=buckets)
            for name, (buckets, text) in _HISTOGRAMS.items()
        }

    def series(self, model_name: str, replica: int) -> _Series:
        return _Series(
            self._prompt_tokens.labels(model_name, replica),
            self._tokens.labels(model_name, replica),
            {reason: self._finished.labels(model_name, replica, reason) for reason in _FINISH_REASONS},
            {reason: self._cut_short.labels(model_name, replica, reason) for reason in _CUT_SHORT_REASONS},
            {name: family.labels(model_name, replica) for name, family in self._histograms.items()},
        )


class _RequestTracker:
    """Records the metrics of one request, token by token, and fills in the record of its HTTP request."""

    def __init__(self, series: _Series, generation: Generation) -> None:
        output = generation.snapshot()
        self._series = series
        self._tally = series.tally
        self._sent = time.monotonic()
        self._arrived = self._sent - max(0, time.time() - output.metrics.arrival_time)
        self._prompt_tokens = len(output.prompt_token_ids)
        self._unfinished = {choice.index: ChoiceProgress() for choice in output.outputs}
        self._prefilled = False
        self._longest = 0
        self._record = current_request.get() or RequestRecord("")
        self._record.prompt_tokens += self._prompt_tokens
        self._record.choices += self._unfinished.values()
        for seconds in generation.fetch_seconds:
            self._observe(image_fetch_time_seconds=seconds)
        for seconds in generation.decode_seconds:
            self._observe(image_decode_time_seconds=seconds)

    def on_token(self, update: Update, delta: Delta) -> None:
        now, choice = time.monotonic(), self._unfinished[update.choice]
        if choice.tokens:
            self._tally.add_gap(now - choice.last_token)
        else:
            choice.scheduled, choice.first_token = max(self._sent, now - update.prefill_seconds), now
            self._observe(time_to_first_token_seconds=now - self._arrived)
            if not self._prefilled:  # once for all choices, as in a reply's usage
                self._prefilled = True
                self._series.prompt_tokens.inc(self._prompt_tokens)
                self._record.cached_tokens += update.cached_tokens
            if self._record.first_token is None:
                self._record.first_token, self._record.queue_seconds = now, choice.scheduled - self._sent
        choice.tokens += 1
        choice.last_token = now
        self._tally.tokens += 1
        if delta.finish_reason:
            del self._unfinished[update.choice]
            self._finish(choice, "stop" if delta.finish_reason == "tool_calls" else delta.finish_reason)

    def on_ended_early(self, reason: str) -> None:
        self._series.cut_short[reason].inc(len(self._unfinished))

    def _finish(self, choice: ChoiceProgress, reason: str) -> None:
        self._series.finished[reason].inc()
        decode_seconds = choice.last_token - choice.first_token
        self._observe(
            e2e_request_latency_seconds=choice.last_token - self._arrived,
            request_queue_time_seconds=choice.scheduled - self._sent,
            request_prefill_time_seconds=choice.first_token - choice.scheduled,
            request_decode_time_seconds=decode_seconds,
            request_prompt_tokens=self._prompt_tokens,
            request_generation_tokens=choice.tokens,
        )
        if choice.tokens > 1:
            self._observe(request_time_per_output_token_seconds=decode_seconds / (choice.tokens - 1))
        self._longest = max(self._longest, choice.tokens)
        if not self._unfinished:
            self._observe(request_max_num_generation_tokens=self._longest)

    def _observe(self, **values: float) -> None:
        for name, value in values.items():
            self._series.histograms[name].observe(value)
