"""Jobs that the first release wrote must resume in every later one. Never edit the files in version_1/."""

import json
import os
import shutil
from pathlib import Path

import pytest

import vlm
from vlm.batch.local import LocalBackend
from vlm.batch.rows import Outcome

ENGINE = {"dtype": "float", "max_image_edge": 512, "seed": 7}
SCHEMA = {"type": "object", "properties": {"red": {"type": "boolean"}}, "required": ["red"]}
SAMPLING = vlm.SamplingParams(max_tokens=8, top_p=0.9, stop="\n")
JOBS = {
    "replies.jsonl": ("requests.jsonl", {}),
    "captions.csv": ("photos", {"prompt": "Describe it.", "sampling_params": {"max_tokens": 8}}),
    "checked.jsonl": ("table.csv", {"prompt": "Is the {thing} red?", "system_prompt": "Use JSON.", "schema": SCHEMA}),
    "typed.csv": ("table.parquet", {"prompt": "{day} {tags}", "sampling_params": SAMPLING}),
}
# The release was killed as it sent each job's second request. With a stand-in for the engine, it then finished them.
KILLED = {
    "requests.jsonl": ({}, 3),
    "photos": ({"prompt": "Describe it."}, 1),
    "windows.csv": ({"prompt": "A {thing}?"}, 2),
    "damaged.csv": ({"prompt": "A {thing}?"}, 1),
    "table.parquet": ({"prompt": "{day} {tags}"}, 1),
}
LAST_SEEDS = [3021043656241188, 1344928918268946, 4035570676279304, 2738411396566605]


def restore(folder):
    """Git keeps no file times, and the weights are there only for their fingerprint."""
    shutil.copytree(Path(__file__).with_name("version_1"), folder, dirs_exist_ok=True)
    (folder / "model/model.safetensors").write_bytes(bytes(range(251)) * 9000)
    for image in (folder / "photos").iterdir():
        os.utime(image, (1_700_000_000, 1_700_000_000))


def run(output):
    source, options = JOBS[output]
    return vlm.run_batch(source, output, "model", progress=False, **ENGINE, **options)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    restore(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("output", JOBS)
def test_a_finished_job_has_nothing_to_do_and_writes_the_same_output(output):
    stored = Path(output).read_bytes()
    assert run(output).answered == 0
    assert Path(output).read_bytes() == stored


@pytest.mark.parametrize(("output", "seed"), list(zip(JOBS, LAST_SEEDS, strict=True)))
def test_an_unfinished_job_asks_only_its_last_row_and_with_the_same_seed(output, seed, monkeypatch):
    journal, stored = Path(f"{output}.journal"), Path(output).read_bytes()
    *kept, last, _ = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join(kept))
    Path(output).unlink()
    seeds = []

    async def answer(self, body, endpoint):
        seeds.append(body["seed"])
        return Outcome(200, json.loads(last)["body"])

    monkeypatch.setattr(LocalBackend, "__enter__", lambda self: self)
    monkeypatch.setattr(LocalBackend, "answer", answer)
    run(output)
    assert seeds == [seed]
    assert Path(output).read_bytes() == stored


@pytest.mark.parametrize("source", KILLED)
def test_a_killed_job_does_only_the_rows_that_were_left(source, monkeypatch):
    async def answer(self, body, endpoint):
        return Outcome(200, {"choices": [{"message": {"content": f"seed {body['seed']}"}, "finish_reason": "stop"}]})

    monkeypatch.setattr(LocalBackend, "__enter__", lambda self: self)
    monkeypatch.setattr(LocalBackend, "answer", answer)
    (options, rows_left), output = KILLED[source], Path("killed", source).with_suffix(".jsonl")
    assert vlm.run_batch(source, output, "model", progress=False, **ENGINE, **options).answered == rows_left
    assert output.read_bytes() == output.with_suffix(".finished.jsonl").read_bytes()
