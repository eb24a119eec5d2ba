"""What the real clients make of keep-alives and of errors."""

import asyncio

import anthropic
import openai
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

from tests.apis.wire import HI, KEYS
from tests.support.scripted import MODEL
from vlm.errors import EngineError
from vlm.sdk.reply import Reply
from vlm.server import asgi


@pytest.fixture
def streamed(served):
    def responses():
        client = openai.OpenAI(base_url=f"{served.url}/v1", api_key=KEYS[0], max_retries=0)
        with client, client.responses.stream(model=MODEL, input="Hi") as stream:
            return stream.get_final_response().output_text

    def messages():
        client = anthropic.Anthropic(base_url=served.url, api_key=KEYS[0], max_retries=0)
        with client, client.messages.stream(model=MODEL, messages=HI, max_tokens=64) as stream:
            return stream.get_final_text()

    served.script.say("Fine.", "Fine.")
    return responses, messages


def test_keep_alives_before_and_between_events_go_unnoticed(streamed, monkeypatch):
    start, deltas = Reply.start, Reply.deltas

    async def slow_start(self):
        await asyncio.sleep(0.02)
        await start(self)

    async def slow_deltas(self):
        async for delta in deltas(self):
            await asyncio.sleep(0.02)
            yield delta

    monkeypatch.setattr(asgi, "MAX_SILENCE_SECONDS", 0.005)
    monkeypatch.setattr(Reply, "start", slow_start)
    monkeypatch.setattr(Reply, "deltas", slow_deltas)
    assert [ask() for ask in streamed] == ["Fine.", "Fine."]


def test_a_failure_in_a_stream_is_raised(streamed, monkeypatch):
    deltas = Reply.deltas

    async def failing(self):
        async for delta in deltas(self):
            yield delta
            raise EngineError("rank 1 died")

    monkeypatch.setattr(Reply, "deltas", failing)
    for ask, kind in zip(streamed, (openai.APIError, anthropic.APIError), strict=True):
        with pytest.raises(kind, match="rank 1 died"):
            ask()


def test_langchain_knows_an_overflow(served):
    options = {"model": MODEL, "api_key": KEYS[0], "max_retries": 0}
    responses = ChatOpenAI(base_url=f"{served.url}/v1", use_responses_api=True, **options)
    for model in (responses, ChatAnthropic(base_url=served.url, **options)):
        with pytest.raises(ContextOverflowError):
            model.invoke("z" * 4000)
