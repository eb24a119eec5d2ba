import asyncio
import io
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.support.checkpoints import SMOLVLM
from tests.support.photos import photo
from tests.support.server import VLM
from vlm.cli import main
from vlm.errors import RequestError
from vlm.outputs import CompletionOutput, Delta


class ScriptedLLM:
    """Stands in for AsyncLLM. It echoes each question, unless the question says to fail."""

    def __init__(self):
        self.sampling_defaults = {"temperature": 0.7, "repetition_penalty": 1.1}
        self.requests = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def chat(self, messages, sampling_params):
        self.requests.append((messages, sampling_params))
        question = messages[-1]["content"][-1]["text"]

        async def deltas():
            if question == "refuse":
                raise RequestError("too long")
            yield Delta(0, f" echo {question}")
            if question == "interrupt":
                signal.raise_signal(signal.SIGINT)
                await asyncio.Event().wait()

        output = SimpleNamespace(outputs=[CompletionOutput(0, "", [], finish_reason="stop")])
        return SimpleNamespace(deltas=deltas, abort=lambda: None, output=output)


@pytest.fixture
def llm(monkeypatch):
    llm = ScriptedLLM()
    monkeypatch.setitem(sys.modules, "vlm.sdk", SimpleNamespace(AsyncLLM=lambda **_: llm))
    return llm


@pytest.fixture
def cat(tmp_path):
    photo("chelsea").save(path := tmp_path / "my cat.jpg")
    return path


def outline(messages):
    """Each turn as its text, after a star for each image."""
    contents = (message["content"] for message in messages)
    return [c if isinstance(c, str) else "".join(part.get("text", "*") for part in c) for c in contents]


@pytest.mark.parametrize("model", [["m"], ["--model", "m"]])
def test_one_question_is_greedy_and_carries_every_image(llm, cat, capsys, model):
    assert main(["chat", *model, "--image", str(cat), "--image", str(cat), "- which?", "--max-tokens", "9"]) == 0
    ((messages, params),) = llm.requests
    assert outline(messages) == ["**- which?"]
    assert (params.temperature, params.max_tokens, params.repetition_penalty) == (0, 9, 1.1)
    assert capsys.readouterr().out == "echo - which?\n"


def test_an_answer_cannot_control_the_terminal(llm, capsys):
    main(["chat", "m", "a\x1b]0;title\x07b\x9b2J\rc\n\té"])
    assert capsys.readouterr().out == "echo a]0;titleb2Jc\n\té\n"


def test_an_interactive_chat_keeps_its_history_through_mishaps(llm, cat, capsys, monkeypatch):
    typed = ["one", "/image gone.png", "refuse", "", f"/image '{cat}'", "interrupt", "/what", "two", "/clear", "three"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join([*typed, "/quit", "never"])))
    assert main(["chat", "m", "--image", str(cat), "--system-prompt", "Be brief."]) == 0
    *_, before_clear, after_clear = (outline(messages) for messages, _ in llm.requests)
    assert before_clear == ["Be brief.", "*one", "echo one", "*interrupt", "echo interrupt", "two"]
    assert after_clear == ["Be brief.", "three"]
    printed = capsys.readouterr()
    assert printed.out == "echo one\necho interrupt\necho two\necho three\n"
    assert all(notice in printed.err for notice in ("gone.png: No such file", "too long", "[stopped]"))


@pytest.mark.slow
def test_smolvlm_answers_about_a_photo(cat):
    command = [*VLM, "chat", SMOLVLM, "--max-image-edge", "512", "--image", cat, "What animal is this?"]
    result = subprocess.run([*command, "--max-tokens", "16"], stdout=subprocess.PIPE, text=True, check=True)
    (answer,) = result.stdout.splitlines()
    assert "cat" in answer.lower()
