import pytest

from tests.support.server import running_server


@pytest.fixture(scope="session")
def server(tiny_pixtral):
    """One sequence at a time, and no image URL that a test can generate is ever looked up."""
    flags = (
        "--served-model-name tiny org/alias --limit-mm-per-prompt image=2 --max-model-len 2K --max-image-edge 128 "
        "--max-num-seqs 1 --max-queued-requests 3 --allowed-media-domains never-generated-5f3a9c.invalid"
    )
    with running_server(tiny_pixtral, *flags.split(), trace_imports=True) as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client
