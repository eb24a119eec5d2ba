"""The routes over a scripted SDK, for what a real engine cannot be made to do on cue."""

import asyncio
import json
from itertools import groupby
from types import SimpleNamespace

import httpx
import msgspec
import pytest

from vlm.errors import EngineError, OverloadedError, RequestError
from vlm.outputs import CompletionOutput, Delta, ToolCallDelta
from vlm.protocol.common import MAX_FIELDS
from vlm.server import asgi, middleware
from vlm.server import body as body_limits
from vlm.server.app import create_app
from vlm.server.options import ServerOptions

CHAT = "/v1/chat/completions"
REQUEST = {"messages": [{"role": "user", "content": "Hi"}]}
CONVERSING = [CHAT, "/v1/responses", "/v1/responses/input_tokens", "/v1/messages", "/v1/messages/count_tokens"]
# What releases have promised. Add to these lists, and never take from them.
ROUTES = {
    "POST": "/v1/chat/completions /v1/completions /tokenize /detokenize "
    "/v1/responses /v1/responses/input_tokens /v1/messages /v1/messages/count_tokens",
    "GET, DELETE": "/v1/responses/{response_id}",
    "GET": "/v1/models /v1/models/{model} /health /live /ready /version /metrics /openapi.json /docs",
    "GET, HEAD": "/ /playground.css /playground.js",
}


class ScriptedReply:
    """Gives each delta of the script, raises each exception, and sleeps for each float.

    `start` takes the steps of a tuple at its beginning.
    """

    def __init__(self, script):
        self.starting, self.script = (script[0], script[1:]) if script and type(script[0]) is tuple else ((), script)
        self.output = SimpleNamespace(prompt_token_ids=[1, 2, 3], outputs=[CompletionOutput(0, "", [])])

    async def start(self):
        async for _ in self._play(self.starting):
            pass

    def deltas(self):
        return self._play(self.script)

    async def _play(self, steps):
        for step in steps:
            if isinstance(step, Exception):
                raise step
            if isinstance(step, float):
                await asyncio.sleep(step)
            else:
                yield step

    def __await__(self):
        raise self.script[-1]

    def abort(self):
        pass


def scripted_app(script=(), error=None, options=None):
    llm = SimpleNamespace(
        submit=lambda *_, **__: ScriptedReply(script),
        watch=lambda observer: None,
        is_markup=lambda text: False,
        sampling_defaults={},
        max_model_len=8,
        max_running=8,
        error=error,
    )
    return create_app(llm, ["m"], "m", options)


def call(method, path, script=(), error=None, **request):
    transport = httpx.ASGITransport(scripted_app(script, error), raise_app_exceptions=False)
    return asyncio.run(httpx.AsyncClient(transport=transport, base_url="http://test").request(method, path, **request))


def events(script):
    response = call("POST", CHAT, script, json=REQUEST | {"stream": True})
    *chunks, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]


def test_a_call_sends_its_id_and_name_once():
    calls = [ToolCallDelta(0, "id0", "f", "{"), ToolCallDelta(0, arguments="}"), ToolCallDelta(1, "id1", "g")]
    _, *chunks = events([Delta(0, tool_calls=[call]) for call in calls])
    assert [chunk["choices"][0]["delta"]["tool_calls"] for chunk in chunks] == [
        [{"index": 0, "id": "id0", "type": "function", "function": {"name": "f", "arguments": "{"}}],
        [{"index": 0, "function": {"arguments": "}"}}],
        [{"index": 1, "id": "id1", "type": "function", "function": {"name": "g", "arguments": ""}}],
    ]


@pytest.mark.parametrize(("error", "status"), [(EngineError("/secret/path"), 503), (KeyError("/secret/path"), 500)])
def test_a_failure_reaches_the_client_without_internals(error, status):
    _, token, last = events([Delta(0, "Hel"), error])
    whole = call("POST", CHAT, [error], json=REQUEST)
    assert token["choices"][0]["delta"] == {"content": "Hel"}
    assert last == whole.json()
    assert last["error"]["code"] == whole.status_code == status
    assert "secret" not in whole.text


@pytest.mark.parametrize(
    ("cause", "shown"),
    [
        ("rank 1 was killed by signal 9", "rank 1 was killed by signal 9"),
        ("rank 0 failed: OSError: cannot read '/my models/secret'", "rank 0 failed: OSError: cannot read"),
        ("rank 2 failed: RuntimeError: out of memory\nframe #0: secret", "rank 2 failed: RuntimeError: out of memory"),
    ],
)
def test_a_client_learns_which_rank_failed_and_how(cause, shown):
    response = call("POST", CHAT, [EngineError(cause)], json=REQUEST)
    assert response.json()["error"]["message"] == f"the engine has stopped: {shown}"


def test_health_follows_the_engine():
    alive, dead = call("GET", "/health"), call("GET", "/health", error=EngineError("gone"))
    assert (alive.status_code, alive.content, dead.status_code) == (200, b"", 503)


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"a": "\xff"}', b'{"a": NaN}', b"[" * 100_000], ids=len)
@pytest.mark.parametrize("path", CONVERSING)
def test_a_body_that_is_not_a_json_object_is_a_400(path, body):
    response = call("POST", path, content=body)
    assert response.status_code == 400
    assert "request body" in response.json()["error"]["message"]


def test_an_oversized_body_is_a_413_with_or_without_a_declared_length(monkeypatch):
    async def endless():
        while True:
            yield b" " * 100

    monkeypatch.setattr(body_limits, "MAX_BODY_BYTES", 1000)
    for content in (b" " * 1001, endless()):
        response = call("POST", CHAT, content=content)
        assert response.status_code == response.json()["error"]["code"] == 413


@pytest.mark.parametrize("path", CONVERSING[1:])
def test_the_other_apis_have_chats_limits_on_a_body(path, monkeypatch):
    def refusal(path, content):
        response = call("POST", path, content=content)
        return response.status_code, response.json()["error"]["message"].replace(path, CHAT)

    for name, most in (("MAX_BODY_BYTES", 20_000), ("MAX_VALUES", 2000), ("MAX_OBJECTS", 1500)):
        monkeypatch.setattr(body_limits, name, most)
    fields = dict.fromkeys(range(MAX_FIELDS + 1), 0)
    bodies = [" " * 20_001, "[" * 129, *map(json.dumps, ([0] * 2001, [[]] * 1500, fields))]
    bodies.append(json.dumps({"stop_token_ids": [0] * 1025}))
    refusals = [refusal(path, body) for body in bodies]
    assert refusals == [refusal(CHAT, body) for body in bodies]
    assert [status for status, _ in refusals] == [413, 400, 413, 413, 400, 400]
    assert len(set(refusals)) == len(bodies)


def test_limits_on_nesting_and_on_values(monkeypatch):
    def refusal(depth):
        return call("POST", CHAT, content='{"a":' * depth + "1" + "}" * depth).json()["error"]["message"]

    assert (refusal(128), refusal(129)) == ("messages is required", "the request body is nested more than 128 deep")
    monkeypatch.setattr(body_limits, "MAX_VALUES", 100)
    assert [call("POST", CHAT, json={"a": [0] * count}).status_code for count in (100, 101)] == [400, 413]


@pytest.mark.parametrize("item", ["[]", "{}", '""', '{"a":1}', "9" * 20])
def test_a_body_of_too_many_objects_is_refused_before_its_end(item):
    async def endless():
        yield b'{"ignored": ['
        for _ in range(body_limits.MAX_OBJECTS // 4096 + 32):
            yield f"{item},".encode() * 4096
        pytest.fail("the server read on")

    response = call("POST", CHAT, content=endless())
    assert response.status_code == 413
    assert "strings, keys, arrays and objects" in response.json()["error"]["message"]


@pytest.mark.parametrize("scan_bytes", [1, 2, 3, 7, 2**16])
def test_text_is_not_taken_for_structure_wherever_the_body_is_cut(monkeypatch, scan_bytes):
    monkeypatch.setattr(body_limits, "_SCAN_BYTES", scan_bytes)
    monkeypatch.setattr(body_limits, "MAX_OBJECTS", 7)
    texts = ['"[{,' * 200, "\\", '\\"\\\\"[\n', "1" * 200]
    assert [call("POST", CHAT, json={"a": texts + more}).status_code for more in ([], [""])] == [400, 413]


def test_large_bodies_share_a_budget_and_small_ones_always_have_room(monkeypatch):
    monkeypatch.setattr(middleware, "MAX_OPEN_BODY_BYTES", 1000)
    monkeypatch.setattr(middleware, "SMALL_BODY_BYTES", 100)
    transport = httpx.ASGITransport(scripted_app(options=ServerOptions(max_queued_requests=0)))
    http, statuses = httpx.AsyncClient(transport=transport, base_url="http://test"), []

    async def others():
        statuses.append([(await http.post(CHAT, content=b"{}".ljust(size))).status_code for size in (100, 101)])

    async def upload():
        yield b" " * 950
        await others()

    async def in_turn():
        await http.post(CHAT, content=upload())
        await others()

    asyncio.run(in_turn())
    assert statuses == [[400, 429], [400, 400]]  # a body that is read is refused for having no messages


def test_a_byte_order_mark_is_skipped():
    response = call("POST", CHAT, content=b"\xef\xbb\xbf{}")
    assert response.json()["error"]["message"] == "messages is required"


@pytest.mark.parametrize("stream", [False, True])
def test_an_overloaded_server_says_when_to_try_again(stream):
    response = call("POST", CHAT, [(OverloadedError("no room"),)], json=REQUEST | {"stream": stream})
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")


def test_comments_fill_each_silence_of_a_stream(monkeypatch):
    def kinds(script):
        response = call("POST", CHAT, script, json=REQUEST | {"stream": True})
        return response.status_code, [kind for kind, _ in groupby(event[:8] for event in response.text.split("\n\n"))]

    comment, chunk, error, done = ": keep-a", 'data: {"', '{"error"', "data: [D"
    assert kinds([(0.05,), Delta(0, "a")]) == (200, [chunk, done, ""])
    assert kinds([(0.05, RequestError("a bad image"))]) == (400, [error])
    monkeypatch.setattr(asgi, "MAX_SILENCE_SECONDS", 0.02)
    status, events = kinds([(0.1,), 0.1, Delta(0, "a"), 0.1, Delta(0, "b")])
    assert (status, events) == (200, [comment, chunk] * 3 + [done, ""])
    late = call("POST", CHAT, [(0.1, RequestError("a bad image"))], json=REQUEST | {"stream": True})
    assert json.loads(late.text.split("\n\n")[-3].removeprefix("data: "))["error"]["code"] == 400


@pytest.mark.parametrize("wrap", [bytes, msgspec.Raw])
@pytest.mark.parametrize("size", [1, 2**20 - 2, 2**21 - 2, 2**21])
def test_encoded_json_is_sent_as_it_is(wrap, size):
    transport = httpx.ASGITransport(asgi.json_response(wrap(b'"%b"' % (b"a" * size))))
    assert asyncio.run(httpx.AsyncClient(transport=transport).get("http://test")).json() == "a" * size


@pytest.mark.parametrize(("path", "status"), [("/v1/embeddings", 404), (CHAT, 405)])
def test_routing_errors_have_openais_shape(path, status):
    response = call("GET", path)
    assert response.status_code == response.json()["error"]["code"] == status


def test_the_released_routes_take_the_released_methods():
    released = {path: methods for methods, paths in ROUTES.items() for path in paths.split()}
    assert {route.path_format for route in scripted_app().routes} == released.keys()
    for path, methods in released.items():
        for method in ("GET", "HEAD", "POST", "PUT", "DELETE"):
            response = call(method, path.format(model="m", response_id="r"))
            if method in methods:
                assert response.status_code == (400 if method == "POST" else 404 if "DELETE" in methods else 200)
            elif path.endswith("input_tokens") and method in ("GET", "DELETE"):  # taken for a response's id
                assert response.status_code == 404
            else:
                assert (response.status_code, set(response.headers["allow"].split(", "))) == (
                    405,
                    set(methods.split(", ")),
                )


def test_a_trailing_slash_is_redirected():
    response = call("POST", CHAT + "/")
    assert (response.status_code, response.headers["location"]) == (307, f"http://test{CHAT}")
    assert call("GET", "/v1/models/").json()["data"][0]["id"] == "m"
