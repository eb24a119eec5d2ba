"""Jobs that the first release wrote must resume in every later one. Never edit the files in version_1/."""

import json
import os
import shutil
from pathlib import Path

import pytest

import vlm
from tests.support.scripted import THINKS, ScriptedLLM, save_scripted, think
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


@pytest.fixture
def paged(monkeypatch):
    """Runs a job of paged/, which the release finished with a stand-in for the engine. Gives what was asked."""
    asked = []

    async def answer(self, body, endpoint):
        image = body["messages"][0]["content"][0].get("image_url")
        asked.append(image and (image["url"].name, image.get("pages")))
        return Outcome(200, {"choices": [{"message": {"content": f"seed {body['seed']}"}, "finish_reason": "stop"}]})

    def run(source, **options):
        asked.clear()
        options.setdefault("prompt", "Read it.")
        vlm.run_batch(source, Path(source).with_suffix(".jsonl"), "model", progress=False, **ENGINE, **options)
        return asked

    monkeypatch.setattr(LocalBackend, "__enter__", lambda self: self)
    monkeypatch.setattr(LocalBackend, "answer", answer)
    for file in Path("paged/files").iterdir():
        os.utime(file, (1_700_000_000, 1_700_000_000))
    return run


@pytest.mark.parametrize(("source", "left"), [("paged/files", "d.png"), ("paged/table.csv", "a.png")])
def test_a_job_with_paged_files_keeps_its_rows_and_says_what_it_leaves_out(source, left, paged, caplog):
    output = Path(source).with_suffix(".jsonl")
    journal, stored = Path(f"{output}.journal"), output.read_bytes()
    assert (paged(source), output.read_bytes()) == ([], stored)
    assert "pass --pages all" in caplog.text
    assert ("without --file-types image pdf" in caplog.text) == (source == "paged/files")

    journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:3]))
    output.unlink()
    assert (paged(source), output.read_bytes()) == ([(left, None), ("e.tif", 1)], stored)


@pytest.mark.parametrize(
    ("source", "options"), [("paged/files", {"file_types": ["image", "pdf"]}), ("paged/table.csv", {"pages": "all"})]
)
def test_such_a_job_can_be_given_its_other_pages_and_keeps_its_answers(source, options, paged):
    assert sorted(paged(source, **options)) == [("b.tif", 2), ("b.tif", 3), ("c.pdf", 1), ("c.pdf", 2), ("e.tif", 2)]
    assert paged(source, **options) == []


def test_a_job_that_sent_none_of_its_pdfs_goes_on_so(paged, caplog):
    journal, output = Path("paged/names.jsonl.journal"), Path("paged/names.jsonl")
    stored = output.read_bytes()
    journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:2]))
    output.unlink()
    assert (paged("paged/names.csv", prompt="{q}"), output.read_bytes()) == ([None], stored)
    assert "began without the files in 'file'" in caplog.text
    assert paged("paged/names.csv", prompt="{q}", overwrite=True) == [("c.pdf", 1), ("c.pdf", 2)] * 2


def test_a_released_batch_file_does_not_redo_a_row_that_names_a_video(monkeypatch):
    video = {"type": "video_url", "video_url": {"url": Path("photos/red.png").absolute().as_uri()}}
    line = {"custom_id": "v", "body": {"messages": [{"role": "user", "content": [video]}]}}

    async def answer(self, body, endpoint):
        return Outcome(200, {"choices": []})

    monkeypatch.setattr(LocalBackend, "__enter__", lambda self: self)
    monkeypatch.setattr(LocalBackend, "answer", answer)
    with Path("requests.jsonl").open("a") as file:
        file.write(f"\n{json.dumps(line)}\n")
    shutil.copy("requests.jsonl", "new.jsonl")

    def answered():
        return run("replies.jsonl").answered, vlm.run_batch("new.jsonl", "out.jsonl", "model").answered

    answered()
    os.utime("photos/red.png", (1, 1))
    assert answered() == (0, 1)


def test_a_released_job_goes_on_leaving_reasoning_in_the_text(tmp_path, monkeypatch):
    checkpoint = save_scripted(tmp_path / "thinker", THINKS)

    def load(reasoning_parser, **_):
        llm = ScriptedLLM(checkpoint, reasoning_parser=reasoning_parser)
        llm.script.say(*[think("Hm.") + "Red."] * 2)
        return llm

    def last_row(**options):
        vlm.run_batch("photos", output, "model", progress=False, **ENGINE, **KILLED["photos"][0], **options)
        return json.loads(output.read_text().splitlines()[-1])

    monkeypatch.setattr("vlm.batch.local.ServingLLM", load)
    output = Path("killed/photos.jsonl")
    resumed, anew = last_row(), last_row(overwrite=True)
    assert (resumed["reply"], resumed.get("reasoning")) == ("Hm.\n</think>\n\nRed.", None)
    assert (anew["reply"], anew["reasoning"]) == ("Red.", "Hm.")


def test_a_released_job_keeps_its_columns_when_its_server_now_splits_reasoning(monkeypatch):
    async def answer(self, body, endpoint):
        message = {"content": f"seed {body['seed']}", "reasoning": "Hm."}
        return Outcome(200, {"choices": [{"message": message, "finish_reason": "stop"}]})

    monkeypatch.setattr(LocalBackend, "__enter__", lambda self: self)
    monkeypatch.setattr(LocalBackend, "answer", answer)
    output = Path("killed/photos.jsonl")
    assert vlm.run_batch("photos", output, "model", progress=False, **ENGINE, **KILLED["photos"][0]).answered == 1
    assert output.read_bytes() == output.with_suffix(".finished.jsonl").read_bytes()
