"""`vlm run-batch` on a table, with a real engine."""

import base64
import csv
import json

import pytest

import vlm
from tests.support.documents import edited, heic, pdf, tiff
from tests.support.photos import noise
from tests.support.server import running_server
from tests.support.videos import save_smolvlm2, save_video
from vlm.cli import main

SCHEMA = '{"type": "object", "properties": {"cat": {"type": "boolean"}}, "required": ["cat"]}'


@pytest.mark.slow
def test_a_csv_with_a_schema(tiny_idefics3, tmp_path, capsys):
    noise(40, 30).save(tmp_path / "a.JPG")
    (tmp_path / "broken.png").write_text("not an image")
    (tmp_path / "in.csv").write_text("photo,zip\na.JPG,007\nbroken.png,010\n")
    files = ["-i", str(tmp_path / "in.csv"), "-o", str(tmp_path / "out.csv")]
    command = ["run-batch", *files, "--schema", SCHEMA, "--max-tokens", "40", "--prompt"]

    assert main([*command, "{city}", "--model", "no/such-model"]) == 2
    assert "'photo', 'zip'" in capsys.readouterr().err

    assert main([*command, "A cat in {zip}?", "--model", str(tiny_idefics3)]) == 0
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        good, bad = csv.DictReader(file)
    assert good.pop("cat") in ("true", "false")
    assert good == {"photo": "a.JPG", "zip": "007", "reply": "", "finish_reason": "stop", "error": ""}
    assert (bad["zip"], bad["cat"]) == ("010", "")
    assert "image" in bad["error"]


@pytest.fixture(scope="module")
def watcher(tmp_path_factory):
    """A model that takes videos too, and its server."""
    with running_server(model := save_smolvlm2(tmp_path_factory.mktemp("smolvlm2"))) as server:
        yield model, server.url


@pytest.mark.slow
def test_an_error_row_names_its_file_in_the_same_words_with_a_url(watcher, tmp_path, caplog):
    noise(400, 300).save(tmp_path / "good.jpg")
    photo = (tmp_path / "good.jpg").read_bytes()
    bad = {"cut.jpg": photo[:2000], "empty.png": b"", "notes.png": b"text", "phone.heic": b"\0\0\0\x18ftypheic"}
    document, clip = pdf("one", "two"), save_video(tmp_path / "good.mp4", 12).read_bytes()
    bad |= {"cut.pdf": document[:-400], "empty.pdf": b"", "notes.pdf": b"text", "cut.tif": tiff(noise(64, 64))[:999]}
    bad |= {"locked.pdf": edited(document, lambda writer: writer.encrypt("secret"))}
    bad |= {"cut.mp4": clip[:999], "empty.mp4": b"", "notes.mp4": b"text"}
    good = {"good.pdf": document, "good.tif": tiff(noise(9, 9), noise(8, 8)), "good.heic": heic(noise(64, 64))}
    for name, content in (bad | good).items():
        (tmp_path / name).write_bytes(content)
    names = [*bad, "gone.png", "gone.pdf", "gone.mp4"]
    cells = [*names, "x" * 99_999, *(base64.b64encode(data).decode() for data in (photo[:2000], photo))]
    (tmp_path / "in.csv").write_text("\n".join(["image", *good, "good.mp4", *cells]))

    def errors(output, **options):
        options |= {"prompt": "?", "image_columns": "image", "sampling_params": {"max_tokens": 1}}
        vlm.run_batch(tmp_path / "in.csv", output, **options)
        found = [json.loads(line)["error"] for line in output.read_text().splitlines()]
        assert found[:6] == [None] * 6  # four pages, a photo and a clip
        return found[6:]

    *named, long, cut, whole = local = errors(tmp_path / "local.jsonl", model=watcher[0])
    assert [error.partition(": ")[0] for error in named] == names
    assert (len(long) < 200, cut, whole) == (True, "image 1 of the row: the image is corrupt or truncated", None)
    assert dict(zip(names, named, strict=True))["empty.pdf"] == "empty.pdf: the file is empty"
    assert "17 of 24 rows failed" in caplog.text
    assert errors(tmp_path / "remote.jsonl", url=watcher[1]) == local


@pytest.mark.slow
@pytest.mark.parametrize("remote", [False, True])
def test_a_batch_file_may_hold_file_parts(remote, watcher, tmp_path):
    def line(name, *pages, **selection):
        file = {
            "filename": "a.pdf",
            "file_data": f"data:application/pdf;base64,{base64.b64encode(pdf(*pages)).decode()}",
        }
        messages = [{"role": "user", "content": [{"type": "file", "file": file | selection}]}]
        return {"custom_id": name, "body": {"messages": messages, "max_tokens": 2, "temperature": 0}}

    lines = [line("both", "one", "two"), line("chosen", "one", "two", pages=2), line("alone", "two")]
    vlm.run_batch(lines, output := tmp_path / "out.jsonl", **({"url": watcher[1]} if remote else {"model": watcher[0]}))
    both, chosen, alone = (json.loads(line)["response"]["body"] for line in output.read_text().splitlines())
    assert both["usage"]["prompt_tokens"] > chosen["usage"]["prompt_tokens"] == alone["usage"]["prompt_tokens"]
    assert chosen["choices"][0]["message"] == alone["choices"][0]["message"]
