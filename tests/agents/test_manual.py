"""The examples of the manual, as they are written."""

import re
from pathlib import Path

import pytest

from benchmarks.agent_loop import print_table, run_loop
from tests.agents.clients import KEY
from tests.support.photos import noise
from tests.support.scripted import MODEL, call, think
from vlm.bench import Pictures, Server

pytestmark = pytest.mark.slow

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "agents.md").read_text()
PYTHON = r"```python\n(.*?)```"
EXAMPLES = dict(re.findall(rf"### (\S+)\n\n{PYTHON}", PAGE, re.DOTALL))


def run(code, server):
    code, count = re.subn(r"http://127\.0\.0\.1:8000", server.url, code)
    assert count == 1
    exec(re.sub(r"Qwen/[\w-]+", MODEL, code).replace('"unused"', repr(KEY)), {})


@pytest.mark.parametrize("client", ["openai", "openai-agents", "pydantic-ai", "anthropic", "LangChain"])
def test_each_clients_example_shows_the_model_a_screenshot(scripted, client, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    noise(64, 64).save("screen.png")
    scripted.script.say(think("Look.") + call("screenshot"), think("Hm.") + "Only noise.")
    run(re.search(PYTHON, PAGE, re.DOTALL)[1] + EXAMPLES[client], scripted)
    assert capsys.readouterr().out.endswith("Only noise.\n")
    assert [len(prompt.spans) for prompt in scripted.script.prompts] == [0, 1]


def test_the_example_of_reasoning(scripted, capsys):
    scripted.script.say(think("Hm.") + "9.8")
    run(re.search(PYTHON, (DOCS / "reasoning.md").read_text(), re.DOTALL)[1], scripted)
    assert capsys.readouterr().out == "Hm.\n9.8\n"


def test_the_benchmark_has_a_row_for_each_turn(scripted, capsys):
    scripted.script.say()
    loops = run_loop({"vlm": Server.connect(scripted.url, api_key=KEY)}, Pictures((64, 64)), turns=3, max_tokens=2)
    print_table([loops])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [len(prompt.spans) for prompt in scripted.script.prompts] == [int(row[0]) for row in rows] == [1, 2, 3]
    assert [int(row[2]) for row in rows] == [len(prompt.token_ids) for prompt in scripted.script.prompts]
    assert 0 < int(rows[1][3]) < int(rows[2][3])
