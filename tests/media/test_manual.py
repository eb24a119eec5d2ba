import re
from pathlib import Path

from tests.support.checkpoints import SMOLVLM
from tests.support.documents import pdf
from tests.support.photos import noise

MANUAL = Path(__file__).parents[2] / "docs" / "images.md"


def test_the_example_runs(tiny_idefics3, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    noise(300, 200).save("photo.jpg")
    [example] = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    exec(example.replace(SMOLVLM, tiny_idefics3), {})
    assert capsys.readouterr().out.startswith("[4] ")


def test_the_example_for_documents_runs(tiny_idefics3, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("paper.pdf").write_bytes(pdf("One", "Two", "Three", "Four"))
    [example] = re.findall(r"```python\n(.*?)```", MANUAL.with_name("documents.md").read_text(), re.DOTALL)
    exec(example.replace("ibm-granite/granite-docling-258M", tiny_idefics3).replace("4096", "4"), {})
    assert capsys.readouterr().out.startswith("[40] ")
