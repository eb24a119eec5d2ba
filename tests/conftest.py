import functools
import os
import signal

import pytest
import torch

# Triton reads this as it is first imported, which transformers may cause.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from tests.support import checkpoints

# A shell's background job ignores Ctrl-C, and its children inherit that. Several tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

_LONGEST_FILES = ("test_compile.py", "test_smolvlm.py", "test_openapi.py", "test_playground.py")


def pytest_collection_modifyitems(items):
    """Files are dealt whole to the workers. One of these at the end would leave the other worker idle.

    Those with a browser would also starve the server tests beside them, which have deadlines.
    """
    items.sort(key=lambda item: item.path.name not in _LONGEST_FILES)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives the folder of one of `FAMILIES`, which is written when it is first asked for."""
    from tests.support.families import FAMILIES

    return functools.cache(lambda name: FAMILIES[name](tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def tiny_pixtral(tmp_path_factory):
    return checkpoints.save_pixtral(tmp_path_factory.mktemp("pixtral"))


@pytest.fixture(scope="session")
def tiny_idefics3(tmp_path_factory):
    return checkpoints.save_idefics3(tmp_path_factory.mktemp("idefics3"))


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return checkpoints.save_text_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session", params=["tiny_pixtral", "tiny_idefics3"])
def tiny_vision_model(request):
    return request.getfixturevalue(request.param)
