"""Preparing runs beside other preparing, and beside the engine's steps."""

import asyncio
import io
import tarfile
import threading
import time
from signal import SIGINT, raise_signal

import pytest
from PIL import ExifTags, Image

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


def test_images_that_were_opened_from_one_archive_are_read_in_turn(llm):
    class SlowFile(io.BytesIO):
        def read(self, size=-1):
            time.sleep(0.01)  # between the archive's seek and its read
            return super().read(size)

    files = [png(200 + index) for index in range(4)]
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for index, file in enumerate(files):
            member = tarfile.TarInfo(f"{index}.png")
            member.size = len(file)
            archive.addfile(member, io.BytesIO(file))
    with tarfile.open(fileobj=SlowFile(packed.getvalue())) as archive:
        images = [Image.open(archive.extractfile(member)) for member in archive]
        llm.chat([user(*images)], GREEDY)
    assert [image.tobytes() for image in images] == [Image.open(io.BytesIO(file)).tobytes() for file in files]


def test_one_turned_photo_is_upright_in_all_the_rows_that_share_it(llm, monkeypatch):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    noise(96, 32, 0).save(file := io.BytesIO(), "PNG", exif=exif)
    [upright] = llm.chat([user(file.getvalue())], GREEDY)
    load = Image.Exif.load
    monkeypatch.setattr(Image.Exif, "load", lambda *given: (time.sleep(0.1), load(*given))[1])
    outputs = llm.chat([[user(Image.open(file))]] * 3, GREEDY)
    assert [output.prompt_token_ids for output in outputs] == [upright.prompt_token_ids] * 3


def test_a_file_that_hangs_on_every_page_leaves_parsers_for_another(monkeypatch):
    monkeypatch.setattr("vlm.sdk.threads.IMAGE_THREADS", 16)  # as on a large machine
    threads, hanging, over = Threads(), threading.Event(), threading.Event()

    def request(read_page, pages):
        yield [Job(Work.PARSER, read_page)] * pages

    async def main():
        hang = request(lambda: (hanging.set(), over.wait()), 100)
        hung = asyncio.create_task(threads.run(hang, True, lambda: None))
        try:
            await asyncio.to_thread(hanging.wait)
            await asyncio.wait_for(threads.run(request(lambda: None, 3), True, lambda: None), 10)
            assert not hung.done()
        finally:
            over.set()
        await hung

    asyncio.run(main())
    threads.close()


@pytest.mark.parametrize("ending", [RequestError, KeyboardInterrupt])
def test_a_list_that_ends_while_it_steps_leaves_the_model_usable(llm, monkeypatch, steps, ending):
    chats = [[user(png(300 + index), f"Question {index}")] for index in range(24)]
    [expected] = llm.chat(chats[3], GREEDY)
    steps.clear()
    with monkeypatch.context() as patch, pytest.raises(ending):
        if ending is KeyboardInterrupt:
            step = Engine.step
            patch.setattr(Engine, "step", lambda engine: (len(steps) == 2 and raise_signal(SIGINT), step(engine))[1])
        llm.chat([*chats, [user(png(2)[:-4000])]], SamplingParams(max_tokens=200, ignore_eos=True))
    assert steps
    steps.clear()
    assert llm.chat(chats[3], GREEDY)[0].outputs[0].token_ids == expected.outputs[0].token_ids
    assert {len(rows) for rows in steps} == {1}  # none of the list's rows is left
