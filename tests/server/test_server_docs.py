import re
from pathlib import Path

import pytest

from tests.support.photos import photo

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[2] / "docs" / "server.md"


def test_the_examples_run(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photo("chelsea").save("photo.jpg")
    examples, names = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL), {}
    assert examples
    for example in examples:
        exec(example.replace("http://127.0.0.1:8000", server.url).replace('"smol"', '"tiny"'), names)
