"""/metrics of a real server with two replicas, read with Prometheus's own parser."""

import base64
import io
import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import running, wait_until
from tests.support.server import running_server

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"
BLOCKS, MAX_SEQS = 130, 3
GAUGES = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "encoder_cache_rows_in_use"]
ENDLESS = {"n": 64, "max_tokens": 1500}
PER_CHOICE = ["time_to_first_token", "e2e_request_latency", "request_time_per_output_token"]
PHASES = ["request_queue_time", "request_prefill_time", "request_decode_time"]


@pytest.fixture(scope="module")
def server(tiny_pixtral):
    flags = f"--served-model-name tiny -dp 2 --num-gpu-blocks-override {BLOCKS} --max-num-seqs {MAX_SEQS}"
    with running_server(tiny_pixtral, *flags.split(), "--allowed-media-domains", "127.0.0.1") as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, timeout=120) as client:
        yield client


def scrape(http):
    """A function that sums the samples of one name, which must exist."""
    samples = [each for family in text_string_to_metric_families(http.get("/metrics").text) for each in family.samples]

    def total(name, **labels):
        wanted = (labels | {"model_name": "tiny"}).items()
        values = [each.value for each in samples if each.name == f"vllm:{name}" and wanted <= each.labels.items()]
        assert values, f"no {name} with {labels}"
        return sum(values)

    return total


def growth(http):
    before = scrape(http)

    def since():
        after = scrape(http)
        return lambda name, **labels: after(name, **labels) - before(name, **labels)

    return since


def wait_idle(http):
    wait_until(lambda: not any(map(scrape(http), GAUGES)), 20)


def body(text, colour=None, **fields):
    parts = [{"type": "text", "text": text}]
    if colour:
        png = io.BytesIO()
        Image.new("RGB", (64, 64), colour).save(png, "PNG")
        url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
        parts.append({"type": "image_url", "image_url": {"url": url}})
    return {"messages": [{"role": "user", "content": parts}], "max_tokens": 8, "ignore_eos": True} | fields


def ask(http, *arguments, **fields):
    return http.post(CHAT, json=body(*arguments, **fields)).raise_for_status().json()


def connect(http, **fields):
    """A client that sends a request and reads nothing."""
    content = json.dumps(body("Go on", "green", **fields)).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nHost: {http.base_url.host}\r\nContent-Type: application/json\r\n"
    connection = socket.create_connection((http.base_url.host, http.base_url.port))
    connection.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content)
    return connection


@pytest.mark.parametrize("engine", ["0", "1"])
def test_a_replica_has_its_series_before_any_request(http, engine):
    wait_until(lambda: f'engine="{engine}"' in http.get("/metrics").text)
    total = scrape(http)
    assert total("cache_config_info", engine=engine, num_gpu_blocks=str(BLOCKS), block_size="16") == 1
    assert total("engine_up", engine=engine) == 1
    assert not any(total(name, engine=engine) for name in [*GAUGES, "request_success_total", "prompt_tokens_total"])


def test_counts_equal_the_replies_usage(http):
    since = growth(http)
    plain = ask(http, "Hello", temperature=0, max_tokens=30)
    stop = next(letter for letter in plain["choices"][0]["message"]["content"][8:] if letter.isalpha())
    replies = [plain, ask(http, "Hello", temperature=0, max_tokens=30, stop=stop), ask(http, "Two", "red", n=2)]
    assert http.post(CHAT, json=body("Refused", max_tokens=10**6)).status_code == 400
    grown, usages = since(), [reply["usage"] for reply in replies]
    prompts, tokens = ([usage[name] for usage in usages] for name in ("prompt_tokens", "completion_tokens"))
    assert grown("prompt_tokens_total") == sum(prompts)
    assert grown("request_prompt_tokens_sum") == sum(prompts) + prompts[2]
    assert grown("generation_tokens_total") == grown("request_generation_tokens_sum") == sum(tokens)
    assert grown("request_max_num_generation_tokens_sum") == sum(tokens) - 8
    assert grown("inter_token_latency_seconds_count") == sum(tokens) - 4
    assert [grown("request_success_total", finished_reason=reason) for reason in ("stop", "length")] == [1, 3]
    assert grown("request_cut_short_total") == 0
    assert {grown(f"{name}_seconds_count") for name in PER_CHOICE + PHASES} == {4}
    phases = [grown(f"{name}_seconds_sum") for name in PHASES]
    assert min(phases) > 0
    assert sum(phases) < grown("e2e_request_latency_seconds_sum")
    assert grown("inter_token_latency_seconds_sum") == pytest.approx(phases[2])
    wait_idle(http)


def test_a_reply_that_loops_has_its_own_reason(http):
    since = growth(http)
    ask(http, "Hello", logit_bias={"60": 100}, repetition_detection={"max_pattern_size": 1, "min_count": 3})
    grown = since()
    assert grown("request_success_total") == grown("request_success_total", finished_reason="repetition") == 1
    wait_idle(http)


def test_a_prediction_is_counted_in_usage_and_in_the_metrics(server, http):
    text = "0123456789!#$%&*+-/<=>@^_~"  # a token each
    request = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "n": 2}
    request["extra_body"] = {"structured_outputs": {"choice": [text]}}
    parts = [{"type": "text", "text": part} for part in (text[:9], "QQ", text[10:])]
    since = growth(http)
    with server.client() as client:
        create = partial(client.chat.completions.create, **request)
        whole = create(prediction={"type": "content", "content": parts})
        options = {"stream": True, "stream_options": {"include_usage": True}}
        *_, last = create(prediction={"type": "content", "content": text}, **options)
        assert create().usage.completion_tokens_details.accepted_prediction_tokens is None
    assert [choice.message.content for choice in whole.choices] == [text, text]
    details = [reply.usage.completion_tokens_details for reply in (whole, last)]
    assert [(each.accepted_prediction_tokens, each.rejected_prediction_tokens) for each in details] == [
        (48, 6),
        (52, 0),
    ]
    grown, name = since(), "spec_decode_num_{}_total".format
    assert 0 < grown(name("accepted_tokens_per_pos"), position="0") <= grown(name("drafts"))
    assert grown(name("accepted_tokens_per_pos")) == grown(name("accepted_tokens")) <= grown(name("draft_tokens"))


@pytest.mark.parametrize(
    "prediction",
    ["text", {"type": "file", "content": ""}, {"type": "content", "content": [1]}, {"type": "content"}],
    ids=str,
)
def test_a_malformed_prediction_is_refused(http, prediction):
    response = http.post(CHAT, json=body("Hi", prediction=prediction))
    assert response.status_code == 400 and response.json()["error"]["param"].startswith("prediction")


def test_caches_are_counted_and_shared_only_between_equal_salts(http):
    def use(text, **fields):
        since = growth(http)
        usage = ask(http, text, "blue", **fields)["usage"]
        grown = since()
        assert grown("prefix_cache_queries_total") == usage["prompt_tokens"]
        assert grown("prefix_cache_hits_total") == usage["prompt_tokens_details"]["cached_tokens"]
        misses = grown("encoder_cache_queries_total") - grown("encoder_cache_hits_total")
        assert grown("image_encode_time_seconds_count") == misses
        assert (grown("image_encode_time_seconds_sum") > 0) == bool(misses)
        return grown("prefix_cache_hits_total") > 0, misses

    for salt in (None, "ours", "theirs"):
        assert use("A question that fills a block", cache_salt=salt) == (False, 1)
        assert use("A question that fills a block", cache_salt=salt) == (True, 0)
        assert use("Other words", cache_salt=salt) == (False, 0)


def test_an_image_is_timed_as_it_is_fetched_and_decoded(http, tmp_path):
    Image.new("RGB", (64, 64), "orange").save(tmp_path / "orange.png")
    since = growth(http)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as files:
        threading.Thread(target=files.handle_request, daemon=True).start()
        part = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{files.server_port}/orange.png"}}
        ask(http, "", messages=[{"role": "user", "content": [part]}])
    grown = since()
    for stage in ("fetch", "decode"):
        assert grown(f"image_{stage}_time_seconds_count") == 1
        assert grown(f"image_{stage}_time_seconds_sum") > 0


def test_preemptions_are_counted(http):
    since = growth(http)
    ask(http, "~" * 10, n=3, max_tokens=BLOCKS * 16 // 3 + 10)
    assert since()("num_preemptions_total") > 0
    wait_idle(http)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_what_it_held_running_or_queued(http, stream):
    def holds(choices):
        """A tiny model may finish a few choices at any moment, so those count too."""
        grown = since()
        known = grown(GAUGES[0]) + grown(GAUGES[1]) + grown("request_success_total")
        return grown(GAUGES[0]) == 2 * MAX_SEQS and known == choices

    wait_idle(http)
    since = growth(http)
    with closing(connect(http, **ENDLESS, stream=stream)), closing(connect(http, **ENDLESS, stream=stream)):
        wait_until(partial(holds, 128), 20)
        with closing(connect(http, stream=stream)):
            wait_until(partial(holds, 129), 20)
        wait_until(partial(holds, 128), 20)
        assert since()("request_cut_short_total", reason="abort") == 1
        assert 0 < scrape(http)("kv_cache_usage_perc", engine="0") <= 1
    wait_idle(http)
    grown = since()
    finished = grown("request_success_total")
    assert grown("request_cut_short_total", reason="abort") == 129 - finished > 1 + 2 * MAX_SEQS
    assert grown("generation_tokens_total") > 0
    assert grown("e2e_request_latency_seconds_count") == finished


def test_a_dead_replica_shows_as_down_and_empty(server, http):
    wait_idle(http)
    since = growth(http)
    with ThreadPoolExecutor(1) as threads:
        response = threads.submit(http.post, CHAT, json=body("Go on", **ENDLESS))
        busy = wait_until(lambda: [engine for engine in "01" if scrape(http)(GAUGES[0], engine=engine)])[0]
        queries = scrape(http)("prefix_cache_queries_total", engine=busy)
        os.kill(running("vlm.engine.core", server.process.pid)[int(busy)], signal.SIGKILL)
        assert response.result().status_code == 503
    total = scrape(http)
    assert (total("engine_up", engine=busy), total("engine_up")) == (0, 1)
    assert not any(map(total, GAUGES))
    assert total("prefix_cache_queries_total", engine=busy) >= queries > 0
    grown = since()
    assert grown("request_cut_short_total", engine=busy, reason="error") == 64 - grown("request_success_total") > 0
