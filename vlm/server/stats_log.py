"""The periodic line about throughput, the queue and the caches. It is read from the metrics, so the two agree."""

import logging
import time
from collections import Counter

from prometheus_client import CollectorRegistry

logger = logging.getLogger("vlm")


class StatsLog:
    def __init__(self, registry: CollectorRegistry, interval: float) -> None:
        self._registry = registry
        self._interval = interval
        self._since = time.monotonic()
        self._before: Counter[str] = Counter()

    def poll(self) -> None:
        """Log a line if an interval has passed, and the engine has had work in it."""
        now = time.monotonic()
        if (seconds := now - self._since) < self._interval:
            return
        totals = self._totals()
        grown = totals - self._before
        self._since, self._before = now, totals
        running, waiting = totals["num_requests_running"], totals["num_requests_waiting"]
        if not (running or waiting or grown["generation_tokens_total"]):
            return
        fields = {
            "prompt_tokens_per_s": round(grown["prompt_tokens_total"] / seconds, 1),
            "completion_tokens_per_s": round(grown["generation_tokens_total"] / seconds, 1),
            "running": int(running),
            "waiting": int(waiting),
            "preemptions": int(grown["num_preemptions_total"]),
            "kv_cache_usage": round(totals["kv_cache_usage_perc"] / max(1, totals["engine_up"]), 4),
        }
        if queries := grown["prefix_cache_queries_total"]:
            fields["prefix_cache_hit_rate"] = round(grown["prefix_cache_hits_total"] / queries, 3)
        logger.info("Stats", extra={"fields": fields})

    def _totals(self) -> Counter[str]:
        """Each metric's sum over the replicas."""
        totals: Counter[str] = Counter()
        for family in self._registry.collect():
            for sample in family.samples:
                totals[sample.name.removeprefix("vllm:")] += sample.value  # type: ignore[assignment]
        return totals
