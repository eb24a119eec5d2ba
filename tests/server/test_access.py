"""When the server refuses: keys, CORS, TLS, a full queue, and a dead engine."""

import os
import signal
import ssl
import subprocess
from contextlib import ExitStack

import httpx
import openai
import pytest

from tests.server.asking import ENDLESS, ask, question
from tests.support.processes import children_of, wait_until
from tests.support.server import running_server
from vlm.cli import main

pytestmark = pytest.mark.slow

ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pem")
    for name, lock in (("own", "-nodes"), ("other", "-nodes"), ("locked", "-passout pass:secret")):
        command = (
            f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 {lock} -keyout {name}.key "
            f"-out {name}.crt -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def guarded_server(tiny_llama, pem):
    flags = (
        f'--served-model-name tiny --api-key first second --allowed-origins ["{ORIGIN}/"] --ssl-certfile {pem}/own.crt '
        f"--ssl-keyfile {pem}/own.key --ssl-ca-certs {pem}/other.crt --ssl-cert-reqs 2 "
        "--uvicorn-log-level warning"
    )
    with running_server(tiny_llama, *flags.split()) as server:
        yield server


@pytest.fixture(scope="module")
def guarded(guarded_server, pem):
    """A client with a certificate and no key."""
    context = ssl.create_default_context(cafile=pem / "own.crt")
    context.load_cert_chain(pem / "other.crt", pem / "other.key")
    with httpx.Client(base_url=guarded_server.url, verify=context, timeout=60) as client:
        yield client


def test_work_needs_a_key(guarded):
    paths = guarded.get("/openapi.json").json()["paths"]
    locked = [(method, path) for path in paths for method in paths[path] if "security" in paths[path][method]]
    assert {path for _, path in locked} == paths.keys() - {"/health", "/live", "/ready", "/metrics", "/version"}
    for method, path in locked:
        for wrong in (b"", b"Bearer", b"Bearer firs", b"Bearer first2", b"Basic first", b"first", b"Bearer \xff"):
            response = guarded.request(method, path, headers={"Authorization": wrong} if wrong else {})
            kind = "authentication_error" if path.startswith("/v1/messages") else "AuthenticationError"
            assert (response.status_code, response.json()["error"]["type"]) == (401, kind)
    for right in ("Bearer first", "bearer second"):
        response = guarded.post("/v1/completions", json={"prompt": "Hi"}, headers={"Authorization": right})
        assert response.status_code == 200


def test_probes_and_pages_need_none(guarded):
    for path in ("/health", "/live", "/ready", "/metrics", "/version", "/docs", "/", "/playground.js"):
        assert guarded.get(path).status_code == 200


def test_a_client_without_a_certificate_is_turned_away(guarded, pem):
    assert guarded.base_url.scheme == "https"
    with pytest.raises(httpx.TransportError):
        httpx.get(guarded.base_url.join("/health"), verify=ssl.create_default_context(cafile=pem / "own.crt"))


def test_only_listed_origins_are_let_in(guarded, server):
    def allowed(send, url, origin):
        asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        response = send(url, headers={"Origin": origin, **asks})
        return response.status_code, response.headers.get("access-control-allow-origin")

    assert allowed(guarded.options, "/tokenize", ORIGIN) == (200, ORIGIN)
    assert allowed(guarded.post, "/tokenize", ORIGIN) == (401, ORIGIN)
    assert allowed(guarded.options, "/tokenize", "https://other.example") == (400, None)
    assert allowed(httpx.options, f"{server.url}/tokenize", ORIGIN) == (405, None)
    unasked = {"Origin": ORIGIN, "Content-Type": "text/plain"}
    assert httpx.post(f"{server.url}/tokenize", content='{"prompt": "a"}', headers=unasked).status_code == 400


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ssl-keyfile own.key", "--ssl-keyfile needs --ssl-certfile"),
        ("--ssl-certfile gone.crt", "--ssl-certfile: cannot read gone.crt"),
        ("--ssl-certfile own.crt", "its private key"),
        ("--ssl-certfile own.crt --ssl-keyfile other.key", "KEY_VALUES_MISMATCH"),
        ("--ssl-certfile locked.crt --ssl-keyfile locked.key", "is encrypted"),
        ("--ssl-certfile own.crt --ssl-keyfile own.key --ssl-ca-certs other.crt", "give both"),
        ("--ssl-certfile own.crt --ssl-keyfile own.key --ssl-ca-certs own.key --ssl-cert-reqs 2", "no PEM certificate"),
        ("--ssl-certfile own.crt --ssl-keyfile own.key --ssl-ciphers nothing", "names no cipher"),
        ("--ssl-version 2", "--ssl-version is not supported"),
        ("--enable-ssl-refresh", "--enable-ssl-refresh is not supported"),
        ("--api-key=", "--api-key must be printable ASCII, and not empty"),
        ("", "VLLM_API_KEY must be printable ASCII"),
        ("--allowed-origins app.example", "an origin such as"),
        ("--allowed-methods [GET]", "not a JSON list"),
        ("--root-path /a?b", "not a plain path"),
        ("--client-timeout 0", "seconds above 0"),
        ("--log-level loud", "not one of debug, info"),
    ],
)
def test_bad_flags_are_reported_before_the_model_loads(pem, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(pem)
    monkeypatch.setenv("VLLM_API_KEY", "" if flags else " ")
    assert main(["serve", str(pem), "--port", "0", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_full_queue_refuses_before_decoding_and_frees_the_places_of_those_who_leave(server, client):
    broken = question("Hello", b"not an image")
    with ExitStack() as streams:
        for _ in range(4):  # one runs and three wait
            streams.enter_context(ask(client, stream=True, **ENDLESS))
        with pytest.raises(openai.RateLimitError) as raised:
            ask(client, broken)
        assert raised.value.response.headers["retry-after"] == "1"
        assert [httpx.get(server.url + path).status_code for path in ("/health", "/metrics")] == [200, 200]

    def idle():
        gauges = ("vllm:num_requests_running{", "vllm:num_requests_waiting{", "vllm:kv_cache_usage_perc{")
        lines = httpx.get(f"{server.url}/metrics").text.splitlines()
        return [float(line.split()[-1]) for line in lines if line.startswith(gauges)] == [0, 0, 0]

    assert ask(client.with_options(max_retries=2), timeout=30).usage.completion_tokens > 0
    wait_until(idle, 30)


def test_when_the_engine_dies_clients_are_told_and_the_server_exits(guarded_server, guarded):
    """It stops the server, so it comes last."""
    client = guarded_server.client().with_options(api_key="first", http_client=guarded)
    stream = ask(client, stream=True, **ENDLESS)
    for pid in children_of(guarded_server.process.pid):
        os.kill(pid, signal.SIGKILL)
    with pytest.raises(openai.APIError, match="engine has stopped"):
        list(stream)
    assert [guarded.get(path).status_code for path in ("/health", "/ready", "/live")] == [503, 503, 200]
    assert guarded_server.process.wait(60) == 1
    assert "route=" not in guarded_server.log()  # --uvicorn-log-level
    assert guarded_server.log().splitlines()[-1].startswith("vlm serve: error:")
