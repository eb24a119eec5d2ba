"""Log probabilities as OpenAI and vLLM report them."""

from collections.abc import Sequence
from typing import Any

from vlm.outputs import Logprob, PositionLogprobs

# JSON has no minus infinity; this is OpenAI's stand-in.
_LOWEST = -9999.0


def chat_logprobs(positions: Sequence[PositionLogprobs] | None, top: int) -> dict[str, Any] | None:
    """`top` is how many alternatives to list for each token, or -1 for all."""
    if positions is None:
        return None
    content = []
    for position in positions:
        chosen = next(iter(position.values()))
        likeliest = sorted(position.values(), key=lambda entry: entry.rank)[: None if top < 0 else top]
        content.append(_token(chosen) | {"top_logprobs": [_token(entry) for entry in likeliest]})
    return {"content": content}


def prompt_logprobs(positions: Sequence[PositionLogprobs | None]) -> list[dict[str, Any] | None]:
    return [
        None if position is None else {str(token): _ranked(entry) for token, entry in position.items()}
        for position in positions
    ]


def _token(entry: Logprob) -> dict[str, Any]:
    return {"token": entry.decoded_token, "logprob": max(entry.logprob, _LOWEST), "bytes": list(entry.token_bytes)}


def _ranked(entry: Logprob) -> dict[str, Any]:
    return {"logprob": max(entry.logprob, _LOWEST), "rank": entry.rank, "decoded_token": entry.decoded_token}
