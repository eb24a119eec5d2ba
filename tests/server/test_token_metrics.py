import random
import re

import prometheus_client
import pytest
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from vlm.server.token_metrics import TokenMetrics

LABELS, BOUNDS = ("model_name", "engine"), (0.001, 0.0025, 0.5, 1, 80)


def lines(registry):
    """Without the times at which the series began."""
    return sorted(re.sub(r"(_created\{.*\}) \S+", r"\1", generate_latest(registry).decode()).splitlines())


@pytest.mark.parametrize("created", [True, False])
def test_a_scrape_reads_as_that_of_prometheus_clients_own_metrics(created, request):
    if not created:
        request.addfinalizer(prometheus_client.enable_created_metrics)
        prometheus_client.disable_created_metrics()
    ours, theirs, rng = CollectorRegistry(), CollectorRegistry(), random.Random(0)
    ours.register(metrics := TokenMetrics(LABELS, BOUNDS))
    tokens = Counter("vllm:generation_tokens", "Tokens in replies.", LABELS, registry=theirs)
    gaps = Histogram(
        "vllm:inter_token_latency_seconds", "Between two tokens of a choice.", LABELS, registry=theirs, buckets=BOUNDS
    )
    for family in (metrics, tokens, gaps):
        family.labels("m", 2)  # a replica that has had no request
    for seconds in [0, *BOUNDS, *(10 ** rng.uniform(-4, 3) for _ in range(100))]:
        series = "m", rng.randrange(2)
        metrics.labels(*series).tokens += 1
        metrics.labels(*series).add_gap(seconds)
        tokens.labels(*series).inc()
        gaps.labels(*series).observe(seconds)
    assert lines(ours) == lines(theirs)
