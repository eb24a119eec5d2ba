"""The metrics that replicas report about themselves."""

from collections.abc import Iterator

from msgspec.structs import replace
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from vlm.engine.messages import Stats

_GAUGES = {
    "running": ("num_requests_running", "Choices that hold a seat in the batch."),
    "waiting": ("num_requests_waiting", "Choices that wait for a seat, or for their grammar."),
    "kv_usage": ("kv_cache_usage_perc", "The share of KV blocks that requests hold, from 0 to 1."),
    "encoder_rows": ("encoder_cache_rows_in_use", "Rows of image encodings that requests hold."),
}
_COUNTERS = {
    "preemptions": ("num_preemptions", "Times that a choice lost its blocks to an earlier one."),
    "prefix_queries": ("prefix_cache_queries", "Prompt tokens looked up in the prefix cache."),
    "prefix_hits": ("prefix_cache_hits", "Prompt tokens found in the prefix cache."),
    "encoder_queries": ("encoder_cache_queries", "Image tiles looked up in the encoder cache."),
    "encoder_hits": ("encoder_cache_hits", "Image tiles found in the encoder cache."),
}


class EngineCollector(Collector):
    """Keeps each replica's latest stats, and does the rest only when scraped."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._latest: dict[int, Stats] = {}
        self._cache_configs: dict[int, dict[str, str]] = {}
        self._lost: set[int] = set()

    def note(self, stats: Stats) -> None:
        if stats.cache_config:
            self._cache_configs[stats.replica] = stats.cache_config
        self._latest[stats.replica] = stats

    def lose(self, replica: int | None) -> None:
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
        for labels, stats in replicas:
            up.add_sample(up.name, labels, stats.replica not in self._lost)
            info.add_sample(info.name, labels | self._cache_configs.get(stats.replica, {}), 1)
        yield from (up, info)
