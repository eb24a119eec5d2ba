"""Requests as JSON. Every reply and event is held to the clients' own types and to the OpenAPI document."""

import base64
import io
import json
import re
from functools import cache

import anthropic.types
import httpx
import jsonschema
import openai.types.responses
from anthropic.lib.streaming._messages import accumulate_event
from PIL import Image
from pydantic import TypeAdapter

from tests.support.documents import pdf
from vlm.server.schemas import SCHEMAS, ref

KEYS = ("first-dummy-key", "second-dummy-key")
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
LEAST = {RESPONSES: {"input": "Hi"}, MESSAGES: {"messages": HI, "max_tokens": 512}}
SCHEMA = {"type": "object", "properties": {"side": {"type": "string"}}, "required": ["side"]}
TOOLS = {
    CHAT: [{"type": "function", "function": {"name": "look", "description": "Look.", "parameters": SCHEMA}}],
    RESPONSES: [{"type": "function", "parameters": SCHEMA, "name": "look", "description": "Look."}],
    MESSAGES: [{"name": "look", "input_schema": SCHEMA, "description": "Look."}],
}
PDF = base64.b64encode(pdf("One", "Two", "Three")).decode()

_CLIENT_TYPES = {
    "Response": openai.types.responses.Response,
    "ResponseEvent": openai.types.responses.ResponseStreamEvent,
    "ResponseErrorEvent": openai.types.responses.ResponseErrorEvent,
    "AssistantMessage": anthropic.types.Message,
    "MessageEvent": anthropic.types.RawMessageStreamEvent,
    "MessagesError": anthropic.types.ErrorResponse,
}
_ITEM = (
    r"output_item.added (content_part.added (output_text.delta )*output_text.done content_part.done "
    r"|content_part.added (reasoning_text.delta )+reasoning_text.done content_part.done "
    r"|reasoning_summary_part.added (reasoning_summary_text.delta )+reasoning_summary_text.done "
    r"reasoning_summary_part.done |(function_call_arguments.delta )*function_call_arguments.done )output_item.done "
)
_BLOCK = r"content_block_start (content_block_delta )*content_block_stop "
_ORDER = {
    RESPONSES: rf"created in_progress ({_ITEM})*(completed|incomplete)",
    MESSAGES: rf"message_start ({_BLOCK})*message_delta message_stop",
}


def png(colour):
    Image.new("RGB", (64, 64), colour).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


@cache
def _validators(name):
    document = jsonschema.Draft202012Validator(ref(name) | {"components": {"schemas": SCHEMAS}})
    return document, TypeAdapter(_CLIENT_TYPES[name])


@cache
def _check_document(name, text):
    """Cached, since this is slow and most events recur."""
    _validators(name)[0].validate(json.loads(text))


def valid(name, value):
    """`value` as the client's type. `name` is its schema in the document."""
    text = json.dumps(value)
    _check_document(name, re.sub(r"_[0-9a-f]{32}", "_", text))
    return _validators(name)[1].validate_json(text, strict=True)


def events_of(path, text):
    events = []
    for lines in text.removesuffix("\n\n").split("\n\n"):
        if lines != ": keep-alive":
            name, data = re.fullmatch(r"event: (.*)\ndata: (.*)", lines).groups()
            events.append(event := json.loads(data))
            assert event["type"] == name
            names = ("ResponseEvent", "ResponseErrorEvent") if path == RESPONSES else ("MessageEvent", "MessagesError")
            valid(names[name == "error"], event)
    if path == RESPONSES:
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def joined(path, events):
    """The reply that the events add up to."""
    assert re.fullmatch(_ORDER[path], " ".join(event["type"].removeprefix("response.") for event in events))
    if path == MESSAGES:
        message, buffers = None, {}
        for event in events:
            message = accumulate_event(event=valid("MessageEvent", event), current_snapshot=message, json_bufs=buffers)
        return message.to_dict()
    items, text = [], ""
    for event in events[2:-1]:
        assert event["output_index"] == len(items)
        if event["type"] == "response.output_item.added":
            opened, text = event["item"], ""
        assert event.get("item_id", opened["id"]) == opened["id"]
        text += event.get("delta", "")
        assert event.get("part", event).get("text", event.get("arguments", text)) == text
        if event["type"] == "response.output_item.done":
            items.append(item := event["item"])
            assert (item["id"], opened["status"]) == (opened["id"], "in_progress")
            assert (
                item["arguments"] if "arguments" in item else (item["content"] or item["summary"])[0]["text"]
            ) == text
    assert events[-1]["response"]["output"] == items
    assert events[-1]["type"] == f"response.{events[-1]['response']['status']}"
    return events[-1]["response"]


class Wire(httpx.Client):
    def __init__(self, served):
        super().__init__(base_url=served.url, headers={"x-api-key": KEYS[0]}, timeout=120, trust_env=False)
        self.script = served.script

    def ask(self, path, reply="Fine.", **fields):
        """The answer when the model writes `reply`."""
        self.script.say(reply)
        return self.answer(path, **fields)

    def answer(self, path, **fields):
        """A stream is joined."""
        response = self.post(path, json=LEAST.get(path, {}) | fields)
        assert response.status_code == 200, response.text
        if fields.get("stream"):
            return joined(path, events_of(path, response.text))
        if path != CHAT:
            valid("Response" if path == RESPONSES else "AssistantMessage", response.json())
        return response.json()

    def prompt(self, path, **fields):
        """What the engine is given."""
        self.ask(path, **fields)
        return self.script.prompts[0]

    def refusal(self, path, status=400, **fields):
        """The error's message. The engine must not have seen the request."""
        self.script.say()
        response = self.post(path, json=LEAST[path] | fields)
        assert (response.status_code, self.script.requests) == (status, []), response.text
        if path == MESSAGES:
            return valid("MessagesError", response.json()).error.message
        error = response.json()["error"]
        param, message = error["param"], error["message"]
        return message if message.startswith(param) else f"{param}: {message}"
