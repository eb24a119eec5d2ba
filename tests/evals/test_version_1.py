"""Runs that the first release wrote must open in every later one. Never edit the files in *version_1/."""

import json
import shutil
from pathlib import Path

import pytest

from vlm.batch.local import LocalBackend


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("version_1"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def stored(name):
    return json.loads(Path(name).read_text())


def assert_keeps(new, old):
    """A later release may add fields."""
    if isinstance(old, dict):
        for name in old.keys() - {"scored_by_version", "parser_version", "scorer_version"}:
            assert_keeps(new[name], old[name])
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_keeps(*pair)
    else:
        assert new == (pytest.approx(old, rel=1e-12) if isinstance(old, float) else old)


@pytest.mark.parametrize("run", ["official", "mistral"])
def test_a_run_is_rescored_and_resumed(run, report):
    old, predictions = stored(f"{run}/report.json"), stored(f"{run}/predictions.json")
    records = Path(run, "results.jsonl").read_bytes().splitlines()[1:]
    assert_keeps(report("mmmu", "--rescore", run), old)

    # The model has no weights, so this fails if any question is asked again.
    flags = ["--data", "data", "--protocol", run, "--max-tokens", 16, "--max-image-edge", 512]
    old["settings"]["data"] = str(Path("data").resolve())
    assert_keeps(report("mmmu", "model", *flags, "-o", run, status=1), old)
    assert stored(f"{run}/predictions.json") == predictions
    assert Path(run, "results.jsonl").read_bytes().splitlines()[1:] == records


def test_an_unfinished_run_is_finished(model, report, refusal):
    """The release's engine died after the first of three questions. The third lacks its image."""
    assert "unfinished" in refusal("mmmu", "--rescore", "unfinished")
    model.identity, model.replies = LocalBackend("model", max_image_edge=512).identity, [" 3 + 4 = 7."]
    flags = ["--data", "data", "--max-tokens", 16, "--max-image-edge", 512]
    result = report("mmmu", "model", *flags, "-o", "unfinished", status=1)

    text = "What is 3 + 4?\n\nReply with only the answer: one number, word or short phrase."
    messages = [{"role": "user", "content": [{"type": "text", "text": text}]}]
    assert model.bodies == [{"messages": messages, "temperature": 0, "max_tokens": 16, "seed": 614940059564775}]
    assert (result["seconds"], result["prompt_tokens"]) == (0.5 + model.SECONDS, 101)
    assert_keeps(result["by_subject"], stored("official/report.json")["by_subject"])
    assert stored("unfinished/predictions.json") == stored("official/predictions.json")


def test_only_a_released_run_leaves_reasoning_in_the_replies(model, report):
    told = []
    model.identity = LocalBackend("model", max_image_edge=512).identity
    model.use_version_1_replies = lambda: told.append(output)
    for output in ("new", "new", "unfinished", "unfinished"):
        report("mmmu", "model", "--data", "data", "--max-tokens", 16, "--max-image-edge", 512, "-o", output, status=1)
    assert told == ["unfinished"] * 2


def test_runs_are_compared(report):
    assert_keeps(report("mmmu", "--compare", "official", "mistral"), stored("comparison.json"))


def test_a_tables_run_is_rescored_and_resumed(model, report):
    shutil.copytree(Path(__file__).with_name("table_version_1"), "table")
    old = stored("table/report.json")
    assert_keeps(report("table", "--rescore", "table"), old)
    old["settings"]["data"] = str(Path("table/qa.csv").absolute())
    assert_keeps(report("table", "--data", "table/qa.csv", "--model", "m", "-o", "table"), old)
    assert not model.bodies
