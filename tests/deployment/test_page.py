"""The deployment page's own settings, given to the programs that they are for."""

import io
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import openai
import pytest

from tests.deployment.manual import AUTHORIZED, KEY, block, container
from tests.server.asking import ENDLESS, ask, question
from tests.support.photos import noise
from tests.support.processes import wait_until
from vlm.cli import serve
from vlm.cli.parser import FlagParser

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def proxy(server):
    """The URL of the server behind an nginx of our own, with only the page's two addresses changed."""
    if not NGINX:
        pytest.skip("needs nginx")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    addresses = {"127.0.0.1:8000": server.url.removeprefix("http://"), "127.0.0.1:8080": f"127.0.0.1:{port}"}
    site, replaced = re.subn("|".join(addresses), lambda match: addresses[match[0]], block("nginx"))
    assert replaced == 2
    scratch = " ".join(f"{use}_temp_path {use};" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    settings = f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {scratch}\n{site} }}"

    def is_listening():
        assert nginx.poll() is None, "nginx has exited"
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with tempfile.TemporaryDirectory() as prefix:
        Path(prefix, "nginx.conf").write_text(settings)
        with subprocess.Popen([NGINX, "-p", prefix, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
            try:
                wait_until(is_listening)
                yield f"http://127.0.0.1:{port}/vlm"
            finally:
                nginx.terminate()


@pytest.fixture
def client(proxy):
    with openai.OpenAI(base_url=f"{proxy}/v1", api_key=KEY, max_retries=0, timeout=60) as client:
        yield client


def metric(server, pattern):
    return sum(map(float, re.findall(rf"^vllm:{pattern}.* (\S+)$", httpx.get(f"{server.url}/metrics").text, re.M)))


def test_a_large_photo_passes_the_proxy(client):
    photo = io.BytesIO()
    noise(2400, 1600).save(photo, "BMP")
    assert ask(client, question("What is this?", photo.getvalue())).usage.prompt_tokens_details.image_tokens > 0


def test_a_stream_passes_the_proxy_as_it_is_written_and_ends_with_its_client(client, server):
    with ask(client, stream=True, **ENDLESS) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
        wait_until(lambda: metric(server, "num_requests_waiting") > 0, 30)
    wait_until(lambda: metric(server, "num_requests_(?:waiting|running)") == 0, 30)
    assert metric(server, 'request_cut_short_total.*reason="abort"') > 0


def test_a_request_id_passes_the_proxy_both_ways(proxy, server):
    body = {"messages": question("Hello"), "max_tokens": 1}
    reply = httpx.post(f"{proxy}/v1/chat/completions", json=body, headers=AUTHORIZED | {"X-Request-Id": "order-66"})
    assert (reply.status_code, reply.headers["X-Request-Id"]) == (200, "order-66")
    wait_until(lambda: "order-66" in server.log(), 30)


def test_paths_under_the_proxys_prefix(proxy):
    wanted = {"/": 200, "/playground.js": 200, "/docs": 200, "/ready": 200, "/v1/models": 401, "/metrics": 404}
    assert {path: httpx.get(proxy + path).status_code for path in wanted} == wanted
    assert httpx.get(proxy).headers["Location"] == f"{proxy}/"
    assert httpx.get(f"{proxy}/version/", headers=AUTHORIZED).headers["Location"] == f"{proxy}/version"
    for path in ("/metrics/", "/vlm/metrics", "/%6detrics"):
        assert httpx.get(proxy + path, headers=AUTHORIZED, follow_redirects=True).status_code == 404


def test_the_pods_probes_need_no_key(server):
    for probe in ("livenessProbe", "readinessProbe"):
        assert httpx.get(server.url + container()[probe]["httpGet"]["path"]).status_code == 200


def test_the_unit_outwaits_a_drain():
    unit = dict(re.findall(r"^(\w+)=(.*)", block("ini"), re.M))
    parser = FlagParser()
    serve.add_flags(parser)
    assert parser.parse(shlex.split(unit["ExecStart"])[2:]).shutdown_timeout < int(unit["TimeoutStopSec"])


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "vlm.service"
    unit.write_text(block("ini").replace("/opt/vlm/bin/vlm", sys.executable))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    # An unknown setting is only a warning.
    assert result.returncode == 0 and unit.name not in result.stderr, result.stderr
