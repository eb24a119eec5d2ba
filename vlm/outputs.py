"""What a request gives back, under vLLM's names."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "repetition", "tool_calls", "abort"]


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int  # from 1
    decoded_token: str
    token_bytes: bytes  # exact, where the token is only part of a character


# The token at one position first, then the likeliest others.
PositionLogprobs = dict[int, Logprob]


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON, which is unfinished if the reply ended with "length" or "repetition"


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """More of one call. Only its first delta has the id and the name."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


@dataclass(slots=True)
class Delta:
    """What is new for one choice. The text may be empty while a character or a stop string is undecided."""

    index: int
    text: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[PositionLogprobs] | None = None  # one for each token id, if asked for
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    reasoning: str = ""  # it comes before the text, as the text comes before the calls


@dataclass(slots=True)
class CompletionOutput:
    """One choice. `stop_reason` is the stop string or stop token id that ended it, "repetition_detected" or None."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: list[PositionLogprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    parsed: Any = None  # an instance of the Pydantic class that was given as the schema, once the reply is whole
    # The tokens of the request's prediction that the reply has repeated, and the others.
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    reasoning: str = ""  # what a thinking model wrote before its answer, which is `text`
    reasoning_tokens: int = 0  # how many of `token_ids` that took, without its markers

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(frozen=True, slots=True)
class RequestMetrics:
    """Seconds since the epoch."""

    arrival_time: float
    first_token_time: float | None = None
    finished_time: float | None = None


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None  # with one placeholder for each image; None if the prompt came as token ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[PositionLogprobs | None] | None  # None for the first token
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    metrics: RequestMetrics
    image_tokens: list[int] = field(default_factory=list)  # how many prompt positions each image fills
