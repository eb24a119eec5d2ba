"""`vlm run-batch` on a table, with a real engine."""

import csv

import pytest

from tests.support.photos import noise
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
