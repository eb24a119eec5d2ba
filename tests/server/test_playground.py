"""The playground in Chromium, against a real server."""

import base64
import io
import json
import re
import shutil

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from tokenizers import Tokenizer

from tests.support.documents import heic, pdf, tiff
from tests.support.scripted import MODEL, scripted_server, think
from tests.support.server import running_server
from tests.support.videos import save_video
from vlm.server.body import MAX_BODY_BYTES

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
KEY = "open-sesame"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
CHAT = "**/v1/chat/completions"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")]
both_widths = pytest.mark.parametrize("width", [1280, 390])
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def server(tiny_pixtral):
    flags = f"--served-model-name tiny --api-key {KEY} --limit-mm-per-prompt image=2 --max-model-len 2K"
    with running_server(tiny_pixtral, *flags.split()) as server:
        yield server


@pytest.fixture(scope="module")
def tab():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        yield browser.new_page(permissions=["clipboard-read", "clipboard-write"])


@pytest.fixture
def width():
    return 1280


@pytest.fixture
def page(server, tab, width):
    """Signed in. Any script error, breach of the policy or request to another origin fails the test."""
    urls, errors, console = [], [], []
    listeners = {
        "request": lambda request: urls.append(request.url),
        "pageerror": lambda error: errors.append(error),
        "console": lambda message: console.append(message.text),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": width, "height": 720})
    tab.goto(server.url)
    sign_in(tab)
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    tab.unroute_all()
    assert tab.evaluate("document.documentElement.scrollWidth") <= width
    assert not errors
    assert not [line for line in console if "Content Security Policy" in line]
    assert urls and all(url.startswith((f"{server.url}/", "data:")) for url in urls)


def sign_in(page):
    page.fill("#key", KEY)
    page.press("#key", "Enter")
    expect(page.locator("#model")).to_have_text("tiny")
    # A phone's settings are folded away.
    page.evaluate("() => { temperature.value = 0; limit.value = 8; }")


def png():
    encoded = io.BytesIO()
    Image.new("RGB", (48, 32), "teal").save(encoded, "PNG")
    return encoded.getvalue()


def give(page, event, name, media_type="image/png", data=None, text=""):
    """Drops or pastes a file."""
    script = """([event, name, type, data, text]) => {
        const transfer = new DataTransfer();
        transfer.setData("text/plain", text);
        transfer.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name, {type}));
        const Kind = event === "drop" ? DragEvent : ClipboardEvent;
        const init = {dataTransfer: transfer, clipboardData: transfer, bubbles: true};
        document.getElementById("prompt").dispatchEvent(new Kind(event, init));
    }"""
    page.evaluate(script, [event, name, media_type, base64.b64encode(data or png()).decode(), text])


def enter(page, text, field="#prompt"):
    page.fill(field, text)
    page.press(field, "Enter")


def turn(page, text, field="#prompt"):
    """The body that was sent, and the figures shown for the reply."""
    stats = page.locator(".stats")
    stats = stats.nth(stats.count())
    with page.expect_request(CHAT) as sent:
        enter(page, text, field)
    expect(stats).to_be_visible()
    figures = zip(stats.locator("dt").all_inner_texts(), stats.locator("dd").all_inner_texts(), strict=True)
    return sent.value.post_data_json, dict(figures)


def hold_replies(page):
    """Chat requests stay in the page, as `sent`, and their replies hold only what the test passes to `say`."""
    page.evaluate("""() => {
        window.sent = [];
        window.fetch = async (url, {body, signal}) => new Response(new ReadableStream({start(stream) {
            sent.push(JSON.parse(body));
            signal.onabort = () => stream.error(signal.reason);
            const write = (text) => stream.enqueue(new TextEncoder().encode(text + "\\n\\n"));
            write(": keep-alive");
            window.say = (content) => write("data: " + JSON.stringify({choices: [{delta: {content}}]}));
        }}));
    }""")


def hold_files(page):
    """No file is read until the test calls its entry in `reads`, with true to make it fail."""
    page.evaluate("""() => {
        window.reads = {};
        const read = FileReader.prototype.readAsDataURL;
        FileReader.prototype.readAsDataURL = function (file) {
            reads[file.name] = (fails) => new Promise((resolve) => {
                this.onloadend = () => setTimeout(resolve);
                if (!fails) return read.call(this, file);
                Object.defineProperty(this, "error", {value: new Error("it has gone.")});
                for (const type of ["error", "loadend"]) this.dispatchEvent(new Event(type));
            });
        };
    }""")


def pixels_below(page):
    """How far the chat is from its end, once the page has been drawn."""
    return page.evaluate("""async () => {
        for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame);
        return chat.scrollHeight - chat.scrollTop - chat.clientHeight;
    }""")


def roles(body):
    return [message["role"] for message in body["messages"]]


def only(**properties):
    """A schema with one valid value."""
    constants = {name: {"const": value} for name, value in properties.items()}
    return {"type": "object", "properties": constants, "required": list(constants), "additionalProperties": False}


def test_dropped_pasted_and_picked_images_over_two_turns(page, server):
    give(page, "drop", MARKUP)
    give(page, "paste", "pasted.png")
    page.set_input_files("#files", {"name": "picked.png", "mimeType": "image/png", "buffer": png()})
    page.get_by_label("Remove picked.png").click()
    give(page, "drop", MARKUP, "text/plain")
    expect(page.locator("#error")).to_have_text(f"Cannot add {MARKUP}: it is not an image, a PDF or a video.")
    page.fill("#system", "Be brief.")

    body, first = turn(page, "What are these?")
    assert [part["type"] for part in body["messages"][1]["content"]] == ["image_url", "image_url", "text"]
    expect(page.get_by_alt_text(MARKUP)).to_be_visible()
    whole = httpx.post(
        f"{server.url}/v1/chat/completions",
        json=body | {"stream": False, "stream_options": None},
        headers={"Authorization": f"Bearer {KEY}"},
        timeout=60,
    ).json()
    assert page.text_content(".content") == whole["choices"][0]["message"]["content"].lstrip()
    assert int(first["Prompt tokens"]) == whole["usage"]["prompt_tokens"]
    assert int(first["Image"]) == whole["usage"]["prompt_tokens_details"]["image_tokens"] > 0
    assert (first["Output"], first["Finish"]) == ("8", "length")
    assert re.fullmatch(r"\d+ ms", first["First token"])

    body, second = turn(page, "And?")
    assert roles(body) == ["system", "user", "assistant", "user"]
    assert int(second["Cached"]) > 0


def test_files_that_a_browser_cannot_draw_are_sent_as_they_are(page):
    picture = Image.new("RGB", (64, 48), "teal")
    report, scan, photo = pdf("one", "two", "three"), tiff(picture, picture), heic(picture)
    give(page, "drop", f"{MARKUP}.pdf", "application/pdf", report)
    give(page, "paste", "IMG_1.HEIC", "", photo)
    page.get_by_label(f"Pages of {MARKUP}.pdf").fill("2")
    body, figures = turn(page, "Read these")
    sent = [part["image_url"] for part in body["messages"][0]["content"][:2]]
    assert [(base64.b64decode(each["url"].split(",")[1]), each.get("pages")) for each in sent] == [
        (report, "2"),
        (photo, None),
    ]
    assert int(figures["Image"]) > 0
    expect(page.locator(".user .chip")).to_have_text([f"PDF{MARKUP}.pdfPages 2", "HEICIMG_1.HEIC"])
    expect(page.locator("#chat img")).to_have_count(0)

    page.click("#new-chat")
    page.set_input_files("#files", {"name": "fax.tif", "mimeType": "image/tiff", "buffer": scan})
    assert turn(page, "And this")[1]["Image"] == str(2 * (64 // 16) * (48 // 16))


@both_widths
def test_refused_documents_and_videos_are_named(page, tmp_path):
    def refused(name, message):
        enter(page, "Read it")
        expect(page.locator("#error")).to_contain_text(f"Error 400: {name}{message}")
        expect(page.locator(".thumbnail", has_text="Refused")).to_contain_text(name)

    name = "a long name " * 10 + ".pdf"
    give(page, "drop", name, "application/pdf", pdf("one", "two", "three"))
    refused(name, ": too many images: 3 pages")
    page.get_by_label(f"Pages of {name}").fill("last")
    refused(name, ", pages must be page numbers")
    page.get_by_label(f"Remove {name}").click()

    give(page, "drop", "clip.mov", "video/quicktime", save_video(tmp_path / "clip.mov", frames=2).read_bytes())
    enter(page, "Watch it")
    expect(page.locator("#error")).to_contain_text("this model takes no videos")
    expect(page.locator(".thumbnail .chip")).to_have_text("Videoclip.mov")


def test_a_file_that_no_request_can_hold_is_not_read(page, tmp_path):
    with (path := tmp_path / "film.mp4").open("wb") as file:
        file.truncate(MAX_BODY_BYTES * 3 // 4)
    page.set_input_files("#files", path)
    expect(page.locator("#error")).to_have_text(
        f"Cannot add film.mp4: a file must be under {path.stat().st_size >> 20} MiB."
    )
    expect(page.locator(".thumbnail")).to_have_count(0)


def test_special_tokens_show_as_text_when_kept(page, tiny_pixtral):
    """As markup, `<s>` would strike through and show nothing."""
    bias = {"logit_bias": {Tokenizer.from_file(f"{tiny_pixtral}/tokenizer.json").token_to_id("<s>"): 100}}
    page.route(CHAT, lambda route: route.continue_(post_data=route.request.post_data_json | bias))
    enter(page, "Hello")
    expect(page.locator(".assistant")).to_contain_text("this turn is not kept")
    page.get_by_label("Keep special tokens").check()
    turn(page, "Hello")
    assert page.locator(".content").all_text_contents() == ["", "<s>" * 8]


def test_text_shows_as_it_streams_and_stop_keeps_it(page):
    endless = {"ignore_eos": True, "max_completion_tokens": None}
    page.route(CHAT, lambda route: route.continue_(post_data=route.request.post_data_json | endless), times=1)
    # Clicks from inside the page, since a tiny model could fill its context during a round trip.
    page.evaluate("""() => new MutationObserver((_, observer) => {
        if (!document.querySelector(".content").textContent) return;
        observer.disconnect();
        document.getElementById("stop").click();
    }).observe(document.getElementById("chat"), {childList: true, subtree: true})""")
    assert turn(page, "Go on")[1]["Finish"] == "stopped by you"
    shown = page.text_content(".content")
    assert turn(page, "Again")[0]["messages"][1]["content"].lstrip() == shown


def test_a_forced_call_and_its_result(page):
    tool = {"type": "function", "function": {"name": "show", "parameters": only(html=MARKUP)}}
    page.select_option("#mode", "tools")
    page.fill("#tools", json.dumps([tool]))
    page.select_option("#tool-choice", label="call show")
    assert turn(page, "Show it")[1]["Finish"] == "length"
    expect(page.locator("#prompt")).to_have_value("Show it")
    page.click("#new-chat")

    page.fill("#limit", "200")
    turn(page, "Show it")
    assert json.loads(page.text_content(".call pre")) == {"html": MARKUP}
    expect(page.get_by_label("Result of show")).to_be_focused()
    enter(page, "Too early")
    expect(page.locator("#error")).to_contain_text("result first")

    page.fill("#limit", "8")
    body, _ = turn(page, "shown", ".call textarea")
    _, called, result = body["messages"]
    assert result == {"role": "tool", "tool_call_id": called["tool_calls"][0]["id"], "content": "shown"}
    assert body["tool_choice"] == "auto"


def test_a_schema_whose_markup_stays_text(page):
    page.select_option("#mode", "schema")
    for text, problem in [("{", "Not valid JSON"), ("[]", "must be a JSON object")]:
        page.fill("#schema", text)
        expect(page.locator("#schema-problem")).to_contain_text(problem)
        enter(page, "Hello")
        expect(page.locator("#schema")).to_be_focused()

    page.fill("#schema", json.dumps(only(html=MARKUP)))
    page.fill("#limit", "200")
    assert turn(page, "Hello")[1]["Finish"] == "stop"
    assert json.loads(page.text_content(".content")) == {"html": MARKUP}
    expect(page.locator("#chat img, #chat b")).to_have_count(0)


def test_errors_keep_the_input(page):
    def fails_with(message):
        page.click("#send")
        expect(page.locator("#error")).to_contain_text(message)
        expect(page.locator("#prompt")).to_have_value("Compare")
        expect(page.locator(".thumbnail")).to_have_count(3)
        expect(page.locator("article")).to_have_count(0)

    for name in "abc":
        give(page, "drop", name)
    expect(page.locator(".thumbnail")).to_have_count(3)
    page.fill("#prompt", "Compare")
    fails_with(re.compile("Error 400: .*image"))

    opening = 'data: {"choices": [{"delta": {"content": "Hi"}}]}\n\n'
    page.route(CHAT, lambda route: route.fulfill(body=opening), times=1)
    fails_with("closed before the reply ended")
    failure = 'data: {"error": {"code": 503, "message": "the engine has stopped"}}\n\n'
    page.route(CHAT, lambda route: route.fulfill(body=opening + failure), times=1)
    fails_with("Error 503: the engine has stopped")
    page.fill("#key", "wrong")
    fails_with("refused this API key")

    sign_in(page)
    page.get_by_label("Remove c").click()
    assert roles(turn(page, "Compare")[0]) == ["user"]


@both_widths
def test_enter_confirms_the_key_and_moves_on(page):
    page.reload()
    expect(page.locator("#key")).to_be_focused()
    enter(page, "wrong", "#key")
    expect(page.locator("#error")).to_contain_text("refused this API key")
    expect(page.locator("#key")).to_be_focused()
    expect(page.locator("#key-status")).to_be_empty()

    page.fill("#key", "")
    page.keyboard.type(f"{KEY}\nHello")
    expect(page.locator("#key-status")).to_have_text("Accepted")
    assert (page.input_value("#key"), page.input_value("#prompt")) == (KEY, "Hello")
    page.press("#key", "Enter")
    assert page.input_value("#prompt") == "Hello"
    expect(page.locator("article, #error:visible")).to_have_count(0)


def test_a_late_request_for_the_key_does_not_interrupt_typing(page):
    held = []
    page.route("**/v1/models", lambda route: held.append(route))
    with page.expect_request("**/v1/models"):
        page.reload()
    page.locator("#prompt").press_sequentially("Hello")
    held[0].continue_()
    expect(page.locator("#key")).to_be_visible()
    expect(page.locator("#prompt")).to_be_focused()


@both_widths
def test_a_double_click_is_one_action(page):
    hold_replies(page)
    for name in "abc":
        give(page, "drop", name)
    expect(page.locator(".thumbnail img")).to_have_count(3)
    page.get_by_label("Remove a").dblclick()
    assert page.locator(".thumbnail").count() == 2

    page.fill("#prompt", "First")
    page.dblclick("#send", delay=30)
    page.evaluate("say('Yes')")
    expect(page.locator(".content")).to_have_text("Yes")
    page.fill("#prompt", "Half a")
    page.dblclick("#stop", delay=30)
    expect(page.locator(".stats")).to_contain_text("stopped by you")
    assert (page.input_value("#prompt"), page.evaluate("sent.length")) == ("Half a", 1)


@both_widths
def test_a_refused_image_is_named_and_marked(page):
    page.evaluate("() => { system.value = 'Be brief.'; }")
    turn(page, "Hello")
    name = f"$& {MARKUP}.png"
    give(page, "drop", "whole.png")
    give(page, "drop", name, data=png()[:60])
    enter(page, "Compare")
    expect(page.locator("#error")).to_contain_text(f"Error 400: {name}")
    assert "messages[" not in page.text_content("#error")
    expect(page.locator(".thumbnail")).to_have_count(2)
    expect(page.locator(".thumbnail", has_text="Refused").locator("img")).to_have_attribute("alt", name)
    page.get_by_label(f"Remove {name}").click()
    assert int(turn(page, "Compare")[1]["Image"]) > 0


@both_widths
def test_new_chat_after_an_early_stop_is_empty(page):
    hold_replies(page)
    give(page, "drop", "old.png")
    enter(page, "Old")
    page.click("#stop")
    expect(page.locator("#prompt")).to_have_value("Old")
    hold_files(page)
    give(page, "drop", "slow.png")
    page.click("#new-chat")
    assert page.input_value("#prompt") == ""
    page.evaluate("reads['slow.png']()")
    assert page.locator("article, .thumbnail").count() == 0


@both_widths
def test_text_with_a_picture_form_is_pasted_as_text(page):
    script = """(data) => navigator.clipboard.write([new ClipboardItem({
        "text/plain": new Blob(["a\\tb"], {type: "text/plain"}),
        "image/png": new Blob([Uint8Array.from(data)], {type: "image/png"}),
    })])"""
    page.evaluate(script, list(png()))
    for focused in ("#prompt", "#chat"):
        page.press(focused, "ControlOrMeta+V")
    assert page.input_value("#prompt") == "a\tba\tb"
    assert page.locator(".thumbnail").count() == 0

    for text in ("my cat.png", "/home/me/my cat.png\n", "file:///home/me/my%20cat.png"):
        give(page, "paste", "my cat.png", text=text)
    expect(page.locator(".thumbnail")).to_have_count(3)


@both_widths
def test_the_chat_follows_a_reply_until_the_user_scrolls_up(page):
    hold_replies(page)
    enter(page, "Go on")
    more = "say('line\\n'.repeat(60))"
    for change in (lambda: give(page, "drop", "next.png"), lambda: page.fill("#prompt", "a\n" * 6)):
        page.evaluate(more)
        change()
        assert pixels_below(page) < 2
        page.evaluate(more)
        assert pixels_below(page) < 2

    page.evaluate("chat.scrollTop -= 300")
    page.evaluate(more)
    assert pixels_below(page) > 1000
    page.evaluate("chat.scrollTop = chat.scrollHeight")
    assert pixels_below(page) < 2
    page.evaluate(more)
    assert pixels_below(page) < 2


@both_widths
def test_a_message_waits_for_its_images(page):
    hold_replies(page)
    hold_files(page)
    give(page, "drop", "lost")
    enter(page, "Compare")
    page.evaluate("reads.lost(true)")
    expect(page.locator("#error")).to_have_text("Cannot add lost: it has gone.")

    give(page, "drop", "first")
    give(page, "drop", "second")
    enter(page, "Compare")
    page.evaluate("reads.second()")
    assert page.evaluate("sent") == []
    page.evaluate("reads.first()")
    [body] = page.evaluate("sent")
    assert [part["type"] for part in body["messages"][0]["content"]] == ["image_url", "image_url", "text"]
    assert [image.get_attribute("alt") for image in page.locator(".user img").all()] == ["first", "second"]


def test_behind_a_path_prefix(page, server):
    paths = []

    def proxy(route):
        paths.append(route.request.url.removeprefix(server.url))
        route.fulfill(response=route.fetch(url=route.request.url.replace("/prefix/", "/")))

    page.route(f"{server.url}/**", proxy)
    response = page.goto(f"{server.url}/prefix/")
    assert "default-src 'none'" in response.headers["content-security-policy"]
    sign_in(page)
    turn(page, "Hello")
    assert all(path.startswith("/prefix/") for path in paths)


def test_reasoning_is_folded_as_text_and_goes_back_in_the_history(tab, tmp_path):
    with scripted_server(tmp_path) as server:
        server.script.say(think(MARKUP) + "A cat.", "Yes.")
        tab.goto(server.url)
        expect(tab.locator("#model")).to_have_text(MODEL)
        _, figures = turn(tab, "What?")
        assert 0 < int(figures["Reasoning"]) < int(figures["Output"])
        expect(tab.locator(".assistant .content")).to_have_text("A cat.")
        expect(tab.locator(".reasoning p")).to_be_hidden()
        tab.click(".reasoning summary")
        expect(tab.locator(".reasoning p")).to_be_visible()
        expect(tab.locator(".reasoning p")).to_have_text(MARKUP)
        body, figures = turn(tab, "Sure?")
        assert body["messages"][1] == {"role": "assistant", "content": "A cat.", "reasoning": MARKUP}
        assert "Reasoning" not in figures and tab.locator(".reasoning").count() == 1
