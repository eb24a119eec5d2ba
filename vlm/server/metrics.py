"""GET /metrics, under vLLM's names."""

from typing import TYPE_CHECKING

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

if TYPE_CHECKING:
    from vlm.sdk import AsyncLLM


def add_metrics(app: FastAPI, llm: "AsyncLLM", model_name: str) -> None:
    registry = CollectorRegistry()

    @app.get("/metrics", response_class=Response, summary="Prometheus metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
