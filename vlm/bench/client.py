"""Send one streamed chat request, and time it.

It uses plain urllib because the server may share the machine, and an async client takes more CPU for a chunk than the
server does.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import msgspec

from vlm.batch.address import Address
from vlm.errors import VLMError

Messages = list[dict[str, Any]]

# On a CPU, the last of many queued images waits for minutes.
_REPLY_SECONDS = 1800


class BenchError(VLMError):
    """A request failed, or its reply cannot be timed."""


@dataclass(frozen=True)
class Server:
    address: Address
    model: str

    @classmethod
    def connect(cls, url: str, model: str | None = None, api_key: str | None = None) -> "Server":
        """The default model is the first that the server lists."""
        address = Address(url, api_key)
        return cls(address, model or _first_model(address))

    @property
    def base_url(self) -> str:
        return self.address.url

    def request_body(self, messages: Messages, max_tokens: int) -> bytes:
        sampling = {"max_tokens": max_tokens, "ignore_eos": True, "temperature": 0}
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        return msgspec.json.encode({"model": self.model, "messages": messages} | sampling | streaming)


@dataclass(frozen=True)
class TimedReply:
    """Times are `time.perf_counter` readings."""

    sent: float
    first_token: float
    last_token: float
    text: str  # with any reasoning, which is all that a thinking model writes in a short reply
    prompt_tokens: int
    cached_tokens: int | None
    completion_tokens: int


def timed_chat(server: Server, body: bytes) -> TimedReply:
    sent = time.perf_counter()
    with _response(server.address, "chat/completions", body, _REPLY_SECONDS) as response:
        # Parsing waits for the end, to leave the processor to the server.
        lines = [(time.perf_counter(), line) for line in response if line.startswith(b"data:")]
    try:
        return _timed_reply(sent, lines)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise BenchError(f"the reply is not a stream of chat chunks: {error!r}") from None


def _timed_reply(sent: float, lines: list[tuple[float, bytes]]) -> TimedReply:
    token_times, text, usage, finished = [], "", None, False
    for arrival, line in lines:
        if (data := line.removeprefix(b"data:").strip()) == b"[DONE]":
            break
        chunk = msgspec.json.decode(data)
        if chunk.get("error"):
            raise BenchError(f"the stream ended in an error: {chunk['error']}")
        usage = chunk.get("usage") or usage
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            text += (delta.get("reasoning") or delta.get("reasoning_content") or "") + (delta.get("content") or "")
            finished = finished or bool(choice.get("finish_reason"))
            # Some servers announce the role before they have computed anything.
            if not delta.get("role") or any(value for key, value in delta.items() if key != "role"):
                token_times.append(arrival)
    if not (finished and token_times):
        raise BenchError("the stream ended before the reply did")
    if not usage:
        raise BenchError("the server reports no usage, so its tokens cannot be counted")
    if len(token_times) == 1 and usage["completion_tokens"] > 1:
        raise BenchError("the whole reply came in one chunk, so its tokens cannot be timed")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    return TimedReply(
        sent, token_times[0], token_times[-1], text, usage["prompt_tokens"], cached, usage["completion_tokens"]
    )


def _first_model(address: Address) -> str:
    with _response(address, "models", None, 30) as response:
        body = response.read()
    try:
        return msgspec.json.decode(body)["data"][0]["id"]
    except (ValueError, LookupError, TypeError):
        raise BenchError(f"{address.url}/models lists no model; name one with --model") from None


@contextmanager
def _response(address: Address, route: str, body: bytes | None, timeout: float) -> Iterator[HTTPResponse]:
    url = f"{address.url}/{route}"
    request = Request(url + address.query, body, {"Content-Type": "application/json"})
    for name, value in address.headers.items():
        request.add_unredirected_header(name, value)  # a key is for this server alone
    try:
        with urlopen(request, timeout=timeout) as response:
            yield response
    except HTTPError as refusal:
        text = refusal.read().decode(errors="replace")
        try:
            message = msgspec.json.decode(text)["error"]["message"]
        except (ValueError, LookupError, TypeError):
            message = text[:200]
        raise BenchError(f"{url} answered {refusal.code}: {message}") from None
    except (OSError, HTTPException, ValueError) as error:
        raise BenchError(f"cannot reach {url}: {getattr(error, 'reason', None) or repr(error)}") from None
