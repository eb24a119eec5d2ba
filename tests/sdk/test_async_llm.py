import asyncio
import base64
import io
import json
import threading

import httpx
import pytest

from tests.support.photos import noise, user
from vlm import AsyncLLM, EngineError, RequestError, SamplingParams, VLMError
from vlm.media.images import LazyImage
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
