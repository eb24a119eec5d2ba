import asyncio
import json
import logging
import random
import socket
from collections import Counter

import httpx
import pytest

from tests.apis.mutants import builder_of, is_accepted, mutant
from tests.apis.wire import HI, KEYS, LEAST, MESSAGES, PDF, RESPONSES, events_of, valid
from tests.server.test_app import call, scripted_app
from vlm.chat.messages import MAX_MESSAGES, MAX_PARTS
from vlm.errors import ContextOverflowError, EngineError, OverloadedError
from vlm.outputs import Delta
from vlm.server import asgi, body
from vlm.server.middleware import Gate
from vlm.server.options import ServerOptions


def said(*content, role="user"):
    return [*HI, {"role": role, "content": list(content)}]


def source(kind, **source):
    return {"type": kind, "source": source}


BAD_SCHEMA = {"type": "object", "properties": {"a": {"$ref": "#/nowhere"}}}
FUNCTION = {"type": "function", "name": "f"}
USE = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
NO_IMAGE = source("image", type="base64", data="AAAA")
FORMAT = {"type": "json_schema", "schema": BAD_SCHEMA}
BAD_RESPONSES = {
    "input is required": {"input": None},
    "input must not be empty": {"input": []},
    "input[1].content[0].image_url: ": {"input": said({"type": "input_image", "image_url": "data:;base64,AAAA"})},
    "input[1].content[0].file_data: pages": {"input": said({"type": "input_file", "file_data": PDF, "pages": 9})},
    "input[1].content[0].pages must": {"input": said({"type": "input_file", "file_data": PDF, "pages": 0})},
    "input[1].content[0].file_id is not supported": {"input": said({"type": "input_image", "file_id": "f"})},
    "input[1].content[0].type is 'input_audio'": {"input": said({"type": "input_audio"})},
    "input[0].type is 'web_search_call'": {"input": [{"type": "web_search_call"}]},
    "input[0].call_id 'a' matches no": {"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]},
    "input[0].role is required": {"input": [{"content": "Hi"}]},
    "tools[1].type is 'web_search'": {"tools": [FUNCTION, {"type": "web_search"}]},
    "tools[0].type is 'custom'": {"tools": [{"type": "custom", "name": "f"}]},
    "tools[0].name must be printable": {"tools": [FUNCTION | {"name": ""}]},
    "tools[0].parameters: the schema": {"tools": [FUNCTION | {"parameters": BAD_SCHEMA}]},
    "tools[0].defer_loading is not": {"tools": [FUNCTION | {"defer_loading": True}]},
    "tools may hold at most 1024": {"tools": [FUNCTION] * 1025},
    "tool_choice names 'g'": {"tools": [FUNCTION], "tool_choice": FUNCTION | {"name": "g"}},
    "tool_choice.type is 'file_search'": {"tool_choice": {"type": "file_search"}},
    "text.format: the schema": {"text": {"format": FORMAT}},
    "text.verbosity is not": {"text": {"verbosity": "low"}},
    "reasoning.effort is 'much'": {"reasoning": {"effort": "much"}},
    "max_output_tokens must be an integer": {"max_output_tokens": 0},
    "input: This model's maximum context": {"input": "z" * 4000},
    "input may come to at most 8192": {"input": HI * (MAX_MESSAGES + 1)},
    "input may hold at most 32768": {"input": said(*[{"type": "input_text", "text": ""}] * MAX_PARTS)},
    "input may hold at most 8192": {"input": [{}] * (MAX_MESSAGES + MAX_PARTS + 1)},
    "include asks for": {"include": ["message.output_text.logprobs"]},
    "thinking is not supported": {"thinking": {"type": "disabled"}},
    "system is not supported": {"system": "A"},
    "metadata may hold only strings": {"metadata": {"a": 1}},
    "reasoning_effort cannot be used with reasoning.effort": {
        "reasoning": {"effort": "low"},
        "reasoning_effort": "low",
    },
    **{
        f"{name} is not supported": {name: value}
        for name, value in {"background": True, "conversation": "c", "truncation": "auto", "prompt": {}, "n": 2}.items()
    },
}
BAD_MESSAGES = {
    "max_tokens is required": {"max_tokens": None},
    "messages must not be empty": {"messages": []},
    "messages[1].content[1].source.data: ": {"system": "A", "messages": said({"type": "text", "text": "a"}, NO_IMAGE)},
    "messages[2].content[0].content[0].source.data: ": {
        "messages": [
            *said(USE, role="assistant"),
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [NO_IMAGE]}]},
        ]
    },
    "messages[1].content[0].source.type is 'file'": {"messages": said(source("document", type="file", file_id="f"))},
    "messages[1].content[0].citations is not": {
        "messages": said(source("document") | {"citations": {"enabled": True}})
    },
    "messages[1].content[0].type is 'search_result'": {"messages": said({"type": "search_result"})},
    "messages[1].content[0].tool_use_id 'a' matches no": {
        "messages": said({"type": "tool_result", "tool_use_id": "a"})
    },
    "messages[1] has a tool_use block": {"messages": said(USE, role="assistant")},
    "messages[1].clear_at is not": {
        "messages": [*HI, {"role": "system", "content": "A", "clear_at": "next_user_message"}]
    },
    "messages[1].content[0].pages is not": {"messages": said(source("document", type="text", data="A") | {"pages": 1})},
    "system[0].type is 'image'": {"system": [NO_IMAGE]},
    "tools[0].type is 'web_search_20250305'": {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
    "tools[0].input_schema: the schema": {"tools": [{"name": "f", "input_schema": BAD_SCHEMA}]},
    "stop_sequences may hold at most 256": {"stop_sequences": ["a"] * 257},
    "thinking.budget_tokens must be": {"thinking": {"type": "enabled", "budget_tokens": "many"}},
    "output_config.format: the schema": {"output_config": {"format": FORMAT}},
    "output_format cannot be used when": {"output_format": FORMAT, "messages": [*HI, HI[0] | {"role": "assistant"}]},
    "context_management.edits[0].type is 'compact'": {"context_management": {"edits": [{"type": "compact"}]}},
    "reasoning is not supported": {"reasoning": {"effort": "none"}},
    "instructions is not supported": {"instructions": "A"},
    "mcp_servers is not supported": {"mcp_servers": [{}]},
    "prompt is too long: This model's maximum context": {"messages": [{"role": "user", "content": "z" * 4000}]},
    "messages may come to at most 8192": {"system": "A", "messages": HI * MAX_MESSAGES},
}


@pytest.mark.parametrize("start", BAD_RESPONSES)
def test_a_bad_response_request_is_refused_by_its_own_field(wire, start):
    assert (message := wire.refusal(RESPONSES, **BAD_RESPONSES[start])).startswith(start)
    assert "messages[" not in message


@pytest.mark.parametrize("start", BAD_MESSAGES)
def test_a_bad_messages_request_is_refused_by_its_own_field(wire, start):
    assert wire.refusal(MESSAGES, stream=True, **BAD_MESSAGES[start]).startswith(start)


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_any_value_in_any_place_is_rendered_or_refused_by_the_clients_field(checkpoint, path):
    rng, builder = random.Random(0), builder_of(checkpoint)
    outcomes = Counter(is_accepted(builder, path, mutant(path, rng.choice)) for _ in range(500))
    assert min(outcomes[True], outcomes[False]) > 50


def test_the_key_comes_in_either_header_and_is_never_logged(served, caplog):
    def status(**headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return httpx.post(f"{served.url}{MESSAGES}/count_tokens", json={"messages": HI}, headers=headers).status_code

    with caplog.at_level(logging.DEBUG, "vlm"):
        assert status(x_api_key=KEYS[0]) == status(authorization=f"Bearer {KEYS[1]}") == 200
        assert status(x_api_key=KEYS[0], authorization="Bearer wrong-dummy-key") == 200
        assert status() == status(x_api_key="wrong-dummy-key") == status(authorization=f"Basic {KEYS[0]}") == 401
    lines = [str(vars(record)) for record in caplog.records if record.name.startswith("vlm")]
    assert any(f"{MESSAGES}/count_tokens" in line for line in lines)
    assert not any("dummy-key" in line for line in lines)


def test_every_error_of_the_messages_routes_has_its_shape(served, monkeypatch):
    async def stalled():
        yield b"{"
        await asyncio.sleep(60)

    def answer(app, method="POST", path=MESSAGES, **request):
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app, raise_app_exceptions=False), base_url="http://t")
        response = asyncio.run(client.request(method, path, **request or {"json": LEAST[MESSAGES]}))
        return response.status_code, valid("MessagesError", response.json()).error.type

    (closed := Gate()).close()
    assert answer(closed) == (503, "overloaded_error")
    assert answer(scripted_app(options=ServerOptions(api_keys=KEYS))) == (401, "authentication_error")
    assert answer(scripted_app(options=ServerOptions(max_queued_requests=-8))) == (429, "rate_limit_error")
    assert answer(scripted_app(options=ServerOptions(client_timeout=0.01)), content=stalled()) == (408, "timeout_error")
    assert answer(scripted_app([(OverloadedError("full"),)])) == (429, "rate_limit_error")
    assert answer(scripted_app([KeyError()])) == (500, "api_error")
    assert answer(scripted_app(), path=f"{MESSAGES}/batches") == (404, "not_found_error")
    assert answer(scripted_app(), json=LEAST[MESSAGES] | {"model": "other"}) == (404, "not_found_error")
    assert answer(scripted_app(), "GET") == (405, "invalid_request_error")
    assert answer(scripted_app(), content=b"{") == (400, "invalid_request_error")
    monkeypatch.setattr(body, "MAX_BODY_BYTES", 10)
    assert answer(scripted_app()) == (413, "invalid_request_error")
    with socket.create_connection(("127.0.0.1", httpx.URL(served.url).port)) as connection:
        connection.sendall(b"POST /v1/messages?beta=true HTTP/1.1\r\nCookie: ".ljust(2**16 + 1, b"a"))
        head, _, refusal = connection.makefile("rb").read().partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 431")
    valid("MessagesError", json.loads(refusal))


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_a_stream_that_fails_ends_with_an_error_of_its_api(path, monkeypatch):
    def stream(*script):
        events = events_of(path, call("POST", path, script, json=LEAST[path] | {"stream": True}).text)
        if path == RESPONSES:
            assert (events[0]["type"], events.pop()["type"]) == ("response.created", "response.failed")
        return events[-1]["error"]["message"]

    assert stream(Delta(0, "Hel"), EngineError("rank 1 died")) == "the engine has stopped: rank 1 died"
    monkeypatch.setattr(asgi, "MAX_SILENCE_SECONDS", 0.01)
    known_words = "the input exceeds the context window" if path == RESPONSES else "prompt is too long"
    assert stream((0.05, ContextOverflowError("too many", "messages"))).startswith(known_words)
