"""The log as text, the switches that silence it, and a reader that stops reading."""

import json
import os
import re
import shlex
import signal
import subprocess
from http.client import HTTPConnection

import httpx
import pytest

from tests.support.processes import ENGINE, running, wait_until
from tests.support.server import VLM, running_server

pytestmark = pytest.mark.slow


def test_a_clients_text_stays_inside_its_field(server):
    request_id = 'a" status=200 b'
    httpx.get(f"{server.url}/x%0Aforged%1B[2J", headers={"X-Request-Id": request_id})
    line = wait_until(lambda: re.search(r".*forged.*\n", server.log()))[0]
    _, level, message, *pairs = shlex.split(line)
    fields = dict(pair.split("=", 1) for pair in pairs)
    assert (level, message, fields["request_id"], fields["status"]) == ("INFO", "Request", request_id, "404")
    assert fields["path"] == r"/x\nforged\u001b[2J"


@pytest.mark.parametrize(
    "switch", ["--disable-log-requests", "--disable-uvicorn-access-log", "--no-enable-log-requests"]
)
def test_vllms_switches_silence_requests_and_stats(tiny_llama, monkeypatch, switch):
    monkeypatch.setenv("VLLM_LOG_STATS_INTERVAL", "0.01")
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "ERROR")  # the flag wins, or there would be no "Serving on"
    with running_server(tiny_llama, "--log-level", "info", switch, "--disable-log-stats") as server:
        httpx.post(f"{server.url}/v1/completions", json={"prompt": "Hi"}, timeout=60).raise_for_status()
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert not re.search("request_id=|Stats|no effect", server.log())


FLOOD = 3000  # requests, whose lines are more than the pipe and the queue hold


@pytest.fixture
def unread(tiny_llama):
    """A server that has answered a flood of requests since its stderr was last read."""
    command = [*VLM, "serve", str(tiny_llama), "--port", "0", "--log-format", "json"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(match[1] for line in process.stderr if (match := re.search('Serving on http://(.*)"', line)))
            connection = HTTPConnection(address, timeout=10)
            for index in range(FLOOD):
                connection.request("GET", "/" + "%01" * 100, headers={"X-Request-Id": f"{index:0128}"})
                assert connection.getresponse().read()
            connection.close()
            yield process
        finally:
            process.kill()


def test_an_unread_log_drops_lines_and_says_how_many(unread):
    lines = []
    while "dropped" not in (line := json.loads(unread.stderr.readline())):
        lines.append(line)
    assert [int(each["request_id"]) for each in lines] == list(range(len(lines)))
    unread.terminate()
    rest = [json.loads(text) for text in unread.stderr]
    assert len(lines) + line["dropped"] + sum(each["message"] == "Request" for each in rest) == FLOOD
    assert rest[-1]["message"].startswith("Draining") and unread.wait(60) == 0


@pytest.mark.parametrize("engine_dies", [False, True])
def test_an_unread_log_does_not_hold_up_the_exit(unread, engine_dies):
    if engine_dies:
        os.kill(*running(ENGINE, unread.pid), signal.SIGKILL)
    else:
        unread.terminate()
    assert unread.wait(20) == int(engine_dies)
