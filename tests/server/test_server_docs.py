import re
from pathlib import Path

import pytest

from tests.support.photos import photo

pytestmark = pytest.mark.slow

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["server.md", "responses.md", "messages.md"])
def test_the_examples_run(server, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photo("chelsea").save("photo.jpg")
    examples, names = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL), {}
    assert examples
    for example in examples:
        exec(example.replace("http://127.0.0.1:8000", server.url).replace('"smol"', '"tiny"'), names)
