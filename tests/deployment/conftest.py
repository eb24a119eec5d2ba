import pytest

from tests.deployment.manual import KEY, container
from tests.support.server import running_server


@pytest.fixture(scope="session")
def server(tiny_pixtral):
    """With the flags of the page's pod and of its proxy."""
    flags = f"--served-model-name tiny --api-key {KEY} --root-path /vlm --max-num-seqs 1"
    with running_server(tiny_pixtral, *container()["args"][1:], *flags.split()) as server:
        yield server
        assert "Traceback" not in server.log()
