import asyncio
import io
import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer

from tests.support.checkpoints import SMOLVLM
from tests.support.documents import edited, heic, pdf, tiff
from tests.support.photos import photo
from tests.support.server import VLM
from tests.support.videos import save_smolvlm2, save_video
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

        reason = question if question in ("length", "repetition") else "stop"
        output = SimpleNamespace(outputs=[CompletionOutput(0, "", [], finish_reason=reason)])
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


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Files of each kind, in the working folder."""
    monkeypatch.chdir(tmp_path)
    picture, report = photo("chelsea").resize((64, 48)), pdf("one", "two", "three")
    contents = {
        "report.pdf": report,
        "cut.pdf": report[:300],
        "locked.pdf": edited(report, lambda writer: writer.encrypt("secret")),
        "fax.tif": tiff(picture, picture),
        "cat.heic": heic(picture),
        "empty": b"",
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "cut.mp4").write_bytes(save_video(tmp_path / "clip.mp4", frames=12).read_bytes()[:500])
    return tmp_path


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


def test_documents_and_videos_stay_on_disk(llm, files):
    flags = "--video clip.mp4 --image report.pdf --image cat.heic --image fax.tif --pages 2-3"
    assert main(["chat", "m", *flags.split(), "Which?"]) == 0
    [([message], _)] = llm.requests
    assert message["content"][:-1] == [
        {"type": "image", "image": files / "report.pdf", "pages": "2-3"},
        {"type": "image", "image": (files / "cat.heic").read_bytes()},
        {"type": "image", "image": files / "fax.tif", "pages": "2-3"},
        {"type": "video", "video": files / "clip.mp4"},
    ]


def test_a_document_from_a_pipe(llm):
    reading, writing = os.pipe()
    os.write(writing, content := pdf("one", "two"))
    os.close(writing)
    with os.fdopen(reading):
        assert main(["chat", "m", "--image", f"/dev/fd/{reading}", "--pages", "2", "Which?"]) == 0
    assert llm.requests[0][0][0]["content"][0] == {"type": "image", "image": content, "pages": "2"}


def test_typed_pages_are_of_the_last_document(llm, files, capsys, monkeypatch):
    typed = ["/pages 1", "/image report.pdf", "/pages 3", "/image fax.tif", "/video clip.mp4", "/pages 3", "/pages 1"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join([*typed, "one", "/image report.pdf", "two"])))
    assert main(["chat", "m"]) == 0
    first, _, second = llm.requests[-1][0]
    assert [part.get("pages", part["type"]) for part in first["content"]] == ["3", "1", "video", "text"]
    assert "pages" not in second["content"][0]
    notices = capsys.readouterr().err
    assert all(text in notices for text in ("/pages needs a PDF", "of 3 pages", "/pages is 3, but fax.tif has 2 pages"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--image cut.pdf", "cut.pdf: the PDF"),
        ("--image locked.pdf", "locked.pdf: the PDF is encrypted"),
        ("--image empty", "empty: the file is empty"),
        ("--image .", ".: Is a directory"),
        ("--video gone.mp4", "gone.mp4: No such file"),
        ("--video cut.mp4", "cut.mp4: the video is cut off"),
        ("--video report.pdf", "report.pdf: the file is not a video"),
        ("--image report.pdf --pages 4-", "--pages is 4-, but report.pdf has 3 pages"),
        ("--image report.pdf --pages 0", "--pages must be page numbers"),
        ("--image cat.heic --pages 1", "--pages needs a PDF"),
        ("--sampling-params n=2", "n cannot be used"),
        ("--top-k 5 --sampling-params top_k=6", "disagree"),
    ],
)
def test_refusals_come_before_the_model_loads(files, capsys, monkeypatch, flags, message):
    monkeypatch.setitem(sys.modules, "vlm.sdk", None)
    assert main(["chat", "m", *flags.split(), "Hi"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("command", [["bench", "http://127.0.0.1:0"], ["verify", "."]])
@pytest.mark.parametrize(("name", "count"), [("report.pdf", 3), ("fax.tif", 2)])
def test_commands_that_take_one_picture_refuse_several_pages(files, capsys, command, name, count):
    assert main([*command, "--image", name]) == 2
    assert f"{name}: the file has {count} pages" in capsys.readouterr().err


@pytest.mark.parametrize(("reason", "notice"), [("length", "token limit"), ("repetition", "loop")])
def test_an_answer_that_is_cut_short_says_so(llm, capsys, reason, notice):
    main(["chat", "m", reason])
    assert notice in capsys.readouterr().err


@pytest.mark.slow
def test_kept_special_tokens_return_as_text_and_errors_name_the_file(files, capsys, monkeypatch):
    """Every answer is the image token, which as a token in the history would stand for an image that is not there."""
    (folder := files / "model").mkdir()
    image_token = Tokenizer.from_file(f"{save_smolvlm2(folder)}/tokenizer.json").token_to_id("<image>")
    typed = ["one", "/video clip.mp4", "two", "/image report.pdf", "refused", "/image cat.heic", "three"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(typed)))
    flags = "--image fax.tif --pages 2 --limit-mm-per-prompt image=2 --max-tokens 2 --keep-special-tokens"
    assert (
        main(["chat", "model", *flags.split(), "--sampling-params", json.dumps({"logit_bias": {image_token: 100}})])
        == 0
    )
    printed = capsys.readouterr()
    assert printed.out == "<image><image>\n" * 3
    assert "error: report.pdf: too many images: 3 pages" in printed.err


@pytest.mark.slow
def test_smolvlm_answers_about_a_photo(cat):
    command = [*VLM, "chat", SMOLVLM, "--max-image-edge", "512", "--image", cat, "What animal is this?"]
    result = subprocess.run([*command, "--max-tokens", "16"], stdout=subprocess.PIPE, text=True, check=True)
    (answer,) = result.stdout.splitlines()
    assert "cat" in answer.lower()
