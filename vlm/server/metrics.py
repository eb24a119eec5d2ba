"""GET /metrics, under vLLM's names."""

from functools import cache, partial
from typing import TYPE_CHECKING

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from vlm.engine.messages import Stats
from vlm.server.metrics_engine import EngineCollector
from vlm.server.metrics_requests import RequestFamilies, RequestTracker

if TYPE_CHECKING:
    from vlm.sdk import AsyncLLM
    from vlm.sdk.generation import Generation


def add_metrics(app: FastAPI, llm: "AsyncLLM", model_name: str) -> None:
    registry = CollectorRegistry()
    llm._dispatcher.watch(_Recorder(registry, model_name))

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


class _Recorder:
    def __init__(self, registry: CollectorRegistry, model_name: str) -> None:
        self._engines = EngineCollector(model_name)
        registry.register(self._engines)
        self._series_of = cache(partial(RequestFamilies(registry).series, model_name))

    def track(self, generation: "Generation") -> RequestTracker:
        return RequestTracker(self._series_of(generation.replica), generation)

    def note(self, stats: Stats) -> None:
        self._engines.note(stats)
        # A replica's first stats thus start all its series at zero.
        encode_time = self._series_of(stats.replica).histograms["image_encode_time_seconds"]
        for seconds in stats.encode_seconds:
            encode_time.observe(seconds)

    def lose(self, replica: int | None) -> None:
        self._engines.lose(replica)
