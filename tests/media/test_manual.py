import re
from pathlib import Path

from tests.support.checkpoints import SMOLVLM
from tests.support.photos import noise

MANUAL = Path(__file__).parents[2] / "docs" / "images.md"


def test_the_example_runs(tiny_idefics3, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    noise(300, 200).save("photo.jpg")
    [example] = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    exec(example.replace(SMOLVLM, tiny_idefics3), {})
    assert capsys.readouterr().out.startswith("[4] ")
