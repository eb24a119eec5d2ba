"""Every connection here goes to a loopback server that the test has started."""

import asyncio
import gc
import gzip
import io
import os
import shutil
import ssl
import subprocess
import threading
import time
import tracemalloc
from contextlib import ExitStack

import pytest

from tests.support.photos import noise
from vlm import LLM, AsyncLLM, ConfigError, RequestError, SamplingParams
from vlm.media import fetch, sources
from vlm.prompt import ChatInput
from vlm.sdk.threads import IMAGE_THREADS


def png(seed=0):
    noise(32, 32, seed).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def user(*images):
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": image}} for image in images]}


def redirect(to):
    return lambda handler: handler.answer(status=302, Location=to)


def stall(handler):
    handler.server.released.wait(30)
    handler.answer(png())


def endless(piece, pause):
    def route(handler):
        handler.answer()
        while not handler.server.released.wait(pause):
            handler.wfile.write(piece)

    return route


def refused(tokenize, url, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        tokenize(url)
    assert caught.value.param == "messages[0].content[0].image_url"
    assert "127.0.0.1" not in str(caught.value) and "Errno" not in str(caught.value)


@pytest.fixture(scope="module")
def default(tokenizing):
    return tokenizing()


@pytest.fixture(scope="module")
def listed(tokenizing):
    return tokenizing(allowed_media_domains=["127.0.0.1", "Images.Test"])


def test_by_default_loopback_gets_no_connection_and_no_file_is_read(default, site, tmp_path):
    for host in ("127.0.0.1", "images.test", "[::ffff:127.0.0.1]", "2130706433"):
        refused(default, site.url(png(), host), "public address|valid host")
    assert site.connections == 0
    (path := tmp_path / "a.png").write_bytes(png())
    refused(default, path.as_uri(), "allowed_local_media_path")


def test_the_address_checked_is_the_one_dialled(default, new_site, lookups, monkeypatch):
    site, proxy, checked = new_site(), new_site(), []
    monkeypatch.setattr(fetch, "is_public", lambda address: not checked.append(str(address)))
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.server_port}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "")
    assert default(site.url(png(), "images.test")).prompt == default(png()).prompt
    assert (lookups, checked, proxy.connections) == (["images.test"], ["127.0.0.1"], 0)
    assert site.requests[0].headers["Host"] == f"images.test:{site.server_port}"


def test_each_redirect_is_checked(listed, default, new_site, monkeypatch):
    first, second = new_site(), new_site()
    assert listed(first.url(redirect(first.url(png(), "images.test")))).image_tokens == [4]
    hop = first.url(redirect(second.url(png(), "other.test")))
    refused(listed, hop, "not in allowed_media_domains")
    refused(listed, first.url(redirect("file:///a.png")), "http")
    refused(listed, first.url(redirect("?again")), "redirects more than 5")
    verdicts = iter([True, False])
    monkeypatch.setattr(fetch, "is_public", lambda _: next(verdicts))
    refused(default, hop, "public address")
    assert second.connections == 0


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_certificate_is_checked_against_the_name(tokenizing, new_site, tmp_path, monkeypatch):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=a"
    subprocess.run([*command.split(), "-addext", "subjectAltName=DNS:images.test"], cwd=tmp_path, check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    site, tokenize = new_site(tls), tokenizing(allowed_media_domains=["images.test", "other.test"])
    assert tokenize(site.url(png(), "images.test", "https")).image_tokens == [4]
    refused(tokenize, site.url(png(), "other.test", "https"), "could not be fetched")


def test_time_and_bytes_are_bounded(listed, site, monkeypatch):
    def gzipped(data):
        return site.url(lambda handler: handler.answer(gzip.compress(data), Content_Encoding="gzip"))

    monkeypatch.setattr(fetch, "MAX_IMAGE_BYTES", 100_000)
    assert listed(gzipped(png())).image_tokens == [4]
    refused(listed, gzipped(bytes(5_000_000)), "larger than 100000")
    refused(listed, site.url(endless(bytes(9000), 0)), "larger than 100000")
    refused(listed, site.url(lambda handler: handler.answer(status=404)), "404")
    refused(listed, site.url(lambda handler: handler.answer(png(), Content_Length="9999")), "could not be fetched")
    refused(listed, site.url(lambda handler: handler.wfile.write(b"not HTTP\r\n\r\n")), "could not be fetched")
    refused(listed, site.url(b"<html>"), "not an image")
    with monkeypatch.context() as patch:
        patch.setattr(sources, "MAX_REQUEST_BYTES", len(png()) + 1)
        with pytest.raises(RequestError, match="together"):
            listed(site.url(png()), site.url(png()))
        assert listed(site.url(png())).image_tokens == [4]
    monkeypatch.setattr(sources, "FETCH_SECONDS", 0.2)
    refused(listed, site.url(stall), "within 0.2 s")
    refused(listed, site.url(endless(b"x", 0.02)), "within 0.2 s")


def test_a_request_waits_while_too_many_fetched_bytes_do(listed, site, monkeypatch):
    monkeypatch.setattr(sources, "MAX_HELD_BYTES", len(png()) + 1)
    builder = listed.builder
    first, second = (builder.render(ChatInput([user(site.url(png()))])) for _ in range(2))
    with ExitStack() as holding:
        holding.enter_context(builder.load_images(first)).fetched.result(10)
        with builder.load_images(second) as waiting:
            with pytest.raises(TimeoutError):
                waiting.fetched.result(0.3)
            holding.close()
            assert [each.content for each in waiting.fetched.result(10).values()] == [png()]


def test_a_request_that_waits_for_room_holds_none_of_what_it_had_fetched(listed, site, monkeypatch):
    content = bytes(2**23)
    monkeypatch.setattr(sources, "MAX_HELD_BYTES", 3 * len(content))
    builder = listed.builder
    first, second = (builder.render(ChatInput([user(*(site.url(content) for _ in range(count)))])) for count in (1, 4))
    with builder.load_images(first) as holding, ExitStack() as stack:
        holding.fetched.result(10)
        gc.disable()
        stack.callback(gc.enable)
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        waiting = stack.enter_context(builder.load_images(second))
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            held, peak = tracemalloc.get_traced_memory()
            if held < len(content) / 2 and peak > 2 * len(content):
                break
            time.sleep(0.05)
        assert held < len(content) / 2 and peak > 2 * len(content) and not waiting.fetched.done()


def test_urls_are_fetched_together_and_once_each(listed, site):
    together = threading.Barrier(3, timeout=10)
    urls = [site.url(lambda handler, seed=seed: (together.wait(), handler.answer(png(seed)))) for seed in (10, 11, 12)]
    tokenized = listed(*urls, urls[0])
    assert len(tokenized.fetch_seconds) == len(tokenized.decode_seconds) == len(site.requests) == 3
    known = listed(*map(png, (10, 11, 12, 10)))
    assert known.prompt == tokenized.prompt and not known.fetch_seconds and not known.decode_seconds


def test_new_content_at_one_url_is_a_new_image(listed, site):
    seeds = iter([1, 2])
    url = site.url(lambda handler: handler.answer(png(next(seeds))))
    assert [listed(url).prompt, listed(url).prompt] == [listed(png(1)).prompt, listed(png(2)).prompt]


def test_older_images_are_not_fetched_decoded_or_counted(tokenizing, site):
    options = {"allowed_media_domains": ["127.0.0.1"], "limit_mm_per_prompt": {"image": 2}}
    builder = (tokenize := tokenizing(keep_newest_images=2, **options)).builder
    tokenized = tokenize(site.url(png()), b"junk", png(1), png(2))
    assert [span.tile for span in tokenized.prompt.spans] == [
        span.tile for span in tokenize(png(1), png(2)).prompt.spans
    ]
    assert tokenized.image_tokens == [4, 4] and site.connections == 0
    chat = ChatInput([user(b"1"), {"role": "assistant", "content": "ok"}, user(b"2"), user(b"3")])
    rendered = builder.render(chat)
    assert [image.source for image in rendered.images] == [b"2", b"3"]
    assert rendered.content.count("(image omitted)") == 1
    assert not tokenizing(keep_newest_images=0)(b"junk").prompt.spans


def test_file_urls_stay_in_their_folder(tokenizing, tmp_path):
    (folder := tmp_path / "media" / "inner").mkdir(parents=True)
    for path in (folder / "a b.png", tmp_path / "media-private.png"):
        path.write_bytes(png())
    (tmp_path / "alias").symlink_to(folder.parent)
    (folder / "in").symlink_to("a b.png")
    (folder / "out").symlink_to(tmp_path / "media-private.png")
    (folder / "up").symlink_to(tmp_path)
    (folder / "loop").symlink_to("loop")
    os.mkfifo(folder / "fifo")
    tokenize, base = tokenizing(allowed_local_media_path=tmp_path / "alias"), folder.as_uri()
    for name in ("a%20b.png", "in", "../inner/in", "../../alias/inner/in"):
        assert tokenize(f"{base}/{name}").image_tokens == [4]
    outside = ("out", "up/media-private.png", "../../media-private.png", "%2e%2e/%2e%2e/media-private.png")
    for name in (*outside, "loop", "fifo", "missing", "", ".."):
        refused(tokenize, f"{base}/{name}", "names no readable file")
    refused(tokenize, str(folder / "in"), "never read as a path")
    refused(tokenize, folder / "fifo", "not a regular file")
    assert tokenize(folder / "out").image_tokens == [4]


@pytest.mark.parametrize(
    "options",
    [{"allowed_media_domains": [host]} for host in ("https://a.test", "a.test:80", "*.test", "")]
    + [{"allowed_local_media_path": ""}],
    ids=str,
)
def test_bad_options_are_refused_at_start(tokenizing, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        tokenizing(**options)


def test_llm_fetches_even_inside_an_event_loop(tiny_pixtral, site):
    async def notebook_cell():
        with LLM(tiny_pixtral, allowed_media_domains=["127.0.0.1"]) as llm:
            return llm.chat([[user(site.url(png()))], [user(png())]], SamplingParams(max_tokens=4, temperature=0))

    fetched, given = asyncio.run(notebook_cell())
    assert fetched.outputs == given.outputs and fetched.image_tokens == [4]


@pytest.mark.slow
def test_stalled_hosts_hold_up_nothing_and_leaving_hangs_up(tiny_pixtral, site):
    hung_up, count, short = [], 2 * IMAGE_THREADS + 4, SamplingParams(max_tokens=2)
    url = site.url(lambda handler: hung_up.append(handler.rfile.read()))

    async def until(condition):
        deadline = time.monotonic() + 10
        while not condition():
            assert time.monotonic() < deadline
            await asyncio.sleep(0.01)

    async def main(llm):
        stalled = asyncio.gather(*(llm.chat([user(url)], short) for _ in range(count)))
        await until(lambda: len(site.requests) == count)
        for source in (png(), site.url(png(1))):
            assert (await llm.chat([user(source)], short)).finished and not stalled.done()
        stalled.cancel()
        with pytest.raises(asyncio.CancelledError):
            await stalled
        await until(lambda: len(hung_up) == count)

    with AsyncLLM(tiny_pixtral, allowed_media_domains=["127.0.0.1"]) as llm:
        asyncio.run(main(llm))
