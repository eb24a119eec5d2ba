"""Each client on its default API, against real weights. SmolVLM was not trained for tools, so it is made to call."""

import io

import pytest

from tests.agents.clients import CLIENTS, KEY, Task
from tests.support.checkpoints import SMOLVLM
from tests.support.photos import photo
from tests.support.server import running_server

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"]),
    pytest.mark.parametrize(
        "client", ["openai-responses", "openai-agents", "pydantic-ai-responses", "anthropic", "langchain-chat"]
    ),
]


@pytest.fixture(scope="module")
def smolvlm():
    flags = "--max-image-edge", "512", "--api-key", KEY, "--override-generation-config", '{"temperature": 0}'
    with running_server(SMOLVLM, *flags) as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def cat():
    photo("chelsea").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_a_question_about_a_photo(smolvlm, cat, client, stream):
    task = Task(smolvlm.url, SMOLVLM, stream, "Which animal is this? Answer in one word.", cat)
    assert "cat" in CLIENTS[client](task).answer.lower()


def test_a_question_that_only_the_screenshot_answers(smolvlm, cat, client, stream):
    question = "Which animal is in the left window? Answer in one word."
    task = Task(smolvlm.url, SMOLVLM, stream, question, screens={"left": cat, "right": cat}, forced=True)
    assert "cat" in CLIENTS[client](task).answer.lower()
    assert task.windows
