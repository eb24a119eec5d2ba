"""Jobs on a real engine: in process, through a server and on Ray, killed or not."""

import base64
import io
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

import vlm
from tests.support.photos import noise
from tests.support.processes import assert_gone, descendants_of, wait_until
from tests.support.ray_nodes import ranks_under
from tests.support.server import VLM, running_server
from vlm.batch import local
from vlm.batch.local import LocalBackend
from vlm.cli import main

pytestmark = pytest.mark.slow

ENGINE = {"device": "cpu", "max_num_seqs": 2, "max_model_len": 256, "num_gpu_blocks_override": 64}
FLAGS = [f"--{name}={value}" for name, value in ENGINE.items()]
ROWS = 240  # enough that a fast machine does not finish between two kills
BAD = {"bad-image": 400, "too-long": 400, "other-model": 404}


def asking(text, url=None, **body):
    image = [{"type": "image_url", "image_url": {"url": url}}] if url else []
    return {"messages": [{"role": "user", "content": [*image, {"type": "text", "text": text}]}], **body}


def data_url(seed):
    noise(40, 30, seed).save(buffer := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def answers(path):
    rows = map(json.loads, path.read_bytes().splitlines())
    return [(row["custom_id"], row["response"]["body"].get("choices")) for row in rows]


def recorded(output):
    journal = output.with_name(f"{output.name}.journal")
    return journal.read_bytes().count(b'\n{"id":') if journal.exists() else 0


@contextmanager
def started(rows, output, *flags):
    with subprocess.Popen([*VLM, "run-batch", "-i", rows, "-o", output, *flags]) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_rows(process, output, count):
    wait_until(lambda: recorded(output) >= count or process.poll() is not None, 300)
    assert process.poll() is None


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """Half are sampled with no seed of their own."""
    bodies = {
        f"row-{n}": asking(f"Row {n}", data_url(n) if n % 3 else None, max_tokens=12, temperature=n % 2)
        for n in range(ROWS)
    }
    lines = [{"custom_id": name, "url": "/v1/chat/completions", "body": body} for name, body in bodies.items()]
    lines.insert(7, {"custom_id": "raw", "url": "/v1/completions", "body": {"prompt": "Once", "max_tokens": 5}})
    path = tmp_path_factory.mktemp("rows") / "in.jsonl"
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


@pytest.fixture(scope="module")
def first_run(tiny_pixtral, rows):
    """With bad rows ahead of the others, and so little room for pixels that most rows wait for it."""
    bodies = [asking("?", "data:image/png;base64,AAAA"), asking("word " * 999), asking("?", model="gpt-4o")]
    bad = "".join(json.dumps({"custom_id": name, "body": body}) + "\n" for name, body in zip(BAD, bodies, strict=True))
    (mixed := rows.with_name("mixed.jsonl")).write_text(bad + rows.read_text())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local, "MAX_PIXEL_BYTES", 1)
        return mixed, vlm.run_batch(mixed, rows.with_name("out.jsonl"), tiny_pixtral, **ENGINE)


@pytest.fixture(scope="module")
def unbroken(first_run):
    return answers(first_run[1].output)[len(BAD) :]


def test_bad_rows_fail_alone(first_run, unbroken):
    summary = first_run[1]
    lines = list(map(json.loads, summary.output.read_bytes().splitlines()))
    assert {line["custom_id"]: line["response"]["status_code"] for line in lines if line["error"]} == BAD
    assert (summary.total, summary.failed) == (ROWS + 1 + len(BAD), len(BAD))
    assert summary.cut_off == sum(choices[0]["finish_reason"] == "length" for _, choices in unbroken) > 0
    assert len({json.dumps(choices) for _, choices in unbroken}) > ROWS / 2


def test_a_finished_job_reads_a_pipe_and_imports_no_torch(first_run, tiny_pixtral):
    mixed, summary = first_run
    script = "import sys, vlm.cli; assert vlm.cli.main() == 0; assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", script, "run-batch", "-i", "-", "-o", summary.output, tiny_pixtral, "-tp", "2"]
    report = subprocess.check_output(command, input=mixed.read_text(), text=True)
    assert f"{summary.total} rows, 3 failed, {summary.cut_off} cut off\nThere was nothing left to do" in report


def test_the_input_may_be_a_url(first_run, tiny_pixtral):
    mixed, summary = first_run
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=mixed.parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            assert vlm.run_batch(f"{url}/{mixed.name}", summary.output, tiny_pixtral).total == summary.total
            with pytest.raises(vlm.VLMError, match="answered 404"):
                vlm.run_batch(f"{url}/missing", summary.output, tiny_pixtral)
        finally:
            server.shutdown()


def test_a_model_is_known_by_its_files_and_by_the_options_that_change_answers(tiny_pixtral, tmp_path):
    moved = shutil.copytree(tiny_pixtral, tmp_path / "moved")
    identity = LocalBackend(tiny_pixtral).identity()
    assert LocalBackend(moved, tensor_parallel_size=2, max_num_seqs=3).identity() == identity
    for options in ({"quantization": "int8"}, {"max_image_edge": 64}, {"chat_template": "{{ 1 }}" * 999}):
        assert LocalBackend(moved, **options).identity() != identity
    weights = moved / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100_000] + bytes(100_000))
    assert LocalBackend(moved).identity() != identity


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "name a model"),
        (["m", "-o", "-"], "must be a local file"),
        (["m", "-o", "missing/out.jsonl"], "does not exist"),
        (["m", "-o", "out.csv"], "output is JSONL"),
        (["m", "-i", "missing.jsonl"], "does not exist"),
        (["m", "-i", "~$missing.csv"], "does not exist"),
        (["m", "--max-tokens", "5"], "for folders and tables"),
        (["m", "--concurrency", "5"], "go with a url"),
        (["--url", "http://unused.invalid", "--dtype", "half"], "dtype cannot go with a url"),
    ],
)
def test_mistakes_are_named(rows, flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["run-batch", "-i", str(rows), "-o", "out.jsonl", *flags]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_ten_kills_and_two_interrupts_lose_nothing(tiny_pixtral, rows, unbroken, tmp_path):
    chance = random.Random(0)

    def stop(output, flags, number):
        with started(rows, output, *flags) as process:
            wait_for_rows(process, output, recorded(output) + chance.randint(1, 4))
            time.sleep(chance.uniform(0, 0.02))
            children = descendants_of(process.pid)
            process.send_signal(number)
            assert process.wait(60) == (-number if number == signal.SIGKILL else 128 + number)
        assert_gone(children, 30)

    def finish(output, **options):
        kept = recorded(output)
        assert vlm.run_batch(rows, output, **options).answered <= len(unbroken) - kept + 1  # one may be torn
        assert answers(output) == unbroken
        assert recorded(output) == len(unbroken)

    with running_server(tiny_pixtral, *FLAGS) as server:
        for number in [*[signal.SIGKILL] * 8, signal.SIGINT, signal.SIGTERM]:
            stop(tmp_path / "remote.jsonl", ["--url", server.url, "--concurrency", "2"], number)
        finish(tmp_path / "remote.jsonl", url=server.url)
    for _ in range(2):
        stop(tmp_path / "local.jsonl", [tiny_pixtral, *FLAGS], signal.SIGKILL)
    finish(tmp_path / "local.jsonl", model=tiny_pixtral, **ENGINE | {"max_num_seqs": 16})


def test_two_replicas_on_ray_give_the_local_answers_before_and_after_one_dies(
    tiny_pixtral, rows, unbroken, tmp_path, monkeypatch, capfd
):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    output = tmp_path / "out.jsonl"
    with started(rows, output, tiny_pixtral, *FLAGS, "-dp", "2", "--distributed-executor-backend", "ray") as process:
        wait_for_rows(process, output, 25)
        children = descendants_of(process.pid)
        victim, _ = ranks_under(process.pid)
        os.kill(victim.pid, signal.SIGKILL)
        assert process.wait(300) == 0
    assert_gone(children, 60)
    assert "1 of 2 replicas left" in capfd.readouterr().err
    assert answers(output) == unbroken
