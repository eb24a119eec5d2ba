"""A parser that crashes or hangs costs its own request, and no other."""

import asyncio
import signal
import threading
import time

import psutil
import pytest
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject, RectangleObject

from tests.support.documents import edited, pdf
from tests.support.photos import noise, user
from vlm import AsyncLLM, RequestError, SamplingParams
from vlm.media.parsers import process

ONE_TOKEN = SamplingParams(max_tokens=1)


def slow_pdf():
    """A small file that fills its page ten million times."""

    def fill(writer):
        inner, drawing = DictionaryObject(), b"0 0 m 612 792 l 0 792 l 612 0 l f\n" * 2000
        for _ in range(2):
            form = DecodedStreamObject()
            form.set_data(drawing)
            form[NameObject("/Subtype")], form[NameObject("/Resources")] = NameObject("/Form"), inner
            form[NameObject("/BBox")] = RectangleObject([0, 0, 612, 792])
            named = DictionaryObject({NameObject("/F"): writer._add_object(form)})
            inner, drawing = DictionaryObject({NameObject("/XObject"): named}), b"/F Do\n" * 70
        (contents := DecodedStreamObject()).set_data(drawing)
        writer.pages[0].replace_contents(contents)
        writer.pages[0][NameObject("/Resources")] = inner

    return edited(pdf(""), fill)


def drawing_parser():
    """The one of this process's parsers that is at work on the slow file."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        idle = {parser.process.pid for parser in list(process._idle)}
        for child in psutil.Process().children():
            if child.pid not in idle and "vlm.media.parsers.main" in child.cmdline() and child.memory_info().rss > 1e8:
                return child
        time.sleep(0.02)
    raise AssertionError("no parser is at work")


def test_a_page_that_takes_too_long_is_refused(tokenizing, monkeypatch):
    tokenize = tokenizing()
    tokenize({"url": pdf("Starts the parser")})
    with monkeypatch.context() as patch, pytest.raises(RequestError, match="reading the PDF takes more than 1 s"):
        patch.setattr(process, "MAX_SECONDS", 1)
        tokenize({"url": slow_pdf()})
    assert len(tokenize({"url": pdf("Next")}).prompt.spans) == 1


def test_a_crash_fails_one_request(tokenizing):
    tokenize = tokenizing()
    threading.Thread(target=lambda: drawing_parser().send_signal(signal.SIGSEGV)).start()
    with pytest.raises(RequestError, match="page 1 of 1: the PDF is corrupt or too complex: its parser crashed"):
        tokenize({"url": slow_pdf()})
    assert len(tokenize({"url": pdf("Next")}).prompt.spans) == 1


def test_an_idle_parser_that_was_killed_fails_nothing(tokenizing):
    tokenize = tokenizing()
    tokenize({"url": pdf("First")})
    for parser in process._idle:
        parser.process.kill()
        parser.process.wait()
    assert len(tokenize({"url": pdf("Next")}).prompt.spans) == 1


@pytest.mark.slow
def test_others_are_answered_meanwhile_and_leaving_ends_the_parser(tiny_pixtral):
    def asking(source):
        return [{"role": "user", "content": [{"type": "image", "image": source}]}]

    async def scenario(llm):
        slow = asyncio.ensure_future(llm.chat(asking(slow_pdf()), ONE_TOKEN))
        parser = await asyncio.to_thread(drawing_parser)
        for messages in (asking(pdf("Quick")), [user(noise(32, 32))]):
            assert (await llm.chat(messages, ONE_TOKEN)).finished
        assert not slow.done()
        slow.cancel()
        while parser.is_running():
            await asyncio.sleep(0.02)

    with AsyncLLM(tiny_pixtral) as llm:
        asyncio.run(asyncio.wait_for(scenario(llm), process.MAX_SECONDS * 0.8))
