"""The load generator against a scripted server."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from vlm.bench import WORKLOADS, BenchError, Load, Pictures, Round, Server, client, run_round, workloads
from vlm.cli import bench, main

ROLE = {"choices": [{"delta": {"role": "assistant", "content": None}}]}
TEXT = {"choices": [{"delta": {"content": "two tokens"}}]}
FINISH = {"choices": [{"delta": {}, "finish_reason": "length"}]}
LOAD = Load(max_tokens=4, pictures=Pictures((32, 16)))


def usage(tokens):
    return {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": tokens}}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer("/v1/models", json.dumps({"data": [{"id": "listed"}]}))

    def do_POST(self):
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        events = [*map(json.dumps, self.server.chunks), "[DONE]"]
        self.answer("/v1/chat/completions", "".join(f"data: {event}\n\n" for event in events))

    def answer(self, path, text):
        self.server.last_path = self.path
        allowed = self.headers["Authorization"] == "Bearer key"
        self.send_response(404 if self.path != path else 200 if allowed else 401)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def peer(monkeypatch):
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 32)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.chunks = [], [ROLE, TEXT, TEXT, FINISH, usage(4)]
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def run(peer, workload):
    return run_round(Server.connect(peer.url, api_key="key"), WORKLOADS[workload], LOAD)


def test_spellings_of_the_url(peer):
    for url in (peer.url + "/", peer.url + "/v1", peer.url + "/v1/", peer.url.removeprefix("http://")):
        assert Server.connect(url, api_key="key").model == "listed"


def test_another_version_and_a_query_are_kept_and_the_query_is_not_shown(peer, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "key")
    assert Server.connect(peer.url).model == "listed"
    with pytest.raises(BenchError, match=f"^{peer.url}/v2/models answered 404"):
        Server.connect(peer.url + "/v2?token=secret")
    assert peer.last_path == "/v2/models?token=secret"


@pytest.mark.parametrize("names", [["reasoning"], ["reasoning_content"], ["reasoning", "reasoning_content"]])
def test_a_follow_up_is_as_long_whether_or_not_the_server_splits_reasoning(peer, names):
    peer.chunks = [ROLE, {"choices": [{"delta": dict.fromkeys(names, "Hm. ")}]}, TEXT, FINISH, usage(4)]
    run(peer, "follow-up")
    assert peer.requests[-1]["messages"][1] == {"role": "assistant", "content": "Hm. two tokens"}


def test_a_refusal_is_an_error(peer):
    with pytest.raises(BenchError, match="401"):
        run_round(Server.connect(peer.url, model="named"), WORKLOADS["text"], LOAD)


def test_times_run_from_the_first_token_and_counts_come_from_usage(monkeypatch):
    def send(*_):
        chunks = zip((10.1, 12, 13, 15, 19), (ROLE, TEXT, TEXT, FINISH, usage(4)), strict=True)
        lines = [(time, f"data: {json.dumps(chunk)}".encode()) for time, chunk in chunks]
        return [client._timed_reply(10, lines)] * 2

    monkeypatch.setattr(workloads, "_send", send)
    assert run_round(None, None, LOAD) == Round(2, 1, 8 / 5, 2 / 5, prompt_tokens=10, cached_tokens=None)


@pytest.mark.parametrize(
    ("chunks", "cause"),
    [
        ([ROLE, TEXT, FINISH, usage(2)], "has 2 tokens, not 4"),
        ([ROLE, TEXT, FINISH], "no usage"),
        ([ROLE, TEXT, TEXT, usage(4)], "ended before the reply did"),
        ([ROLE, TEXT, {"error": {"message": "out of memory"}}], "out of memory"),
        ([ROLE, FINISH, usage(4)], "in one chunk"),
        (["nonsense"], "not a stream of chat chunks"),
    ],
)
def test_a_bad_reply_is_never_a_good_time(peer, chunks, cause):
    peer.chunks = chunks
    with pytest.raises(BenchError, match=cause):
        run(peer, "text")


def test_a_follow_up_continues_the_first_turn(peer):
    run(peer, "follow-up")
    first, second = (request["messages"] for request in peer.requests)
    assert second[:-1] == [*first, {"role": "assistant", "content": "two tokens" * 2}]


def test_a_seen_image_comes_after_different_text(peer):
    run(peer, "seen-image")
    (text, image), (other_text, same_image) = (request["messages"][0]["content"] for request in peer.requests)
    assert image == same_image
    assert text["text"].split()[0] != other_text["text"].split()[0]


def test_concurrent_requests_share_nothing(peer):
    run(peer, "concurrent-images")
    run(peer, "concurrent-text")
    contents = [request["messages"][0]["content"] for request in peer.requests]
    assert len({content[0]["image_url"]["url"] for content in contents[:8]}) == 8
    assert len({content.split()[0] for content in contents[8:]}) == 16
    assert all(request["ignore_eos"] and request["max_tokens"] == 4 for request in peer.requests)


def test_the_command_leaves_out_the_warm_up(peer, capsys):
    assert main(f"bench {peer.url} --api-key key --workload text --repeat 2 --max-tokens 4 --json".split()) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["format_version"], result["model"], len(peer.requests)) == (1, "listed", 3)
    assert result["workloads"]["text"]["prompt_tokens"] == {"median": 10, "min": 10, "max": 10, "rounds": [10, 10]}


def test_the_command_fails_if_a_workload_does(peer, capsys):
    assert main(f"bench {peer.url} --api-key key --workload text".split()) == 1
    printed = capsys.readouterr()
    assert "failed" in printed.out
    assert "has 4 tokens, not 64" in printed.err


def test_the_table_gives_median_and_spread():
    summary = bench._summarise([Round(first, 0.02, 50, 0.5, 10, None) for first in (0.9, 1.0, 1.3)])
    row = bench._table({"text": {"concurrency": 1} | summary}).splitlines()[-1]
    cells = [cell.strip() for cell in row.strip("|").split("|")]
    assert cells == ["text", "1", "1000 ±20%", "20 ±0%", "50 ±0%", "0.5 ±0%", "10", "-"]
