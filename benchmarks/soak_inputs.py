"""The soak's unusual requests: those that could cost other clients, and those that only some clients send."""

import asyncio
import json
import random
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import cache
from typing import Any

import httpx

from benchmarks.isolation_rows import CHAT, MESSAGES, RESPONSES, chat, data_urls, flat_image

Json = dict[str, Any]
Sender = Callable[[httpx.AsyncClient, random.Random], Awaitable[None]]

H2C = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABkAARAAAAA"}
LOOK_AROUND = {"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z]+$"}
UNIQUE = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}


def tool(name: str = "f", strict: bool = False, **properties: Json) -> Json:
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


def calling(*tools: Json, **fields: Any) -> bytes:
    return chat(**{"tools": tools, "tool_choice": "required", "max_tokens": 24} | fields)


def replayed(arguments: str) -> bytes:
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "Done"}]
    return chat(messages=[{"role": "user", "content": "Hi"}, *turns], tools=[tool()])


def answered(status: int, *bodies: bytes, path: str = CHAT, headers: dict[str, str] | None = None) -> Sender:
    async def send(http: httpx.AsyncClient, rng: random.Random) -> None:
        reply = await http.post(path, content=rng.choice(bodies), headers=headers)
        assert reply.status_code == status, f"status {reply.status_code}, not {status}: {reply.text[:200]}"
        assert 'data: {"error"' not in reply.text and "event: error" not in reply.text, "an error in the stream"

    return send


def abandoned(body: bytes, missing: int = 0, path: str = CHAT) -> Sender:
    """Sends the body but for its last bytes, reads nothing, and hangs up."""

    async def send(http: httpx.AsyncClient, rng: random.Random) -> None:
        _, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
        with closing(writer):
            head = f"POST {path} HTTP/1.1\r\nHost: soak\r\nContent-Length: {len(body)}\r\n\r\n"
            writer.write(head.encode() + body[: len(body) - missing])
            await asyncio.sleep(rng.choice([0.02, 0.2, 1]))

    return send


async def stored_turns(http: httpx.AsyncClient, rng: random.Random) -> None:
    """A turn with an image, and one that goes on from it."""
    image = {"type": "input_image", "image_url": data_urls(flat_image((32, 32)))[0]}
    first = await http.post(RESPONSES, json={"input": [{"role": "user", "content": [image]}], "max_output_tokens": 4})
    assert first.status_code == 200, f"status {first.status_code}: {first.text[:200]}"
    second = response(previous_response_id=first.json()["id"], stream=rng.random() < 0.5)
    await answered(200, second, path=RESPONSES)(http, rng)


def response(**fields: Any) -> bytes:
    return json.dumps({"input": "Hi", "max_output_tokens": 4} | fields).encode()


@cache
def unusual_requests() -> dict[str, Sender]:
    """By name. Each is a small form of a row of `benchmarks.isolation`, or a spelling that clients use."""
    plain = {name: {"type": "string"} for name in "abcd"}
    many_tools = [tool(f"f{index}", **plain) for index in range(300)]
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "f"}}]}
    scored = {"logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    return {
        "long text": answered(400, chat(messages=[{"role": "user", "content": "The quick brown fox. " * 20_000}])),
        "tokenize": answered(200, json.dumps({"prompt": "The quick brown fox. " * 500}).encode(), path="/tokenize"),
        "many stop ids": answered(400, chat(stop_token_ids=[7] * 100_000)),
        "empty lists": answered(200, chat(ignored=[[]] * 10_000)),
        "many logprobs": answered(200, chat(n=16, max_tokens=8, **scored)),
        "large image": answered(200, *(chat(url) for url in data_urls(flat_image((1200, 900), "RGBA"), 50))),
        "priority": answered(200, chat(priority=-5, max_tokens=8), chat(priority=5, max_tokens=8)),
        "abandoned images": abandoned(chat(*data_urls(flat_image((1600, 400)), 20))),
        "stalled upload": abandoned(chat(), missing=10),
        "unread stream": abandoned(chat(n=4, max_tokens=100, stream=True, **scored)),
        "stored turns": stored_turns,
        "expired response": answered(404, response(previous_response_id="resp_0"), path=RESPONSES),
        "unread response": abandoned(response(max_output_tokens=300, ignore_eos=True, stream=True), path=RESPONSES),
        "messages": answered(200, chat(max_tokens=4), chat(max_tokens=4, stream=True), path=MESSAGES),
        "abandoned message": abandoned(chat(max_tokens=300, ignore_eos=True), path=MESSAGES),
        "h2c": answered(200, chat(), chat(stream=True), headers=H2C),
        "request id": answered(200, chat(), headers={"X-Request-Id": "the same for all"}),
        "loose tool": answered(200, calling(tool(email=LOOK_AROUND)), calling(tool(ids=UNIQUE), stream=True)),
        "strict tool": answered(400, calling(tool(strict=True, email=LOOK_AROUND))),
        "tools over the context": answered(400, calling(*many_tools)),
        "optional properties": answered(200, chat(structured_outputs={"json": optional_properties(510)}, max_tokens=8)),
        "empty arguments": answered(200, *map(replayed, ["", " ", "null", "{}"])),
        "spellings": answered(
            200,
            chat(stream_options={"include_usage": True}),
            chat(max_tokens=3.0),
            chat(response_format={"type": "json_schema", "json_schema": {"name": "any"}}),
            chat(response_format={"type": "json_object"}, stop=["\n\n"]),
            calling(tool(), tool("g"), tool_choice={"type": "allowed_tools", "allowed_tools": allowed}),
        ),
    }


def optional_properties(count: int) -> Json:
    return {"type": "object", "properties": {f"p{index}": {"type": "boolean"} for index in range(count)}}
