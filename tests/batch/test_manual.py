"""The examples in the docs, with a stand-in for the engine."""

import re
import shlex
from pathlib import Path

import pytest

from tests.support.checkpoints import SMOLVLM
from tests.support.documents import pdf
from tests.support.photos import noise
from vlm.batch.local import LocalBackend
from vlm.batch.rows import Outcome
from vlm.cli import main

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL))


@pytest.mark.parametrize("page", ["batch.md", "tables.md"])
def test_the_examples_run(page, tmp_path, monkeypatch, capsys):
    async def answer(self, body, endpoint):
        return Outcome(200, {"choices": [{"message": {"content": "{}"}, "finish_reason": "stop"}]})

    monkeypatch.setattr(LocalBackend, "__enter__", lambda self: self)
    monkeypatch.setattr(LocalBackend, "answer", answer)
    monkeypatch.chdir(tmp_path)
    for folder in (SMOLVLM, "ibm-granite/granite-docling-258M", "photos", "reports"):
        Path(folder).mkdir(parents=True)
    noise(8, 8).save("photos/cat.jpg")
    Path("reports/a.pdf").write_bytes(pdf("one", "two"))
    Path("products.csv").write_text("image,category\nphotos/cat.jpg,cat\n")
    Path("requests.jsonl").write_text(blocks("batch.md", "json"))

    commands = blocks(page, "(?:ba)?sh").replace("\\\n", "").splitlines()
    assert {main(shlex.split(command)[1:]) for command in commands if command} == {0}
    exec(blocks(page, "python"), {})
    assert capsys.readouterr().out.splitlines()[-1].startswith("1 0")
