"""What is known about the HTTP request that the current task serves, for the log."""

from contextvars import ContextVar
from dataclasses import dataclass, field

# A key of the ASGI scope's state. It is set, to the reason, when the connection ends before the response does.
ABANDONED = "abandoned"


@dataclass(slots=True)
class ChoiceProgress:
    """The progress of one choice. Times are by `time.monotonic`."""

    tokens: int = 0
    scheduled: float = 0
    first_token: float = 0
    last_token: float = 0


@dataclass(slots=True)
class RequestRecord:
    """Counts are sums over the request's prompts. Times are those of its earliest token."""

    id: str
    status: int | None = None
    stream_error: int | None = None  # the status of a failure that came after the stream's 200
    prompt_tokens: int = 0
    cached_tokens: int = 0
    choices: list[ChoiceProgress] = field(default_factory=list)
    queue_seconds: float = 0
    first_token: float | None = None


current_request: ContextVar[RequestRecord | None] = ContextVar("current_request", default=None)
