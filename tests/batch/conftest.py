import csv
import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import vlm
from vlm.batch.local import LocalBackend
from vlm.batch.rows import Outcome


class EchoedJobs:
    """Runs jobs whose engine replies with what it was asked: each file's name or size, its pages, and the prompt."""

    def __init__(self):
        self.bodies, self.replies, self.summary = [], [], None

    async def answer(self, body, endpoint):
        def word(part):
            if part["type"] == "text":
                return part["text"]
            url, pages = part[part["type"]]["url"], part[part["type"]].get("pages")
            name = url.name if isinstance(url, Path) else url if isinstance(url, str) else "bytes"
            return "video:" * (part["type"] == "video_url") + name + (f"#{pages}" if pages else "")

        self.bodies.append(body)
        self.replies.append(reply := " ".join(map(word, body["messages"][-1]["content"])))
        return Outcome(200, {"choices": [{"message": {"content": reply}, "finish_reason": "stop"}]})

    def __call__(self, input, output="out.jsonl", prompt="?", **options):
        """The rows of the output."""
        self.bodies, self.replies = [], []
        self.summary = vlm.run_batch(input, output, "model", prompt=prompt, progress=False, **options)
        if output.endswith(".parquet"):
            return pq.read_table(output).to_pylist()
        with Path(output).open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file) if output.endswith(".csv") else map(json.loads, file))


@pytest.fixture
def echoed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jobs = EchoedJobs()
    monkeypatch.setattr(LocalBackend, "identity", lambda self: {"model": "echo"})
    monkeypatch.setattr(LocalBackend, "__enter__", lambda self: self)
    monkeypatch.setattr(LocalBackend, "answer", lambda self, body, endpoint: jobs.answer(body, endpoint))
    return jobs
