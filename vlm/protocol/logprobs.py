"""Log probabilities as OpenAI and vLLM report them. Long lists are iterators, for `encode_in_turns`."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from vlm.outputs import Logprob, PositionLogprobs

# JSON has no minus infinity; this is OpenAI's stand-in.
_LOWEST = -9999.0


def chat_logprobs(positions: Iterable[PositionLogprobs] | None, top: int, lazy: bool = False) -> dict[str, Any] | None:
    """A chat choice's `logprobs`, with `top` alternatives for each token, or all for -1."""
    if positions is None:
        return None
    content = (
        _token(_chosen(each)) | {"top_logprobs": [_token(entry) for entry in _likeliest(each, top)]}
        for each in positions
    )
    return {"content": content if lazy else list(content)}


def completion_logprobs(runs: list[Iterable[PositionLogprobs | None]], top: int, lazy: bool) -> dict[str, Any]:
    """The scores in a text completion's `logprobs`, for runs of positions. A prompt's first token has none."""
    scores = {
        "token_logprobs": (max(_chosen(each).logprob, _LOWEST) if each else None for each in chain(*runs)),
        "top_logprobs": (_by_text(each, top) if each else None for each in chain(*runs)),
    }
    return scores if lazy else {key: list(items) for key, items in scores.items()}


def prompt_logprobs(positions: Iterable[PositionLogprobs | None]) -> Iterator[dict[str, Any] | None]:
    for position in positions:
        yield None if position is None else {str(token): _ranked(entry) for token, entry in position.items()}


def _chosen(position: PositionLogprobs) -> Logprob:
    return next(iter(position.values()))


def _likeliest(position: PositionLogprobs, top: int) -> list[Logprob]:
    return sorted(position.values(), key=lambda entry: entry.rank)[: None if top < 0 else top]


def _by_text(position: PositionLogprobs, top: int) -> dict[str, float]:
    """The `top` likeliest and the chosen one. Of tokens that read alike, the likeliest counts."""
    scores: dict[str, float] = {}
    for entry in [*_likeliest(position, top), _chosen(position)]:
        scores.setdefault(entry.decoded_token, max(entry.logprob, _LOWEST))
    return scores


def _token(entry: Logprob) -> dict[str, Any]:
    return {"token": entry.decoded_token, "logprob": max(entry.logprob, _LOWEST), "bytes": list(entry.token_bytes)}


def _ranked(entry: Logprob) -> dict[str, Any]:
    return {"logprob": max(entry.logprob, _LOWEST), "rank": entry.rank, "decoded_token": entry.decoded_token}
