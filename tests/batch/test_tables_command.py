"""`vlm run-batch` on a table, with a real engine."""

import base64
import csv
import json

import pytest

import vlm
from tests.support.photos import noise
from tests.support.server import running_server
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


@pytest.mark.slow
def test_an_error_row_names_its_file_in_the_same_words_with_a_url(tiny_idefics3, tmp_path, caplog):
    noise(400, 300).save(tmp_path / "good.jpg")
    photo = (tmp_path / "good.jpg").read_bytes()
    bad = {"cut.jpg": photo[:2000], "empty.png": b"", "notes.png": b"text", "phone.heic": b"\0\0\0\x18ftypheic"}
    for name, content in bad.items():
        (tmp_path / name).write_bytes(content)
    names = [*bad, "gone.png"]
    cells = [*names, "x" * 99_999, *(base64.b64encode(data).decode() for data in (photo[:2000], photo))]
    (tmp_path / "in.csv").write_text("\n".join(["image", *cells]))

    def errors(output, **options):
        vlm.run_batch(tmp_path / "in.csv", output, prompt="?", sampling_params={"max_tokens": 1}, **options)
        return [json.loads(line)["error"] for line in output.read_text().splitlines()]

    *named, long, cut, good = local = errors(tmp_path / "local.jsonl", model=tiny_idefics3)
    assert [error.partition(": ")[0] for error in named] == names
    assert (len(long) < 200, cut, good) == (True, "image 1 of the row: the image is corrupt or truncated", None)
    assert "7 of 8 rows failed" in caplog.text
    with running_server(tiny_idefics3) as server:
        assert errors(tmp_path / "remote.jsonl", url=server.url) == local
