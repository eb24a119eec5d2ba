import asyncio
import base64
import gc
import io
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

from tests.support.photos import noise, user
from vlm import AsyncLLM, EngineError, RequestError, SamplingParams, VLMError
from vlm.media import loader, sources
from vlm.media.images import LazyImage
from vlm.outputs import Logprob
from vlm.prompt import ChatInput
from vlm.protocol import encoding, responder
from vlm.protocol.chat import ChatRequest, ChatResponder
from vlm.protocol.completions import CompletionRequest, CompletionResponder
from vlm.sdk.serving import ServingLLM
from vlm.server.app import create_app

pytestmark = pytest.mark.slow

SHORT = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
ENDLESS = SamplingParams(max_tokens=2000, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny_pixtral):
    with ServingLLM(tiny_pixtral, max_num_seqs=2) as llm:
        yield llm


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


def data_url(image):
    image.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def client(llm):
    return httpx.AsyncClient(transport=httpx.ASGITransport(create_app(llm, ["tiny"], "tiny")), base_url="http://test")


def post(llm, path, **body):
    return run(client(llm).post(path, json=body))


def test_streams_equal_the_whole_reply(llm):
    request = [user(noise(40, 40), "What is this?")], SamplingParams(n=2, seed=3, max_tokens=40, stop=["e", "ab"])

    async def main():
        whole = await llm.chat(*request, request_id="same")
        deltas = [delta async for delta in llm.chat(*request, request_id="same").deltas()]
        outputs = [output async for output in llm.chat(*request)]
        assert whole.request_id == "same" and outputs[-1].outputs == whole.outputs
        assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
        for choice in whole.outputs:
            own = [delta for delta in deltas if delta.index == choice.index]
            assert "".join(delta.text for delta in own) == choice.text
            assert [id_ for delta in own for id_ in delta.token_ids] == choice.token_ids
            assert [delta.finish_reason for delta in own] == [None] * (len(own) - 1) + [choice.finish_reason]

    run(main())


def test_leaving_cancelling_and_aborting_all_end_a_request(llm):
    async def main():
        left, cancelled, aborted, unstarted = replies = [llm.generate("a", ENDLESS) for _ in range(4)]
        async for _ in left:
            break
        assert len({reply.request_id for reply in replies}) == 4
        with pytest.raises(VLMError, match="has not started"):
            _ = unstarted.output
        await cancelled.start()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(cancelled, 0.01)
        await aborted.start()
        for reply in (aborted, aborted, unstarted):
            reply.abort()
        assert [(await reply).outputs[0].finish_reason for reply in replies] == ["abort"] * 4

        # Both of the engine's places are free again, or the short request would wait for the long one.
        await (long := llm.generate("a", ENDLESS, priority=1)).start()
        await llm.generate("a", SHORT, priority=2)
        assert len(long.output.outputs[0].token_ids) < 1000
        long.abort()

    run(main())


def test_text_does_not_wait_for_images_and_a_bad_one_fails_at_start(llm, monkeypatch):
    release, decode = threading.Event(), LazyImage.decode
    monkeypatch.setattr(LazyImage, "decode", lambda picture: release.wait(60) and decode(picture))

    async def main():
        images = asyncio.gather(*(llm.chat([user(noise(16, 16, seed))], SHORT) for seed in range(20)))
        try:
            assert (await llm.chat([user("hi")], SHORT)).finished and not images.done()
        finally:
            release.set()
        assert all(output.finished for output in await images)
        with pytest.raises(RequestError, match="not an image"):
            await llm.chat([user(b"junk")]).start()

    run(main())


def test_large_images_take_turns_and_a_small_one_waits_for_none(llm, monkeypatch):
    release, order, decode = threading.Event(), [], LazyImage.decode

    def held_decode(image):
        if image.size[0] > 16:
            order.append(image.size[0])
            assert release.wait(60)
        return decode(image)

    monkeypatch.setattr(LazyImage, "decode", held_decode)
    monkeypatch.setattr(loader, "SMALL_PIXELS", 16 * 16)
    monkeypatch.setattr(llm._frontend.threads, "large_images", thread := ThreadPoolExecutor(1))
    monkeypatch.setattr("vlm.sdk.threads.IMAGE_THREADS", 1)

    def ask(width, count):
        images = (data_url(noise(width, 15, seed)) for seed in range(count))
        parts = [{"type": "image_url", "image_url": image} for image in images]
        return llm.chat([{"role": "user", "content": parts}], SHORT)

    async def main():
        large = asyncio.gather(ask(30, 4), ask(31, 4))
        try:
            while not (order and thread._work_queue.qsize()):
                await asyncio.sleep(0.01)
            assert (await ask(16, 1)).finished
        finally:
            release.set()
        await large

    run(main())
    assert len(order) == 8 and order[0] != order[1]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/tokenize", {"prompt": "猫" * 1_400_000}, "4200000 bytes of text, and this route takes 4194304"),
        ("/tokenize", {"messages": [user("a" * 10**6)] * 5}, "messages holds at least 5000000 bytes"),
        ("/v1/chat/completions", {"messages": [user("a" * 10**6)] * 5}, "may have 4194304 bytes of text"),
        ("/v1/completions", {"prompt": ["a" * 10**6] * 17}, "16777216 characters in all"),
        ("/v1/completions", {"prompt": [[1] * 2049] * 1024}, "at most 2097152 items"),
        ("/v1/completions", {"prompt": [[]] * 1025}, "1024 choices"),
        ("/v1/completions", {"prompt": ["a"] * 1024, "logit_bias": dict.fromkeys(range(257), 1)}, "262144 in all"),
        ("/v1/completions", {"prompt": "a", "cache_salt": "a" * 1025}, "at most 1024 characters"),
        ("/v1/completions", {"prompt": "a"} | dict.fromkeys(map(str, range(1024)), 0), "at most 1024 fields"),
        (
            "/v1/completions",
            {"prompt": ["a"] * 8, "n": 128, "logprobs": 20, "max_tokens": 500, "ignore_eos": True},
            "8388608 tokens and logprobs",
        ),
    ],
)
def test_a_request_past_a_limit_is_refused(llm, path, body, cause):
    response = post(llm, path, **body)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_a_whole_reply_is_counted_as_it_grows(llm, monkeypatch):
    body = {"prompt": [5.0, 6.0], "max_tokens": 8, "logprobs": 1, "logit_bias": {50: 100}}
    for limit, extra, status in ((16, {}, 200), (15, {}, 400), (15, {"stream": True}, 200), (16, {"echo": True}, 400)):
        monkeypatch.setattr(responder, "MAX_REPLY_ENTRIES", limit)
        assert post(llm, "/v1/completions", **body, **extra).status_code == status


@pytest.mark.parametrize("prompt", ["a", ["a", "b"]])
def test_a_stream_that_is_not_read_ends_at_a_bound(llm, monkeypatch, prompt):
    monkeypatch.setattr("vlm.sdk.reply.MAX_UNREAD_TOKENS", 50)
    body = {"prompt": prompt, "max_tokens": 2000, "ignore_eos": True, "stream": True}

    async def main():
        chunks = await CompletionResponder(CompletionRequest.parse(body, []), llm, "tiny").stream()
        await anext(chunks)
        await llm.generate("a", SamplingParams(max_tokens=100, ignore_eos=True))
        read = 0
        with pytest.raises(RequestError, match="read too slowly"):
            async for _ in chunks:
                read += 1
        assert read <= 51

    run(main())


def test_a_request_that_finds_no_room_for_its_urls_gets_a_429(llm, monkeypatch):
    async def fetch(self, url, claim):
        self._count(claim, 2)
        return b"ab"

    monkeypatch.setattr(sources.UrlReader, "_fetch", fetch)
    monkeypatch.setattr(sources, "MAX_HELD_BYTES", 3)
    monkeypatch.setattr("vlm.sdk.serving.MAX_URL_WAIT_SECONDS", 0.2)
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": "file:///a.png"}]}]
    with llm._builder.load_images(llm._builder.render(ChatInput(messages))) as held:
        held.fetched.result(10)
        for path in ("/v1/chat/completions", "/tokenize"):
            assert post(llm, path, messages=messages).status_code == 429
    assert "not an image" in post(llm, "/tokenize", messages=messages).text


def test_a_reply_with_many_logprobs_is_written_in_turns_and_never_held_as_objects(llm, monkeypatch):
    fields = {"n": 2, "seed": 1, "max_tokens": 60, "ignore_eos": True}
    request = ChatRequest.parse({"messages": [user("a")], "logprobs": True, "top_logprobs": 20} | fields, [])
    monkeypatch.setattr(encoding, "_TURN_SECONDS", 0)
    alive, encode, turns = [], responder.encode_in_turns, itertools.count()

    async def beside_another_task(value):
        task = asyncio.create_task(encode(value))
        while not task.done():
            await asyncio.sleep(0)
            if next(turns) == 100:
                alive.append(sum(type(each) is Logprob for each in gc.get_objects()))
        return task.result()

    monkeypatch.setattr(responder, "encode_in_turns", beside_another_task)
    gc.collect()
    before = sum(type(each) is Logprob for each in gc.get_objects())
    reply = run(ChatResponder(request, llm, "tiny").whole())
    assert 0 < alive[0] - before <= 42
    expected = run(llm.chat([user("a")], SamplingParams(logprobs=20, **fields)))
    for choice, output in zip(reply["choices"], expected.outputs, strict=True):
        content = choice["logprobs"]["content"]
        scores = [position[id_].logprob for position, id_ in zip(output.logprobs, output.token_ids, strict=True)]
        assert [each["logprob"] for each in content] == pytest.approx(scores, abs=5e-4)
        assert {len(each["top_logprobs"]) for each in content} == {20}


@pytest.mark.parametrize(("words", "max_tokens"), [(4000, None), (1, 4000), (10**6, None)])
def test_langchain_knows_an_overflow(llm, words, max_tokens):
    options = {"base_url": "http://test/v1", "api_key": "none", "http_async_client": client(llm)}
    with pytest.raises(ContextOverflowError, match="This model's maximum context length is 2048"):
        run(ChatOpenAI(model="tiny", max_tokens=max_tokens, **options).ainvoke("word " * words))


def test_health_answers_while_images_are_being_decoded(llm, monkeypatch):
    entered, release, decode = threading.Event(), threading.Event(), LazyImage.decode
    monkeypatch.setattr(LazyImage, "decode", lambda picture: entered.set() or (release.wait(10) and decode(picture)))
    image = {"type": "image_url", "image_url": {"url": data_url(noise(64, 48))}}
    body = {"messages": [{"role": "user", "content": [image]}], "max_tokens": 1}

    async def main():
        transport = httpx.ASGITransport(create_app(llm, ["tiny"], "tiny"))
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as http:
            burst = asyncio.gather(*(http.post("/v1/chat/completions", json=body) for _ in range(10)))
            try:
                assert await asyncio.to_thread(entered.wait, 10)
                assert (await http.get("/health")).status_code == 200 and not burst.done()
            finally:
                release.set()
            assert {response.status_code for response in await burst} == {200}

    run(main())


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/tokenize"])
def test_no_further_image_is_decoded_once_the_client_has_left(llm, held_decoding, path):
    parts = [{"type": "image_url", "image_url": data_url(noise(17, len(path), seed))} for seed in range(3)]
    unsent = [{"type": "http.request", "body": json.dumps({"messages": [{"role": "user", "content": parts}]}).encode()}]

    async def receive():
        if unsent:
            return unsent.pop()
        assert await asyncio.to_thread(held_decoding.entered.wait, 60)
        return {"type": "http.disconnect"}

    async def send(message):
        pytest.fail(f"a client that has left was sent {message}")

    scope = {"type": "http", "method": "POST", "path": path, "headers": [], "query_string": b""}
    run(create_app(llm, ["tiny"], "tiny")(scope, receive, send))
    assert held_decoding.finish() == 1


def test_closing_fails_open_and_later_requests(tiny_llama):
    async def main():
        async with AsyncLLM(tiny_llama) as llm:
            await (reply := llm.generate("a", ENDLESS)).start()
            assert llm.error is None
        for failing in (reply, llm.generate("a")):
            with pytest.raises(EngineError, match="closed"):
                await failing
        assert isinstance(llm.error, EngineError)

    run(main())
