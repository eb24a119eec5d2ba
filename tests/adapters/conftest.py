import pytest

from tests.support.processes import forked_ranks


@pytest.fixture(scope="module", autouse=True)
def quick_ranks():
    with forked_ranks():
        yield
