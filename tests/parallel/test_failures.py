"""`vlm serve` when its processes are killed, stopped or told to end."""

import json
import os
import re
import signal
import sys
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection

import httpx
import pytest

from tests.support.processes import ENGINE, RANK, assert_gone, descendants_of, has_torch, running, wait_until
from tests.support.server import running_server, starting_server

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"
SHORT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20, "ignore_eos": True}
ENDLESS = SHORT | {"n": 128, "max_tokens": None}


def status(server, path="/health", body=None):
    with closing(HTTPConnection(server.url.removeprefix("http://"), timeout=120)) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        return connection.getresponse().status


@contextmanager
def open_requests(server, body):
    """A whole reply's connection and a stream's response. The stream, sent second, shows that both have arrived."""
    address = server.url.removeprefix("http://")
    with closing(HTTPConnection(address, timeout=120)) as whole, closing(HTTPConnection(address, timeout=120)) as other:
        whole.request("POST", CHAT, json.dumps(body))
        other.request("POST", CHAT, json.dumps(body | {"stream": True}))
        stream = other.getresponse()
        assert stream.status == 200
        yield whole, stream


def last_event(stream):
    *_, last, done, rest = stream.read().decode().split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return json.loads(last.removeprefix("data: "))


def assert_both_fail(whole, stream, cause):
    response = whole.getresponse()
    assert response.status == 503
    for body in (json.load(response), last_event(stream)):
        assert body["error"]["code"] == 503
        assert re.search(cause, body["error"]["message"])


def assert_exits_with(server, cause):
    assert server.process.wait(60) == 1
    assert re.match(f"vlm serve: error: .*{cause}", server.log().splitlines()[-1])


@contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


@contextmanager
def server_that_leaves_nothing(model, *flags):
    with running_server(model, "--max-num-seqs", "1", *flags) as server:
        workers = descendants_of(server.process.pid)
        yield server
    assert_gone(workers)


def test_a_rank_killed_while_idle(tiny_llama):
    with server_that_leaves_nothing(tiny_llama, "-tp", "2") as server:
        os.kill(running(RANK, server.process.pid)[0], signal.SIGKILL)
        wait_until(lambda: status(server) == 503)
        assert_exits_with(server, "rank 0.* was killed by signal 9")


@pytest.mark.parametrize("layout", ["--tensor-parallel-size", "--pipeline-parallel-size"])
def test_a_rank_killed_while_busy(tiny_llama, layout):
    cause = "rank 1.* was killed by signal 9"
    with server_that_leaves_nothing(tiny_llama, layout, "2") as server, open_requests(server, ENDLESS) as replies:
        os.kill(running(RANK, server.process.pid)[1], signal.SIGKILL)
        wait_until(lambda: status(server) == 503)
        assert_both_fail(*replies, cause)
        assert_exits_with(server, cause)


def test_a_rank_that_stalls(tiny_llama):
    flags = ["--pipeline-parallel-size", "2", "--rank-timeout", "6"]
    with server_that_leaves_nothing(tiny_llama, *flags) as server, open_requests(server, ENDLESS) as replies:
        workers = descendants_of(server.process.pid)
        with stopped(running(RANK, server.process.pid)[1]):
            wait_until(lambda: status(server) == 503, 60)
            assert_both_fail(*replies, "stalled")
            assert_exits_with(server, "stalled")
            assert_gone(workers)


def test_replicas_serve_until_the_last_one_dies(tiny_llama):
    with server_that_leaves_nothing(tiny_llama, "--data-parallel-size", "2") as server:
        first, second = running(ENGINE, server.process.pid)
        # Alone, it goes to the first replica.
        with httpx.stream("POST", server.url + CHAT, json=ENDLESS | {"stream": True}, timeout=120) as stream:
            os.kill(first, signal.SIGKILL)
            *_, last, _ = filter(None, stream.iter_lines())
        assert re.search(r'replica 0.* killed by signal 9.*"code":503', last)
        wait_until(lambda: re.search("replica 0.* killed by signal 9", server.log()), 30)  # a thread writes the log
        assert (status(server), status(server, CHAT, SHORT)) == (200, 200)

        with open_requests(server, ENDLESS) as replies:
            os.kill(second, signal.SIGKILL)
            wait_until(lambda: status(server) == 503)
            assert_both_fail(*replies, "replica 1.* killed by signal 9")
        assert_exits_with(server, "replica 1.* killed by signal 9")


def test_workers_follow_a_server_killed_while_serving(tiny_llama):
    with running_server(tiny_llama, "-tp", "2") as server, open_requests(server, ENDLESS):
        workers = descendants_of(server.process.pid)
        assert len(workers) >= 3
        server.process.kill()
        assert_gone(workers, 10)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the ranks meet at a file with a name")
def test_a_driver_of_four_ranks_needs_no_torch_and_leaves_no_temporary_files(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with server_that_leaves_nothing(tiny_llama, "-tp", "2", "-pp", "2") as server:
        assert status(server, CHAT, SHORT) == 200
        assert not has_torch(*running(ENGINE, server.process.pid))
    assert not list(tmp_path.glob("vlm-*"))


def test_workers_follow_a_server_killed_while_loading(tiny_llama):
    with starting_server(tiny_llama, "-tp", "2") as (process, log_file):
        wait_until(lambda: len(running(RANK, process.pid)) == 2)
        workers = descendants_of(process.pid)
        process.kill()
        assert_gone(workers, 10)
        assert "Serving on" not in log_file.read_text()


def test_sigterm_lets_open_requests_finish_and_refuses_new_ones(tiny_llama):
    with server_that_leaves_nothing(tiny_llama, "--shutdown-timeout", "300") as server:
        (engine,) = running(ENGINE, server.process.pid)
        # The engine is held, so that the requests are surely open when the signal comes.
        with ExitStack() as held:
            held.enter_context(stopped(engine))
            with open_requests(server, SHORT) as (whole, stream):
                server.process.terminate()
                wait_until(lambda: status(server) == 503)
                assert status(server, CHAT, SHORT) == 503
                held.close()
                assert json.load(whole.getresponse())["usage"]["completion_tokens"] == 20
                assert last_event(stream)["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log()


@pytest.mark.parametrize(
    ("timeout", "second_signal", "exit_status"),
    [("0.5", None, 0), ("300", signal.SIGTERM, 0), ("300", signal.SIGINT, 130)],
)
def test_a_drain_is_cut_short_with_errors(tiny_llama, timeout, second_signal, exit_status):
    with (
        server_that_leaves_nothing(tiny_llama, "--shutdown-timeout", timeout) as server,
        open_requests(server, ENDLESS) as replies,
    ):
        server.process.terminate()
        if second_signal:
            wait_until(lambda: "Draining" in server.log())
            server.process.send_signal(second_signal)
        assert_both_fail(*replies, "closed")
        assert server.process.wait(60) == exit_status
        assert "Traceback" not in server.log()
