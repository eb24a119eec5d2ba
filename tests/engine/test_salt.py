"""Routing under `cache_salt`. The caches themselves are checked through a server's metrics."""

import pytest

from vlm import SamplingParams
from vlm.config import EngineConfig
from vlm.engine.messages import Request
from vlm.engine.replicas import Router
from vlm.prompt import ImageSpan, Prompt, Tile

TEXT = Prompt([1] * 40)
IMAGE = Prompt([1] * 5, [ImageSpan(Tile(b"key", 512, 512, b""), [1, 2, 3])])  # shorter than a block


@pytest.mark.parametrize("prompt", [TEXT, IMAGE], ids=["blocks", "tiles"])
def test_a_request_is_drawn_only_to_what_its_own_salt_has_cached(prompt):
    router, replicas = Router(EngineConfig(model="any"), 16 * 16, [100] * 3), []
    for salt in (None, "a", "b", "b", "a", None):
        replicas.append(router.assign(Request("id", prompt, SamplingParams(), cache_salt=salt)))
        router.finish("id")
    assert replicas == [0, 1, 2, 2, 1, 0]
