"""The two metrics that every token adds to, as plain numbers. prometheus_client's would take three locks for each."""

import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client import Counter
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString


class TokenTally:
    """One replica's. Only the event loop adds to it and reads it."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.created = time.time()
        self.tokens = 0
        self.gap_seconds = 0.0
        self.gaps = [0] * (len(bounds) + 1)  # by bucket
        self._bounds = bounds

    def add_gap(self, seconds: float) -> None:
        self.gap_seconds += seconds
        self.gaps[bisect_left(self._bounds, seconds)] += 1


class TokenMetrics(Collector):
    def __init__(self, labels: Sequence[str], bounds: Sequence[float]) -> None:
        """`bounds` are those of the buckets for the time between tokens."""
        self._labels, self._bounds = labels, bounds
        self._tallies: dict[tuple[str, ...], TokenTally] = {}

    def labels(self, *values: object) -> TokenTally:
        return self._tallies.setdefault(tuple(map(str, values)), TokenTally(self._bounds))

    def collect(self) -> Iterator[Metric]:
        tokens = CounterMetricFamily("vllm:generation_tokens", "Tokens in replies.", labels=self._labels)
        gaps = HistogramMetricFamily(
            "vllm:inter_token_latency_seconds", "Between two tokens of a choice.", labels=self._labels
        )
        bounds = [*map(floatToGoString, self._bounds), "+Inf"]
        dated = _shows_created()
        for values, tally in self._tallies.copy().items():
            tokens.add_metric(values, tally.tokens, tally.created if dated else None)
            gaps.add_metric(values, list(zip(bounds, accumulate(tally.gaps), strict=True)), tally.gap_seconds)
            if dated:
                gaps.add_sample(f"{gaps.name}_created", dict(zip(self._labels, values, strict=True)), tally.created)
        yield from (tokens, gaps)


def _shows_created() -> bool:
    """Whether prometheus_client's own metrics do. PROMETHEUS_DISABLE_CREATED_SERIES turns them off."""
    (probe,) = Counter("probe", "", registry=None).collect()
    return any(sample.name == "probe_created" for sample in probe.samples)
