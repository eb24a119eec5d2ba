"""Answers a job's rows with any OpenAI-compatible server."""

import asyncio
import json
import logging
import random
import re
import threading
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import cache, partial
from typing import Any

import httpx

from vlm.batch.address import Address
from vlm.batch.data_urls import InlinedRequest
from vlm.batch.rows import CHAT, COMPLETIONS, RESPONSES, Body, Outcome
from vlm.errors import ConfigError, EngineError, RequestError

DEFAULT_CONCURRENCY = 64
LOW_PRIORITY = 100
# Seconds without an answer to any row before the job stops.
OUTAGE_LIMIT = 120.0
OUTAGE_LIMIT_AT_START = 3.0  # the server was never reached, so the URL is probably wrong
OUTAGE_LIMIT_RATE_LIMITED = 900.0
FIRST_DELAY, LONGEST_DELAY = 0.5, 20.0
FAILURES_BEFORE_PROBE = 4

_TIMEOUT = httpx.Timeout(3600, connect=10)  # a long reply at low priority may wait behind all other traffic
_UNREACHABLE = 599  # stands for a status when there was no connection
_BUSY = (429, 503)
_BAD_KEY_OR_MODEL = re.compile(r"api.?key|(invalid|unknown|no such) model|model\b.{0,200}(not exist|not found)", re.I)
_UNKNOWN_FIELD = re.compile(r"unknown|unrecognized|unsupported|not supported|extra", re.I)
_OWNED_BY_VLM = re.compile(r'"owned_by":\s*"vlm"')
_PART = re.compile(r"^messages\[\d+\]\.content\[\d+\]")
_PROBES: dict[str, Body] = {
    CHAT: {"max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]},
    COMPLETIONS: {"max_tokens": 1, "prompt": "Hi"},
    RESPONSES: {"max_output_tokens": 16, "input": "Hi", "store": False},  # OpenAI takes no fewer tokens
}
_tls = cache(httpx.create_ssl_context)  # loading the certificates is slow
_log = logging.getLogger("vlm")


@dataclass(frozen=True)
class _Response:
    outcome: Outcome
    retry_after: float = 0

    @property
    def status(self) -> int:
        return self.outcome.status

    @property
    def transient(self) -> bool:
        return self.status in (408, 429) or self.status >= 500

    @property
    def may_concern_every_row(self) -> bool:
        if self.status in (400, 422):
            return self.outcome.body["error"]["param"] == "model" or bool(_BAD_KEY_OR_MODEL.search(str(self)))
        return self.status in (403, 404, 405, 410)

    def __str__(self) -> str:
        return f"{self.outcome.error}" if self.status == _UNREACHABLE else f"HTTP {self.status}: {self.outcome.error}"


class RemoteBackend:
    def __init__(
        self, url: str, model: str | None = None, api_key: str | None = None, concurrency: int | None = None
    ) -> None:
        if concurrency is not None and (type(concurrency) is not int or concurrency < 1):
            raise ConfigError(f"concurrency must be a whole number of at least 1, not {concurrency!r}")
        address = Address(url, api_key)
        self.url, self._query, self._key, self._headers = address.url, address.query, address.key, address.headers
        self.concurrency = concurrency or DEFAULT_CONCURRENCY
        self._model = model
        self._rejected_fields: set[str] = set()
        self._accepts_priority = False
        self._is_vlm: bool | None = None
        self._asking = threading.Lock()
        self._reached = False
        self._last_answer = 0.0

    def identity(self) -> Mapping[str, Any]:
        """The model's name. The address is left out, so that a job resumes when its server has moved."""
        self._model = self._model or self._discover_model()
        return {"model": self._model}

    @asynccontextmanager
    async def session(self) -> AsyncIterator[None]:
        await asyncio.to_thread(self.identity)
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=self.concurrency)
        headers = self._headers | {"Content-Type": "application/json"}
        async with httpx.AsyncClient(headers=headers, timeout=_TIMEOUT, limits=limits, verify=_tls()) as self._client:
            yield

    async def answer(self, body: Body, endpoint: str = CHAT) -> Outcome:
        """Send a row, and retry transient failures with exponential backoff.

        A row that keeps failing while a probe succeeds gets one more attempt, and then fails alone. If the probe
        fails too, the server is down: the row waits, and the job stops at the outage limit.
        """
        fields = {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
        if endpoint == RESPONSES and fields.get("store") is None:  # or the job would push others' responses out
            fields["store"] = False
        own_priority = fields.pop("priority", None)
        optional: Body = {"priority": own_priority if type(own_priority) is int and own_priority > 0 else LOW_PRIORITY}
        if type(fields.get("seed")) is int:
            optional["seed"] = fields.pop("seed")
        try:
            encoded, draft, own_fields = await asyncio.to_thread(self._prepare, fields)
        except RequestError as error:
            return Outcome.failure(str(error), param=error.param)
        if draft:
            optional["prediction"] = {"type": "content", "content": draft}

        failures, first_failure, server_works = 0, 0.0, False
        while (response := await self._send(endpoint, encoded, optional)).transient:
            if server_works and response.status != _UNREACHABLE:
                return response.outcome
            failures, first_failure = failures + 1, first_failure or time.monotonic()
            overdue = time.monotonic() - max(first_failure, self._last_answer) >= self._outage_limit(response)
            suspect = overdue or (failures >= FAILURES_BEFORE_PROBE and response.status not in _BUSY)
            server_works = suspect and response.status != _UNREACHABLE and not (await self._probe(endpoint)).transient
            if overdue and not server_works:
                raise self._outage_error(response)
            await asyncio.sleep(self._delay(response, failures))
        if response.may_concern_every_row:
            probe = await self._probe(endpoint)
            if probe.transient or probe.may_concern_every_row:
                raise ConfigError(
                    f"{self._url_of(endpoint)} refuses requests for the model {self._model!r} ({response}); "
                    "check the URL, the model's name and the API key"
                )
        self._last_answer = time.monotonic()
        return response.outcome.reworded(partial(_PART.sub, lambda part: own_fields.get(part[0], part[0])))

    def _prepare(self, fields: Body) -> tuple[bytes, str, dict[str, str]]:
        request = InlinedRequest(fields | {"model": self._model}, self._server_is_vlm)
        return _encode(request.body), request.draft(), request.own_fields

    def _server_is_vlm(self) -> bool:
        """Asked once, unless the server is down."""
        with self._asking:
            if self._is_vlm is None:
                with suppress(httpx.RequestError):
                    if (reply := self._get_models()).status_code not in _BUSY:
                        self._is_vlm = _OWNED_BY_VLM.search(reply.text) is not None
            return bool(self._is_vlm)

    def _get_models(self) -> httpx.Response:
        return httpx.get(f"{self.url}/models{self._query}", headers=self._headers, timeout=30, verify=_tls())

    async def _send(self, endpoint: str, encoded: bytes, optional: Mapping[str, Any]) -> _Response:
        """One attempt. Fields that the job added are left out for a server that does not know them."""
        sent = {name: value for name, value in optional.items() if name not in self._rejected_fields}
        left_out: set[str] = set()
        while True:
            extra = "".join(f',"{name}":{json.dumps(value)}' for name, value in sent.items())
            response = await self._post(endpoint, encoded[:-1] + extra.encode() + b"}")
            if response.outcome.ok:
                if "seed" in left_out - self._rejected_fields:
                    _log.warning("%s takes no seed, so sampled replies cannot be repeated", self.url)
                self._rejected_fields |= left_out
                self._accepts_priority |= "priority" in sent
                return response
            complaint, invalid = str(response.outcome.body), response.status in (400, 422)
            # Not every server names the field that it dislikes.
            if "prediction" in sent and invalid and "prediction" in complaint:
                name = "prediction"
            elif "priority" in sent and (
                (invalid and not self._accepts_priority) or (response.status not in _BUSY and "priority" in complaint)
            ):
                name = "priority"
            elif "seed" in sent and invalid and "seed" in complaint and _UNKNOWN_FIELD.search(complaint):
                name = "seed"
            else:
                return response
            del sent[name]
            left_out.add(name)

    async def _probe(self, endpoint: str) -> _Response:
        """Send the smallest request, to tell a fault of one row from a fault of the server or the job."""
        return await self._post(endpoint, _encode({"model": self._model, **_PROBES[endpoint]}))

    async def _post(self, endpoint: str, content: bytes) -> _Response:
        try:
            reply = await self._client.post(self._url_of(endpoint) + self._query, content=content)
        except httpx.RequestError as error:
            return self._connection_failure(error)
        return self._read(reply, "output" if endpoint == RESPONSES else "choices")

    def _discover_model(self) -> str:
        started, failures = time.monotonic(), 0
        while True:
            try:
                response = self._read(self._get_models(), "data")
            except httpx.RequestError as error:
                response = self._connection_failure(error)
            if not response.transient:
                break
            if time.monotonic() - started >= min(OUTAGE_LIMIT, self._outage_limit(response)):
                raise self._outage_error(response)
            time.sleep(self._delay(response, failures := failures + 1))
        if not response.outcome.ok:
            raise ConfigError(f"{self.url}/models lists no models ({response}); check the URL, or name the model")
        cards = [card for card in response.outcome.body["data"] if isinstance(card, dict) and card.get("id")]
        # Several names with one root are aliases of one model.
        if len({str(card.get("root") or card["id"]) for card in cards}) != 1:
            names = ", ".join(str(card["id"]) for card in cards[:20]) or "none"
            raise ConfigError(f"name the model to use: {self.url} has {len(cards)} ({names})")
        return str(cards[0]["id"])

    def _read(self, reply: httpx.Response, expected: str) -> _Response:
        """Parse a reply that should hold the list `expected`. Raises for a fault of the whole job."""
        self._reached = True
        status, body = reply.status_code, None
        with suppress(ValueError, RecursionError):
            body = reply.json()
        if status == 200 and isinstance(body, dict) and isinstance(body.get(expected), list):
            if expected == "choices" and (fault := _failure_in_choices(body["choices"])):
                return _Response(Outcome.failure(fault, 502))
            if expected == "output" and (fault := _failure_of_response(body)):
                return _Response(Outcome.failure(self._hide_key(fault), 502))
            return _Response(Outcome(200, body))
        if status == 401:  # the server's own words may quote a part of the key
            fault = "refused the API key" if self._key else "needs an API key"
            raise ConfigError(f"{self.url} {fault}; set VLLM_API_KEY or OPENAI_API_KEY, or pass the key")
        if 300 <= status < 400:
            target = self._hide_key(reply.headers.get("Location", "").partition("?")[0])
            raise ConfigError(f"{self.url} redirects to {target or 'another address'}; give the final URL")
        error = body.get("error", body) if isinstance(body, dict) else None
        details = error if isinstance(error, dict) else {"message": error}
        message = self._hide_key(str(details.get("message") or reply.text.strip() or reply.reason_phrase))[:2000]
        if status == 402 or details.get("code") == "insufficient_quota":
            raise EngineError(f"{self.url} says that the account is out of credit: {message}")
        if status < 300:
            if not self._last_answer and not (isinstance(body, dict) and "error" in body):
                raise ConfigError(f"{self.url} does not answer as an OpenAI-compatible server: {message[:200]}")
            status, message = 502, f"the reply has no {expected}: {message}"
        outcome = Outcome.failure(message, status)
        for name in ("type", "param", "code"):
            if isinstance(value := details.get(name), str | int):
                outcome.body["error"][name] = self._hide_key(value) if isinstance(value, str) else value
        return _Response(outcome, _retry_after(reply.headers.get("Retry-After", "")))

    def _connection_failure(self, error: httpx.RequestError) -> _Response:
        cause = self._hide_key(str(error)) or type(error).__name__
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError):
            return _Response(Outcome.failure(f"cannot connect: {cause}", _UNREACHABLE))
        return _Response(Outcome.failure(f"the connection was lost: {cause}", 502))

    def _outage_limit(self, response: _Response) -> float:
        if response.status == _UNREACHABLE and not self._reached:
            return OUTAGE_LIMIT_AT_START
        return OUTAGE_LIMIT_RATE_LIMITED if response.status == 429 else OUTAGE_LIMIT

    def _delay(self, response: _Response, failures: int) -> float:
        """Retry-After plus the backoff, with jitter so that rows that failed together do not retry together."""
        back_off = min(LONGEST_DELAY, FIRST_DELAY * 2 ** min(failures - 1, 16)) * random.uniform(0.5, 1)
        return min(response.retry_after, self._outage_limit(response)) + back_off

    def _outage_error(self, response: _Response) -> EngineError:
        return EngineError(f"the server at {self.url} is not answering ({response})")

    def _url_of(self, endpoint: str) -> str:
        return self.url + endpoint.removeprefix("/v1")

    def _hide_key(self, text: str) -> str:
        return re.sub(rf"(?<![^\W_]){re.escape(self._key)}(?![^\W_])", "***", text) if self._key else text


def _failure_in_choices(choices: list[Any]) -> str | None:
    """Why a reply with status 200 is a failure, or None. Stored as an answer, it would never be retried."""
    if not choices or not all(isinstance(choice, dict) for choice in choices):
        return "the reply has no choices"
    if any(choice.get("finish_reason") in ("abort", "error") for choice in choices):
        return "the server broke off the reply"
    return None


def _failure_of_response(response: Body) -> str | None:
    """The same for the Responses API, where a background response is not yet an answer either."""
    if response.get("status") in (None, "completed", "incomplete"):
        return None
    cause = error.get("message") if isinstance(error := response.get("error"), dict) else None
    return f"the response is {response['status']}: {cause or 'it holds no answer'}"[:2000]


def _retry_after(header: str) -> float:
    """Seconds, from a number or a date."""
    with suppress(ValueError):
        return max(0, float(header))
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(header).timestamp() - time.time())
    return 0


def _encode(body: Body) -> bytes:
    try:
        return json.dumps(body, separators=(",", ":"), allow_nan=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"the request cannot be sent as JSON: {error}") from None
