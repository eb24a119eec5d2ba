import re
from pathlib import Path

import pytest

from tests.support.photos import photo

MANUAL = Path(__file__).parents[2] / "docs" / "sdk.md"


@pytest.mark.slow
def test_the_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    photo("chelsea").save("photo.jpg")
    exec("\n".join(re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)), {})
    printed = capsys.readouterr().out
    assert "Animal(kind='cat')" in printed
