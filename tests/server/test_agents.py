"""Public clients finish a tool loop with an image. A tiny model must be made to call, within a bounded schema."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.server.asking import png, question

pytestmark = pytest.mark.slow


class Zoom(BaseModel):
    """Look closer."""

    side: Literal["left", "right"]


class Verdict(BaseModel):
    animal: Literal["cat", "dog"]
    sure: bool


@pytest.mark.parametrize("method", ["create", "stream", "parse"])
def test_the_openai_client(client, method):
    def turn(**fields):
        fields |= {"model": "tiny", "messages": messages, "seed": 1, "max_tokens": 200, "tools": tools}
        if method != "stream":
            return getattr(client.chat.completions, method)(**fields)
        with client.chat.completions.stream(stream_options={"include_usage": True}, **fields) as stream:
            return stream.get_final_completion()

    messages, tools = question("What is this?", png("astronaut")), [openai.pydantic_function_tool(Zoom)]
    (choice,) = turn(tool_choice="required", parallel_tool_calls=False).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "Zoom")
    Zoom.model_validate_json(call.function.arguments)

    (result,) = question("Closer:", png("chelsea"))
    messages += [choice.message, result | {"role": "tool", "tool_call_id": call.id}]
    as_json = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": Verdict.model_json_schema()}}
    reply = turn(tool_choice="none", response_format=as_json if method == "create" else Verdict)
    answer = reply.choices[0].message
    verdict = Verdict.model_validate_json(answer.content)
    assert method == "create" or answer.parsed == verdict
    assert reply.usage.prompt_tokens_details.image_tokens == 64 + 48


@pytest.mark.parametrize("streaming", [False, True])
def test_a_langchain_agent(server, monkeypatch, streaming):
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    from langchain.agents import create_agent
    from langchain.agents.middleware import wrap_model_call
    from langchain_openai import ChatOpenAI

    def zoom(side: Literal["left", "right"]) -> list:
        """Look closer."""
        return question(json.dumps(side), png("chelsea"))[0]["content"]

    @wrap_model_call
    def call_once(request, handler):
        return handler(request.override(tool_choice="zoom" if len(request.messages) == 1 else "none"))

    settings = {"seed": 1, "max_tokens": 96, "max_retries": 0, "streaming": streaming, "stream_usage": True}
    model = ChatOpenAI(base_url=f"{server.url}/v1", api_key="unused", model="tiny", **settings)
    agent = create_agent(model, [zoom], middleware=[call_once])
    _, call, result, answer = agent.invoke({"messages": question("What is this?", png("astronaut"))})["messages"]
    assert (result.status, result.tool_call_id) == ("success", call.tool_calls[0]["id"])
    assert answer.content
    assert not answer.tool_calls
    assert answer.usage_metadata["input_tokens"] > call.usage_metadata["input_tokens"] + 48


A_SET = {
    "type": "object",
    "properties": {"tags": {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2, "uniqueItems": True}},
    "required": ["tags"],
}


@pytest.mark.parametrize("place", ["tool", "response_format"])
def test_only_a_strict_schema_is_refused_for_what_cannot_be_enforced(client, place):
    def ask(**strict):
        if place == "tool":
            named = {"type": "function", "function": {"name": "tag"}}
            tools = [{"type": "function", "function": {"name": n, "parameters": A_SET, **strict}} for n in ("x", "tag")]
            choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
            fields = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
        else:
            schema = {"name": "tags", "schema": A_SET, **strict}
            fields = {"response_format": {"type": "json_schema", "json_schema": schema}}
        messages = [{"role": "user", "content": "Hi"}]
        return client.chat.completions.create(model="tiny", messages=messages, temperature=0, **fields).choices[0]

    text = (message := ask().message).content
    if place == "tool":
        [call] = message.tool_calls
        assert call.function.name == "tag"
        text = call.function.arguments
    assert set(json.loads(text)["tags"]) <= {1, 2}
    with pytest.raises(openai.BadRequestError, match=r"uniqueItems cannot be enforced for the property .*tags"):
        ask(strict=True)
