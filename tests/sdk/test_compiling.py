"""Compiling a request's tools and schemas holds up no other kind of request, and ends with the request."""

import asyncio
import threading
import time
import uuid
from types import SimpleNamespace

import pytest

from tests.support.photos import noise, user
from vlm import LLM, AsyncLLM, EngineError, RequestError, SamplingParams, StructuredOutputsParams
from vlm.chat.grammar import check
from vlm.prompt import ChatInput
from vlm.sdk.serving import ServingLLM

pytestmark = pytest.mark.slow

HI = [user("hi")]
SHORT = SamplingParams(max_tokens=2)
BAD_TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "string"}}}]


@pytest.fixture(scope="module")
def llm(tiny_pixtral):
    with ServingLLM(tiny_pixtral) as llm:
        yield llm


@pytest.fixture
def held(monkeypatch):
    """Holds every compilation. `finish` lets them go, and counts those that were begun."""
    entered, release, begun = threading.Event(), threading.Event(), []

    def held_compile(grammar, *_):
        begun.append(grammar)
        entered.set()
        assert release.wait(60)
        return "", 0.0

    def finish():
        release.set()
        time.sleep(0.3)
        return len(begun)

    monkeypatch.setattr(check, "_compile", held_compile)
    yield SimpleNamespace(entered=entered, finish=finish)
    finish()


def new_schema():
    return {"type": "object", "properties": {uuid.uuid4().hex: {"type": "boolean"}}}


def new_tools():
    return [{"type": "function", "function": {"name": name, "parameters": new_schema()}} for name in "abc"]


def with_schema(llm, *parts):
    params = SamplingParams(max_tokens=2, structured_outputs=StructuredOutputsParams(json=new_schema()))
    return llm.chat([user("hi", *parts)], params).start()


ASKS = {
    "tools": lambda llm: llm.chat(HI, SHORT, tools=new_tools()).start(),
    "counted tools": lambda llm: llm.tokenize(ChatInput(HI, tools=new_tools())),
    "schema": with_schema,
    "schema and image": lambda llm: with_schema(llm, noise(16, 16)),
}


@pytest.mark.parametrize("kind", ASKS)
def test_other_requests_do_not_wait(llm, held, kind):
    async def main():
        compiling = [asyncio.create_task(ASKS[kind](llm)) for _ in range(10)]
        assert await asyncio.to_thread(held.entered.wait, 60)
        await asyncio.sleep(0.2)
        others = llm.chat(HI, SHORT), llm.chat([user(noise(16, 16, 1))], SHORT), llm.tokenize(ChatInput(HI))
        await asyncio.wait_for(asyncio.gather(*others), 15)
        assert not any(task.done() for task in compiling)

    asyncio.run(main())


@pytest.mark.parametrize("kind", ["tools", "counted tools"])
def test_cancelling_stops_it(llm, held, kind):
    async def main():
        task = asyncio.create_task(ASKS[kind](llm))
        assert await asyncio.to_thread(held.entered.wait, 60)
        task.cancel()

    asyncio.run(main())
    assert held.finish() == 1


@pytest.mark.parametrize("kind", [AsyncLLM, LLM])
def test_closing_stops_it(tiny_llama, held, kind):
    async def main():
        with kind(tiny_llama) as llm:
            asked = asyncio.to_thread(llm.chat, HI, SHORT, tools=new_tools()) if kind is LLM else ASKS["tools"](llm)
            task = asyncio.create_task(asked)
            assert await asyncio.to_thread(held.entered.wait, 60)
        assert held.finish() == 1
        with pytest.raises(EngineError, match="closed"):
            await task

    asyncio.run(main())


def test_a_bad_tool_is_refused_at_the_start_and_when_counted(llm):
    for asked in (llm.chat(HI, tools=BAD_TOOLS).start(), llm.tokenize(ChatInput(HI, tools=BAD_TOOLS))):
        with pytest.raises(RequestError, match="schema of tool 'f'"):
            asyncio.run(asked)
