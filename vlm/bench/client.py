"""Send one streamed chat request, and time it."""

import time
from dataclasses import dataclass, field
from typing import Any

import httpx
import msgspec

from vlm.errors import ConfigError, VLMError

Messages = list[dict[str, Any]]

# On a CPU, the last of many queued images waits for minutes.
_TIMEOUT = httpx.Timeout(1800, connect=10)


class BenchError(VLMError):
    """A request failed, or its reply cannot be timed."""


@dataclass(frozen=True)
class Server:
    base_url: str
    model: str
    headers: dict[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def connect(cls, url: str, model: str | None = None, api_key: str | None = None) -> "Server":
        """`url` may end in /v1 or not. The default model is the first that the server lists."""
        base_url = _base_url(url)
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        return cls(base_url, model or _first_model(base_url, headers), headers)

    def http_client(self) -> httpx.AsyncClient:
        headers = self.headers | {"Content-Type": "application/json"}
        limits = httpx.Limits(max_connections=None)
        return httpx.AsyncClient(base_url=self.base_url, headers=headers, timeout=_TIMEOUT, limits=limits)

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
    text: str
    prompt_tokens: int
    cached_tokens: int | None
    completion_tokens: int


async def timed_chat(http: httpx.AsyncClient, body: bytes) -> TimedReply:
    sent = time.perf_counter()
    try:
        async with http.stream("POST", "chat/completions", content=body) as response:
            if response.status_code != 200:
                await response.aread()
                raise _refusal(response)
            # Parsing waits for the end, to leave the processor to a server on the same machine.
            lines = [(time.perf_counter(), line) async for line in response.aiter_lines() if line.startswith("data:")]
    except httpx.HTTPError as error:
        raise BenchError(f"the request to {http.base_url} failed: {error!r}") from None
    try:
        return _timed_reply(sent, lines)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise BenchError(f"the reply is not a stream of chat chunks: {error!r}") from None


def _timed_reply(sent: float, lines: list[tuple[float, str]]) -> TimedReply:
    token_times, text, usage, finished = [], "", None, False
    for arrival, line in lines:
        if (data := line.removeprefix("data:").strip()) == "[DONE]":
            break
        chunk = msgspec.json.decode(data)
        if chunk.get("error"):
            raise BenchError(f"the stream ended in an error: {chunk['error']}")
        usage = chunk.get("usage") or usage
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            text += delta.get("content") or ""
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


def _base_url(url: str) -> str:
    try:
        parsed = httpx.URL(url if "://" in url else f"http://{url}")
    except httpx.InvalidURL as error:
        raise ConfigError(f"{url!r} is not a URL: {error}") from None
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        raise ConfigError(f"{url!r} is not a URL such as http://127.0.0.1:8000")
    return str(parsed).rstrip("/").removesuffix("/chat/completions").removesuffix("/v1") + "/v1"


def _first_model(base_url: str, headers: dict[str, str]) -> str:
    try:
        response = httpx.get(f"{base_url}/models", headers=headers, timeout=30)
    except httpx.HTTPError as error:
        raise BenchError(f"cannot reach {base_url}: {error}") from None
    if response.status_code != 200:
        raise _refusal(response)
    try:
        return response.json()["data"][0]["id"]
    except (ValueError, LookupError, TypeError):
        raise BenchError(f"{response.url} lists no model; name one with --model") from None


def _refusal(response: httpx.Response) -> BenchError:
    try:
        message = response.json()["error"]["message"]
    except (ValueError, LookupError, TypeError):
        message = response.text[:200]
    return BenchError(f"{response.url} answered {response.status_code}: {message}")
