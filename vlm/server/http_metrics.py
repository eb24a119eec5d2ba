"""Metrics of HTTP requests, whether or not they reach the engine."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_REFUSALS = {
    400: "bad_request",
    401: "unauthorized",
    404: "not_found",
    405: "not_found",
    408: "timeout",
    413: "too_large",
    429: "overloaded",
    431: "too_large",
    503: "unavailable",
}
_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)


class HttpMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, registry=registry)

        self.open_requests = Gauge("http_requests_open", "Requests that have not ended.", registry=registry)
        self._ended = counter("http_requests", "Requests that have ended.", "method", "handler", "status")
        self._refused = counter("http_requests_refused", "Requests that got a 4xx or 503 status.", "reason")
        self._abandoned = counter("http_requests_abandoned", "Requests whose connection ended first.", "reason")
        self._seconds = Histogram(
            "http_request_duration_seconds",
            "From a request's headers to the end of its response.",
            ("method", "handler"),
            registry=registry,
            buckets=_SECONDS,
        )
        # A series that starts at zero lets `rate` see its first event.
        for reason in _REFUSALS.values():
            self._refused.labels(reason)
        for reason in ("disconnected", "not_reading"):
            self._abandoned.labels(reason)

    def count(self, method: str, route: str, status: int, abandoned: str | None) -> None:
        self._ended.labels(method, route, status).inc()
        if abandoned:
            self._abandoned.labels(abandoned).inc()
        elif status in _REFUSALS and route not in ("/health", "/ready"):  # a probe's 503 is its answer
            self._refused.labels(_REFUSALS[status]).inc()

    def time(self, method: str, route: str, seconds: float) -> None:
        self._seconds.labels(method, route).observe(seconds)
