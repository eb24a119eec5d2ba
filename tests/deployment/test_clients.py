"""Other languages' clients, at their defaults."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.deployment.manual import AUTHORIZED, KEY
from tests.server.asking import question

HERE = Path(__file__).parent
BODY = {"model": "tiny", "messages": question("Hello"), "max_tokens": 8, "temperature": 0}
NODE_PACKAGES = ["openai@6.49.0", "zod@4.6.7"]

pytestmark = pytest.mark.slow


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program} on PATH")


def run(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=120, **options).stdout


@pytest.fixture
def url(server):
    return f"{server.url}/v1/chat/completions"


def assert_answers(url, whole, stream):
    """Both hold the text that Python's client gets."""
    wanted = httpx.post(url, json=BODY, headers=AUTHORIZED, timeout=60).json()["choices"]
    assert json.loads(whole).get("choices") == wanted, whole
    *events, done = [line.removeprefix(b"data: ") for line in stream.splitlines() if line.startswith(b"data: ")]
    pieces = [json.loads(event)["choices"][0]["delta"].get("content") or "" for event in events]
    assert ("".join(pieces), done) == (wanted[0]["message"]["content"], b"[DONE]")


@needs("javac")  # running a source file takes a JDK
def test_javas_http_client(url):
    output = run("java", HERE / "Chat.java", url, KEY, json.dumps(BODY), json.dumps(BODY | {"stream": True}))
    assert_answers(url, *output.split(b"\n", 1))


@needs("curl")
def test_curl_offering_http2(url):
    if b"HTTP2" not in run("curl", "--version"):
        pytest.skip("needs a curl with HTTP/2")
    curl = ["curl", "-sS", "--http2", "--noproxy", "*", "--oauth2-bearer", KEY, "-H", "Content-Type: application/json"]
    assert_answers(url, *(run(*curl, url, "-d", json.dumps(BODY | {"stream": stream})) for stream in (False, True)))


@needs("npm")
@pytest.mark.skipif(not os.environ.get("VLM_TEST_NODE"), reason="installs from npm; set VLM_TEST_NODE=1")
def test_nodes_openai_client_with_zod_tools(server, tmp_path):
    run("npm", "install", "--prefix", tmp_path, "--ignore-scripts", "--no-audit", "--no-fund", *NODE_PACKAGES)
    result = json.loads(run("node", shutil.copy(HERE / "chat.mjs", tmp_path), f"{server.url}/v1", KEY))
    assert [list(call) for call in result["calls"].values()] == [["role", "seats"], ["name", "email"]]
    assert result["answer"]["choices"][0]["finish_reason"] in ("stop", "length")
