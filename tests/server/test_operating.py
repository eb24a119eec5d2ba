"""What an operator sees of one server, from its loading to its shutdown: probes, logs, ids and HTTP metrics."""

import json
import os
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPResponse
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import ENGINE, running, wait_until
from tests.support.server import announced_url, starting_server

pytestmark = pytest.mark.slow

ROOT, CHAT, KEY = "/models/tiny", "/v1/chat/completions", "open-sesame"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
SHORT = {"messages": [{"role": "user", "content": "A private question that fills a block or two"}], "max_tokens": 4}
ENDLESS = SHORT | {"n": 128, "max_tokens": None, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
OTHER_APIS = {"/v1/responses": {"input": SHORT["messages"], "max_output_tokens": 4}, "/v1/messages": SHORT}


@pytest.fixture(scope="module")
def server(tiny_llama):
    """`early` has the statuses that it gave while its engine was held in the middle of loading."""
    flags = (
        f"--log-format json --root-path {ROOT}/ --api-key {KEY} --client-timeout 2 --enable-log-requests "
        "--disable-access-log-for-endpoints /metrics,/version --max-num-seqs 32"
    )
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("VLLM_LOGGING_LEVEL", "DEBUG")
        environment.setenv("VLLM_LOG_STATS_INTERVAL", "0.2")
        with starting_server(tiny_llama, *flags.split()) as (process, log_file):
            environment.undo()
            (engine,) = wait_until(lambda: running(ENGINE, process.pid))
            os.kill(engine, signal.SIGSTOP)
            try:
                url = announced_url(process, log_file, "Listening on")
                http = httpx.Client(base_url=url, headers=AUTHORIZED, timeout=120)
                server = SimpleNamespace(process=process, log_file=log_file, http=http, engine=engine)
                waiting = ThreadPoolExecutor().submit(http.post, CHAT, json=SHORT, headers={"X-Request-Id": "early"})
                logged(server, "Received", request_id="early")
                server.early = {path: httpx.get(url + path, timeout=60).status_code for path in ("/live", "/ready")}
                server.early["answered"] = waiting.done()
            finally:
                os.kill(engine, signal.SIGCONT)
            server.early[CHAT] = waiting.result().status_code
            with closing(http):
                yield server
            assert "Traceback" not in log_file.read_text()


def lines(server, message, **fields):
    wanted = (fields | {"message": message}).items()
    return [line for line in map(json.loads, server.log_file.read_text().split("\n")[:-1]) if wanted <= line.items()]


def logged(server, message="Request", **fields):
    (line,) = wait_until(lambda: lines(server, message, **fields), 60)
    return line


def samples(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def metric(server, name, **labels):
    return sum(each.value for each in samples(server) if each.name == name and labels.items() <= each.labels.items())


def connect(server, data):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(60)
    connection.connect((server.http.base_url.host, server.http.base_url.port))
    connection.sendall(data)
    return connection


def post(request_id, body, headers="", length=None, path=CHAT):
    content = json.dumps(body)
    return (
        f"POST {path} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {KEY}\r\nX-Request-Id: {request_id}\r\n"
        f"{headers}Content-Length: {length or len(content)}\r\n\r\n{content}"
    ).encode()


def reply_on(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, json.load(response)


def test_probes_answer_while_the_model_loads_and_requests_wait(server):
    assert server.early == {"/live": 200, "/ready": 503, "answered": False, CHAT: 200}
    assert [server.http.get(path).status_code for path in ("/live", "/ready")] == [200, 200]


def test_a_requests_line_agrees_with_its_usage_and_keeps_its_secrets(server):
    requests = {CHAT: SHORT | {"n": 2}, "/v1/completions": {"prompt": ["private", "private too"], "max_tokens": 3}}
    for route, body in requests.items():
        response = server.http.post(f"{route}?key=private", json=body)
        line, usage = logged(server, request_id=response.headers["x-request-id"]), response.json()["usage"]
        assert (line["method"], line["route"], line["status"], line["client"]) == ("POST", route, 200, "127.0.0.1")
        assert (line["prompt_tokens"], line["completion_tokens"]) == (
            usage["prompt_tokens"],
            usage["completion_tokens"],
        )
        assert line["cached_tokens"] == usage["prompt_tokens_details"]["cached_tokens"]
        assert (line["cached_tokens"] > 0) == (route == CHAT)
        assert 0 <= line["queue_ms"] < line["first_token_ms"] <= line["total_ms"]
        assert "abandoned" not in line
    assert not re.search(f"private|{KEY}|no effect", server.log_file.read_text())


@pytest.mark.parametrize("route", OTHER_APIS)
def test_the_other_apis_are_logged_and_counted_as_chat_is(server, route):
    before = metric(server, "vllm:generation_tokens_total")
    response = server.http.post(route, json=OTHER_APIS[route] | {"ignore_eos": True})
    request_id = response.headers["request-id" if route == "/v1/messages" else "x-request-id"]
    line, usage = logged(server, request_id=request_id), response.json()["usage"]
    assert (line["route"], line["status"], line["completion_tokens"], usage["output_tokens"]) == (route, 200, 4, 4)
    assert line["prompt_tokens"] == usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)
    assert metric(server, "vllm:generation_tokens_total") == before + 4
    assert metric(server, "http_requests_total", handler=route, status="200") == 1
    assert "private" not in server.log_file.read_text()


@pytest.mark.parametrize(
    ("given", "kept"), [(b'a "b" c=d', True), (b"x" * 128, True), (b"x" * 129, False), (b"\xff", False), (b"", False)]
)
def test_a_request_id_is_kept_if_it_is_plain_and_short(server, given, kept):
    response = server.http.get("/v1/models/a/b", headers={"X-Request-Id": given, "Authorization": ""})
    request_id = response.headers["x-request-id"]
    assert request_id.encode() == given if kept else re.fullmatch(r"[0-9a-f]{32}", request_id)
    assert logged(server, request_id=request_id, route="/v1/models/{model}")["status"] == 401


def test_a_line_from_a_preparing_thread_has_the_request_id(server):
    schema = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
    tools = [{"type": "function", "function": {"name": "tag", "parameters": schema}}]
    server.http.post(CHAT, json=SHORT | {"tools": tools}, headers={"X-Request-Id": "lenient"}).raise_for_status()
    assert logged(server, "a schema's uniqueItems is not enforced").get("request_id") == "lenient"


def test_clients_cannot_add_series_to_the_metrics(server):
    before = metric(server, "http_requests_refused_total", reason="not_found")
    for number, method in enumerate(("GET", "PURGE", "REPORT")):
        server.http.request(method, f"/junk{number}")
        server.http.request(method, f"/v1/models/junk{number}")
    assert not re.search("junk|PURGE|REPORT", server.http.get("/metrics").text)
    assert metric(server, "http_requests_total", method="other", handler="none", status="404") == 2
    assert metric(server, "http_request_duration_seconds_count", method="other") == 4
    assert metric(server, "http_requests_refused_total", reason="not_found") == before + 6
    assert logged(server, path="/junk0")["route"] == "none"
    assert not lines(server, "Request", route="/metrics")


def test_routes_answer_with_and_without_the_root_path(server):
    url = str(server.http.base_url).rstrip("/")
    for prefix in (ROOT, ""):
        assert [httpx.get(url + prefix + path).status_code for path in ("/", "/live", "/v1/models")] == [200, 200, 401]
        assert server.http.post(prefix + CHAT, json=SHORT).status_code == 200
        assert server.http.post(f"{prefix}{CHAT}/").headers["location"] == url + ROOT + CHAT
    assert httpx.get(url + ROOT).headers["location"] == f"{url}{ROOT}/"
    assert server.http.get("/openapi.json").json()["servers"] == [{"url": ROOT}]
    assert re.search(f"curl {url}{ROOT}{CHAT} .*\n.*Authorization: Bearer", server.http.get("/docs").text)


@pytest.mark.parametrize("chunked", [False, True])
def test_an_offer_to_upgrade_is_ignored(server, chunked):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABkAAQAoAAAAAIAAAAA"}
    content = json.dumps(SHORT | {"padding": "a" * 300_000}).encode()
    with closing(HTTPConnection(server.http.base_url.host, server.http.base_url.port, timeout=60)) as connection:
        for _ in range(2):
            connection.request("POST", CHAT, iter([content]) if chunked else content, AUTHORIZED | offer)
            response = connection.getresponse()
            assert (response.status, response.will_close, json.load(response)["object"]) == (
                200,
                False,
                "chat.completion",
            )
    with connect(server, post("h2c", SHORT, "Connection: Upgrade, close\r\nUpgrade: h2c\r\n")) as connection:
        assert reply_on(connection)[0] == 200


def test_requests_that_stall_or_cannot_be_read_are_refused(server):
    cases = [
        (post("stalled", SHORT, length=1000), 408),
        (post("", SHORT)[:40], 408),
        (b"GET /live HTTP/1.1\r\nCookie: ".ljust(2**16 + 1, b"a"), 431),
        (b"hello\r\n\r\n", 400),
        (b"CONNECT /live HTTP/1.1\r\n\r\n", 400),
    ]
    for connection, status in [(connect(server, data), status) for data, status in cases]:
        with connection:
            given, body = reply_on(connection)
            assert (given, body["error"]["code"], connection.recv(1)) == (status, status, b"")
    assert metric(server, "http_requests_refused_total", reason="timeout") == 2
    assert logged(server, status=431)["route"] == "none"


def test_a_trickle_does_not_keep_an_upload_open(server):
    with connect(server, post("trickle", SHORT, length=10**6)) as connection, suppress(ConnectionError):
        wait_until(lambda: connection.sendall(b" ") or lines(server, "Request", request_id="trickle"), 60)
    assert logged(server, request_id="trickle")["status"] == 408


@pytest.mark.parametrize(("stream", "status"), [(False, 499), (True, 200)])
def test_a_client_that_leaves_is_counted_also_if_it_pipelines(server, stream, status):
    before = metric(server, "http_requests_abandoned_total", reason="disconnected")
    request = post(f"left-{stream}", ENDLESS | {"stream": stream})
    with connect(server, request + b"GET /live HTTP/1.1\r\n\r\n" * stream):
        wait_until(lambda: metric(server, "vllm:num_requests_running"))
    line = logged(server, request_id=f"left-{stream}")
    assert (line["status"], line["abandoned"]) == (status, "disconnected")
    assert metric(server, "http_requests_abandoned_total", reason="disconnected") == before + 1
    wait_until(lambda: not metric(server, "vllm:num_requests_running"))


def test_a_client_that_never_reads_is_dropped_and_its_request_aborted(server):
    before = metric(server, "vllm:request_cut_short_total", reason="abort")
    with connect(server, post("deaf", ENDLESS | {"stream": True})):
        assert logged(server, request_id="deaf")["abandoned"] == "not_reading"
    assert metric(server, "vllm:request_cut_short_total", reason="abort") > before
    assert metric(server, "http_requests_abandoned_total", reason="not_reading") == 1
    busy = lines(server, "Stats", running=32)
    assert any(line["completion_tokens_per_s"] and line["waiting"] and line["kv_cache_usage"] for line in busy)
    assert all(line["running"] or line["waiting"] or line["completion_tokens_per_s"] for line in lines(server, "Stats"))


def test_a_drain_fails_readiness_and_no_client_holds_up_the_exit(server):
    """It stops the server, so it comes last."""
    with connect(server, post("slow", SHORT, length=10**8)) as connection:
        logged(server, "Received", request_id="slow")

        def upload_until(condition):
            with suppress(ConnectionError):
                wait_until(lambda: connection.sendall(b" " * 1000) or condition())

        server.process.terminate()
        upload_until(lambda: server.http.get("/ready").status_code == 503)
        assert server.http.get("/live").status_code == 200
        server.process.terminate()
        upload_until(lambda: server.process.poll() is not None)
    assert server.process.wait(60) == 0
    assert logged(server, request_id="slow")["status"] == 499
