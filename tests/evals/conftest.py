import json
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from vlm.batch.rows import Outcome
from vlm.cli import main

SHARED = Path(__file__).parents[3] / "shared" / "mmmu"


class Scripted:
    """Stands in for the engine. Gives its replies in order, and then the last one."""

    SECONDS = 0.5  # that each reply takes, on the clock that the evaluation reads
    concurrency = 1

    def __init__(self):
        self.replies, self.bodies, self.now = ["B"], [], 0

    def identity(self):
        return {"model": "scripted"}

    def session(self):
        return nullcontext()

    async def answer(self, body, endpoint):
        self.now += self.SECONDS
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        if isinstance(reply, Exception):
            raise reply
        self.bodies.append(body)
        if isinstance(reply, Outcome):
            return reply
        if reply is None:
            return Outcome.failure("too many tokens")
        return Outcome(200, {"choices": [{"message": {"content": reply}, "finish_reason": "stop"}]})


@pytest.fixture
def model(monkeypatch):
    scripted = Scripted()
    monkeypatch.setattr("vlm.batch.local.LocalBackend", lambda **_: scripted)
    monkeypatch.setattr("vlm.evals.job.time", SimpleNamespace(perf_counter=lambda: scripted.now))
    return scripted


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
