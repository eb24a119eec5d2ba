import socket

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


@pytest.fixture(autouse=True)
def only_this_machine(monkeypatch):
    """A client that fell back on its maker's URL would send the conversation there."""
    look_up, others = socket.getaddrinfo, []

    def only_loopback(host, *arguments, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            others.append(host)
            raise socket.gaierror(f"{host!r} is not the test's server")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    yield
    assert not others


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """A thinking model, behind a key."""
    options = ServerOptions(api_keys=[KEY], stats_interval=None)
    with scripted_server(tmp_path_factory.mktemp("scripted"), THINKS, options) as server:
        yield server
