import pytest

from tests.apis.wire import KEYS, Wire
from tests.support.scripted import save_scripted, scripted_server
from vlm.server.options import ServerOptions

CONTEXT = 2048


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    return save_scripted(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="package")
def served(tmp_path_factory):
    options = ServerOptions(api_keys=KEYS, max_stored_responses=8, stats_interval=None)
    folder = tmp_path_factory.mktemp("apis")
    with scripted_server(folder, server_options=options, max_model_len=CONTEXT, max_image_edge=64) as server:
        yield server


@pytest.fixture(scope="package")
def wire(served):
    with Wire(served) as wire:
        yield wire
