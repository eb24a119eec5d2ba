import pytest

from tests.agents.clients import KEY
from tests.support.scripted import THINKS, scripted_server
from vlm.server.options import ServerOptions


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    for name in ("OPENAI_AGENTS_DISABLE_TRACING", "PYDANTIC_AI_NO_VERSION_CHECK"):
        monkeypatch.setenv(name, "1")


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """A thinking model, behind a key."""
    options = ServerOptions(api_keys=[KEY], stats_interval=None)
    with scripted_server(tmp_path_factory.mktemp("scripted"), THINKS, options) as server:
        yield server
