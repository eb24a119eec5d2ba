"""Preparing runs beside other preparing, and beside the engine's steps."""

import asyncio
import io
import threading
import time

import pytest
from PIL import Image

from tests.support.photos import noise, user
from vlm import LLM, RequestError, SamplingParams
from vlm.engine.core import Engine
from vlm.media.images import LazyImage
from vlm.media.steps import Job, Work
from vlm.sdk.threads import IMAGE_THREADS, Threads

GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
NO_CACHES = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0, "mm_encoder_cache_gb": 0}


def png(seed):
    noise(64, 64, seed).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def before_decoding(monkeypatch, hook):
    decode = LazyImage.decode
    monkeypatch.setattr(LazyImage, "decode", lambda image: (hook(image), decode(image))[1])


@pytest.fixture(scope="module")
def llm(tiny_pixtral):
    with LLM(tiny_pixtral, max_num_batched_tokens=64, speculation=False) as llm:
        yield llm


@pytest.fixture
def steps(monkeypatch):
    """The rows of each step, as counts of tokens."""
    counts, masks = [], Engine._masks_and_bans
    monkeypatch.setattr(
        Engine, "_masks_and_bans", lambda *given: (counts.append(given[1].plan.counts), masks(*given))[1]
    )
    return counts


@pytest.mark.parametrize("source", [png, lambda seed: Image.open(io.BytesIO(png(seed)))], ids=["bytes", "pil"])
def test_a_requests_images_are_decoded_side_by_side_and_equal_ones_once(llm, monkeypatch, source):
    first, second = (source(seed + 100 * (source is png)) for seed in range(2))
    both, decoded = threading.Barrier(2, timeout=20), []

    def meet(image):
        if image not in decoded:
            decoded.append(image)
            both.wait()

    before_decoding(monkeypatch, meet)
    llm.chat([user(first, first, second, first)], GREEDY)
    assert len(decoded) == 2


def test_the_error_is_the_first_bad_images_whichever_fails_first(llm, monkeypatch):
    before_decoding(monkeypatch, lambda image: time.sleep(0.2 * ("content[0]" in image._param)))
    with pytest.raises(RequestError, match=r"content\[0\].*truncated"):
        llm.chat([user(png(2)[:-4000], png(3)[:-4000])], GREEDY)


def test_a_request_with_many_images_takes_turns_with_another():
    threads, done, queued = Threads(), [], threading.Event()

    def decode(name):
        queued.set()
        time.sleep(0.01)
        done.append(name)

    def request(name, images):
        yield [Job(Work.LIGHT, lambda: decode(name))] * images

    async def main():
        many = asyncio.create_task(threads.run(request("many", 30 * IMAGE_THREADS), True, lambda: None))
        await asyncio.to_thread(queued.wait)
        await threads.run(request("one", 1), True, lambda: None)
        await many

    asyncio.run(main())
    threads.close()
    assert done.index("one") < len(done) / 2


def test_a_list_steps_while_its_later_rows_are_prepared(llm, monkeypatch, steps):
    chats = [[user(png(10 + index), f"Question {index}")] for index in range(24)]
    steps_before = []
    before_decoding(monkeypatch, lambda _: steps_before.append(len(steps)))
    outputs = llm.chat(chats, GREEDY)
    assert steps_before[-1] > 0
    assert max(map(sum, steps)) == 64
    alone = [llm.chat(chat, GREEDY)[0] for chat in chats[::6]]
    assert [each.outputs[0].token_ids for each in outputs[::6]] == [each.outputs[0].token_ids for each in alone]


def test_the_steps_do_not_depend_on_how_long_preparing_takes(tiny_pixtral, monkeypatch, steps):
    chats, delays, runs = [[user(png(index), f"Question {index}")] for index in range(16)], [], []
    before_decoding(monkeypatch, lambda _: time.sleep(delays.pop() if delays else 0))
    with LLM(tiny_pixtral, max_num_batched_tokens=64, speculation=False, **NO_CACHES) as llm:
        for _ in range(2):
            llm.chat(chats, GREEDY)
            runs.append(steps.copy())
            steps.clear()
            delays += [0.1, 0, 0] * 4
    assert runs[0] == runs[1]


def test_prompts_that_are_mostly_cached_still_fill_the_batch(llm, steps):
    prompts = [{"prompt_token_ids": [20] * 160 + [21 + index]} for index in range(60)]
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=6, ignore_eos=True))
    assert max(map(len, steps)) >= 50
