"""Runs that the first release wrote must open in every later one. Never edit the files in version_1/."""

import json
import shutil
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("version_1"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def stored(name):
    return json.loads(Path(name).read_text())


def assert_keeps(new, old):
    """A later release may add fields."""
    if isinstance(old, dict):
        for name in old.keys() - {"scored_by_version", "parser_version"}:
            assert_keeps(new[name], old[name])
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_keeps(*pair)
    else:
        assert new == (pytest.approx(old, rel=1e-12) if isinstance(old, float) else old)


@pytest.mark.parametrize("run", ["official", "mistral"])
def test_a_run_is_rescored_and_resumed(run, report):
    old, predictions = stored(f"{run}/report.json"), stored(f"{run}/predictions.json")
    assert_keeps(report("mmmu", "--rescore", run), old)

    # The model has no weights, so this fails if any question is asked again.
    flags = ["--data", "data", "--protocol", run, "--max-tokens", 16, "--max-image-edge", 512]
    old["settings"]["data"] = str(Path("data").resolve())
    assert_keeps(report("mmmu", "model", *flags, "-o", run, status=1), old)
    assert stored(f"{run}/predictions.json") == predictions


def test_runs_are_compared(report):
    assert_keeps(report("mmmu", "--compare", "official", "mistral"), stored("comparison.json"))
