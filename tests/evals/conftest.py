import json
from pathlib import Path

import pytest

from vlm.cli import main

SHARED = Path(__file__).parents[3] / "shared" / "mmmu"


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs ../shared/mmmu")
    return SHARED


@pytest.fixture
def report(capsys):
    """Runs `vlm eval ... --json`, and returns what it printed."""

    def run(*words, status=0):
        actual = main(["eval", *map(str, words), "--json"])
        out, err = capsys.readouterr()
        assert actual == status, err
        return json.loads(out)

    return run


@pytest.fixture
def refusal(capsys):
    """Runs a `vlm eval` that must be refused, and returns the message."""

    def run(*words):
        assert main(["eval", *map(str, words)]) == 2
        return capsys.readouterr().err

    return run
