"""`--url`: a job's requests and retries, against a scripted server."""

import asyncio
import base64
import io
import json
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from tests.support.documents import heic, pdf, tiff
from vlm.batch import remote
from vlm.batch.remote import RemoteBackend
from vlm.batch.rows import COMPLETIONS, RESPONSES
from vlm.errors import ConfigError, EngineError

KEY = "sk-very-secret"
FINE = (200, {"choices": [{"message": {"content": "fine"}, "finish_reason": "stop"}]})
HANG_UP = None


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(*self.server.models)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        if reply := self.server.reply(body):
            self.send(*reply)

    def send(self, status, body, headers=()):
        self.server.seen.append((self.path, self.headers["Authorization"]))
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    for name in ("VLLM_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(remote, "FIRST_DELAY", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.bodies, server.seen = [], []
        server.models, server.reply = (200, {"data": [{"id": "tiny"}]}), lambda body: FINE
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def impatient(monkeypatch):
    for name in ("OUTAGE_LIMIT", "OUTAGE_LIMIT_AT_START", "OUTAGE_LIMIT_RATE_LIMITED"):
        monkeypatch.setattr(remote, name, 0.05)


def refusal(status, message="no", **details):
    return status, {"error": {"message": message, **details}}


def chat(content="a", **fields):
    return {"messages": [{"role": "user", "content": content}], **fields}


def picture(source, **pages):
    return chat([{"type": "image_url", "image_url": {"url": source, **pages}}])


def answers(backend, *bodies, **options):
    async def main():
        async with backend.session():
            return [await backend.answer(body, **options) for body in bodies]

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("given", "path"),
    [
        ("", "/v1/chat/completions"),
        ("/v1/", "/v1/chat/completions"),
        ("/v1/chat/completions", "/v1/chat/completions"),
        ("/proxy", "/proxy/v1/chat/completions"),
        ("/v1beta/openai?version=2", "/v1beta/openai/chat/completions?version=2"),
    ],
)
def test_any_form_of_the_url_finds_the_model(server, given, path):
    backend = RemoteBackend(server.url + given)
    assert answers(backend, chat(model="other", stream=True, seed=3))[0].body == FINE[1]
    assert backend.identity() == {"model": "tiny"}
    assert server.seen == [(path.replace("chat/completions", "models"), None), (path, None)]
    assert server.bodies == [chat(model="tiny", seed=3, priority=remote.LOW_PRIORITY)]


def test_a_choice_of_models_is_the_users(server):
    server.models = (200, {"data": [{"id": "a", "root": "r"}, {"id": "alias", "root": "r"}]})
    assert RemoteBackend(server.url).identity() == {"model": "a"}
    server.models = (200, {"data": [{"id": "a"}, {"id": "b"}]})
    with pytest.raises(ConfigError, match=r"name the model.*a, b"):
        RemoteBackend(server.url).identity()
    server.models = (404, "nothing here")
    with pytest.raises(ConfigError, match="name the model"):
        RemoteBackend(server.url).identity()
    assert answers(RemoteBackend(server.url, "b"), {"prompt": "a"}, endpoint=COMPLETIONS)[0].ok
    assert server.seen[-1][0] == COMPLETIONS


@pytest.mark.parametrize(
    "options",
    [{"url": ""}, {"url": "ftp://x"}, {"url": f"http://me:{KEY}@x"}, {"concurrency": 0}, {"api_key": f"{KEY}\n."}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ConfigError, match=r"url|concurrency|API key") as caught:
        RemoteBackend(**{"url": "x"} | options)
    assert KEY not in str(caught.value)


@pytest.mark.parametrize("variable", ["VLLM_API_KEY", "OPENAI_API_KEY"])
def test_the_key_is_sent_and_never_repeated(server, monkeypatch, variable):
    monkeypatch.setenv(variable, KEY)
    server.reply = lambda body: refusal(413, f"too much from {KEY}")
    backend = RemoteBackend(server.url)
    assert KEY not in repr([answers(backend, chat()), backend.identity(), backend])
    assert {header for _, header in server.seen} == {f"Bearer {KEY}"}
    RemoteBackend(server.url, api_key="given").identity()
    assert server.seen[-1][1] == "Bearer given"


def test_images_go_as_data_urls_and_other_files_stay_here(server, tmp_path):
    Image.new("RGB", (4, 4)).save(buffer := io.BytesIO(), "PNG")
    (path := tmp_path / "misnamed.jpg").write_bytes(data := buffer.getvalue())
    (notes := tmp_path / "notes.png").write_text("private")
    bodies = [*map(picture, (data, path, notes, tmp_path / "absent.png")), chat(temperature=float("nan"))]
    outcomes = answers(RemoteBackend(server.url), *bodies)
    assert [outcome.status for outcome in outcomes] == [200, 200, 400, 400, 400]
    assert outcomes[2].error.startswith("messages[0].content[0].image_url: the data is not an image")
    assert "absent.png" in outcomes[3].error
    sent = picture(f"data:image/png;base64,{base64.b64encode(data).decode()}")["messages"]
    assert [body["messages"] for body in server.bodies] == [sent, sent]
    assert bodies[0] == picture(data)


def sent_images(body):
    parts = [part["image_url"] for part in body["messages"][0]["content"]]
    assert all(part.keys() == {"url"} for part in parts)
    return [Image.open(io.BytesIO(base64.b64decode(part["url"].partition(",")[2]))) for part in parts]


@pytest.mark.parametrize("model", [None, "tiny"])
@pytest.mark.parametrize("owner", ["vlm", "vllm"])
def test_a_page_goes_as_a_png_and_its_text_only_to_this_engine(server, tmp_path, owner, model):
    server.models = (200, {"data": [{"id": "tiny", "owned_by": owner}]})
    (path := tmp_path / "a.pdf").write_bytes(pdf("first", ((400, 200), lambda canvas: canvas.drawString(9, 9, "wide"))))
    own = {"type": "content", "content": "mine"}
    answers(
        RemoteBackend(server.url, model), picture(path, pages=2), picture(path), picture(path) | {"prediction": own}
    )
    one, whole, predicted = server.bodies
    assert [(image.format, image.size) for image in sent_images(one)] == [("PNG", (1969, 985))]
    assert [image.width > image.height for image in sent_images(whole)] == [False, True]
    drafts = [body.get("prediction", {}).get("content") for body in (one, whole)]
    assert (drafts, predicted["prediction"]) == (["wide", "first wide"] if owner == "vlm" else [None, None], own)
    assert sum(path.endswith("models") for path, _ in server.seen) == (1 if model else 2)


def test_another_server_gets_only_what_any_server_reads(server):
    red, blue = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    bodies = [picture(tiff(red, blue), pages=2), picture(tiff(red)), picture(heic(red))]
    refused = [picture("http://x.invalid/a.pdf", pages=2), picture(pdf(*[""] * 101))]
    *_, by_url, long = answers(RemoteBackend(server.url), *bodies, *refused)
    images = [image for body in server.bodies for image in sent_images(body)]
    assert [(image.format, image.getpixel((0, 0))[2] > 200) for image in images] == [("PNG", x) for x in (1, 0, 0)]
    assert "cannot select the pages" in by_url.error
    assert "101 pages" in long.error


def test_an_error_names_the_rows_own_part_after_a_file_became_several(server):
    server.reply = lambda body: refusal(400, "messages[0].content[1].image_url: too thin")
    [outcome] = answers(RemoteBackend(server.url), picture(tiff(*[Image.new("L", (8, 8))] * 2)))
    assert outcome.error == "messages[0].content[0].image_url: too thin"


def test_a_draft_is_dropped_for_a_server_that_refuses_it(server):
    server.models = (200, {"data": [{"id": "tiny", "owned_by": "vlm"}]})
    server.reply = lambda body: refusal(400, "prediction is not supported") if "prediction" in body else FINE
    assert all(outcome.ok for outcome in answers(RemoteBackend(server.url), *[picture(pdf("a"), pages=1)] * 2))
    assert [("prediction" in body, "priority" in body) for body in server.bodies] == [(1, 1), (0, 1), (0, 1)]


@pytest.mark.parametrize(
    ("field", "reply"),
    [
        ("priority", refusal(400, "Unrecognized request argument supplied: priority")),
        ("priority", (500, {"message": "Got priority 100 but Priority scheduling is not enabled."})),
        ("priority", (422, "bad request")),
        ("seed", (422, {"detail": [{"type": "extra_forbidden", "loc": ["body", "seed"]}]})),
    ],
)
def test_an_added_field_is_dropped_once_rejected(server, field, reply):
    server.reply = lambda body: reply if field in body else FINE
    assert all(outcome.ok for outcome in answers(RemoteBackend(server.url), chat(seed=1), chat("last", seed=1)))
    assert [field in body for body in server.bodies if body["messages"][0]["content"] == "last"] == [False]


@pytest.mark.parametrize("reply", [refusal(400), refusal(403), refusal(404), (413, "<html>"), refusal(500), HANG_UP])
def test_a_rows_own_fault_is_its_outcome(server, reply):
    server.reply = lambda body: reply if body["messages"][0]["content"] == "bad" else FINE
    outcomes = answers(RemoteBackend(server.url), chat("bad"), chat())
    assert [outcome.status for outcome in outcomes] == [reply[0] if reply else 502, 200]
    assert "priority" in server.bodies[-1]


def test_an_outage_is_waited_out(server):
    replies = iter([(429, "", {"Retry-After": "0.2"}), HANG_UP, refusal(503), *[refusal(500)] * 6])
    arrivals = []
    server.reply = lambda body: arrivals.append(time.monotonic()) or next(replies, FINE)
    assert answers(RemoteBackend(server.url), chat())[0].ok
    assert arrivals[1] - arrivals[0] >= 0.2
    assert remote._retry_after(formatdate(time.time() + 60, usegmt=True)) == pytest.approx(60, abs=5)
    assert remote._retry_after("soon") == 0


@pytest.mark.parametrize(
    ("reply", "error", "words"),
    [
        (refusal(401, f"{KEY[:9]} is wrong"), ConfigError, "refused the API key"),
        (refusal(403), ConfigError, "API key"),
        (refusal(404, "The model `tiny` does not exist."), ConfigError, "does not exist"),
        (refusal(400, "Invalid model: tiny"), ConfigError, "Invalid model"),
        ((200, "<html>"), ConfigError, "OpenAI-compatible"),
        ((308, "", {"Location": "/elsewhere"}), ConfigError, "redirects to /elsewhere"),
        (refusal(429, code="insufficient_quota"), EngineError, "out of credit"),
        (refusal(429), EngineError, "not answering.*429"),
        (refusal(500), EngineError, "not answering.*500"),
        (HANG_UP, EngineError, "connection was lost"),
    ],
)
def test_a_fault_of_every_row_stops_the_job(server, impatient, reply, error, words):
    server.reply = lambda body: reply
    with pytest.raises(error, match=words) as caught:
        answers(RemoteBackend(server.url, api_key=KEY), chat())
    assert KEY[:9] not in str(caught.value)


@pytest.mark.parametrize("model", [None, "tiny"])
def test_a_server_that_is_down_stops_the_job(server, impatient, model):
    # Bound but not listening, so that no other program can have the port.
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as down:
        down.server_bind()
        with pytest.raises(EngineError, match="cannot connect"):
            answers(RemoteBackend(f"127.0.0.1:{down.server_port}", model), chat())


@pytest.mark.parametrize("choices", [[], [None], [{"message": {"content": "half"}, "finish_reason": "abort"}]])
def test_a_failure_with_status_200_is_tried_again(server, choices):
    server.reply = lambda body: FINE if len(server.bodies) > 1 else (200, {"choices": choices})
    assert answers(RemoteBackend(server.url), chat())[0].body == FINE[1]


def test_a_response_that_failed_is_no_answer_and_the_probe_fits_the_route(server):
    failed = {"status": "failed", "output": [], "error": {"message": f"no room for {KEY}"}}
    server.reply = lambda body: (200, failed if body["input"] == "bad" else {"status": "incomplete", "output": []})
    rows = {"input": "bad"}, {"input": "good", "store": True}
    bad, good = answers(RemoteBackend(server.url, "tiny", KEY), *rows, endpoint=RESPONSES)
    assert (bad.status, bad.error) == (502, "the response is failed: no room for ***")
    assert good.ok and good.cut_off
    assert {(body["input"], body["store"]) for body in server.bodies} == {("bad", False), ("Hi", False), ("good", True)}
    assert {path for path, _ in server.seen} == {RESPONSES}
