"""The server's settings. They are made before the engine starts, so keep imports light."""

import ssl
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    # Who may use the server.
    api_keys: Sequence[str] = field(default=(), repr=False)
    allowed_origins: Sequence[str] = ()
    allowed_methods: Sequence[str] = ("*",)
    allowed_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False
    tls: ssl.SSLContext | None = None

    root_path: str = ""  # empty, or with a slash before it and none after
    max_queued_requests: int | None = None
    max_stored_responses: int = 10_000
    client_timeout: float = 30
    shutdown_timeout: float = 30

    # What is logged.
    access_log: bool = True
    log_arrivals: bool = False
    unlogged_routes: Collection[str] = ()
    stats_interval: float | None = 10
