"""The log as text, and the switches that silence it."""

import re
import shlex

import httpx
import pytest

from tests.support.processes import wait_until
from tests.support.server import running_server

pytestmark = pytest.mark.slow


def test_a_clients_text_stays_inside_its_field(server):
    request_id = 'a" status=200 b'
    httpx.get(f"{server.url}/x%0Aforged%1B[2J", headers={"X-Request-Id": request_id})
    line = wait_until(lambda: re.search(r".*forged.*\n", server.log()))[0]
    _, level, message, *pairs = shlex.split(line)
    fields = dict(pair.split("=", 1) for pair in pairs)
    assert (level, message, fields["request_id"], fields["status"]) == ("INFO", "Request", request_id, "404")
    assert fields["path"] == r"/x\nforged\u001b[2J"


def test_vllms_switches_silence_requests_and_stats(tiny_llama, monkeypatch):
    monkeypatch.setenv("VLLM_LOG_STATS_INTERVAL", "0.01")
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "ERROR")  # the flag wins, or there would be no "Serving on"
    with running_server(tiny_llama, "--log-level", "info", "--disable-log-requests", "--disable-log-stats") as server:
        httpx.post(f"{server.url}/v1/completions", json={"prompt": "Hi"}, timeout=60).raise_for_status()
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert not re.search("request_id=|Stats|no effect", server.log())
