"""Log probabilities as OpenAI and vLLM report them."""

from collections.abc import Sequence
from typing import Any

from vlm.outputs import Logprob, PositionLogprobs

# JSON has no minus infinity; this is OpenAI's stand-in.
_LOWEST = -9999.0


def chat_logprobs(positions: Sequence[PositionLogprobs] | None, top: int) -> dict[str, Any] | None:
    """A chat choice's `logprobs`, with `top` alternatives for each token, or all for -1."""
    if positions is None:
        return None
    content = []
    for position in positions:
        chosen = next(iter(position.values()))
        likeliest = sorted(position.values(), key=lambda entry: entry.rank)[: None if top < 0 else top]
        content.append(_token(chosen) | {"top_logprobs": [_token(entry) for entry in likeliest]})
    return {"content": content}


def completion_logprobs(positions: Sequence[PositionLogprobs | None], top: int) -> dict[str, Any]:
    """The scores in a text completion's `logprobs`. A prompt's first token has none."""
    return {
        "token_logprobs": [max(next(iter(each.values())).logprob, _LOWEST) if each else None for each in positions],
        "top_logprobs": [_by_text(each, top) if each else None for each in positions],
    }


def prompt_logprobs(positions: Sequence[PositionLogprobs | None]) -> list[dict[str, Any] | None]:
    return [
        None if position is None else {str(token): _ranked(entry) for token, entry in position.items()}
        for position in positions
    ]


def _by_text(position: PositionLogprobs, top: int) -> dict[str, float]:
    """The `top` likeliest and the chosen one. Of tokens that read alike, the likeliest counts."""
    scores: dict[str, float] = {}
    chosen = next(iter(position.values()))
    for entry in [*sorted(position.values(), key=lambda entry: entry.rank)[: None if top < 0 else top], chosen]:
        scores.setdefault(entry.decoded_token, max(entry.logprob, _LOWEST))
    return scores


def _token(entry: Logprob) -> dict[str, Any]:
    return {"token": entry.decoded_token, "logprob": max(entry.logprob, _LOWEST), "bytes": list(entry.token_bytes)}


def _ranked(entry: Logprob) -> dict[str, Any]:
    return {"logprob": max(entry.logprob, _LOWEST), "rank": entry.rank, "decoded_token": entry.decoded_token}
