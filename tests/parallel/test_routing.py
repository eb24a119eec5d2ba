"""Which replica gets a request."""

import itertools
import tracemalloc

import pytest

from vlm import SamplingParams
from vlm.config import EngineConfig
from vlm.engine.messages import Request
from vlm.engine.replicas import Router
from vlm.prompt import ImageSpan, Prompt, Tile

IDS = map(str, itertools.count())


def new_router(kv_blocks=1000, **options):
    return Router(EngineConfig(model="any", **options), 16 * 16, [kv_blocks] * 2)


def text(token, length=40, **settings):
    return Request(next(IDS), Prompt([token] * length), SamplingParams(**{"max_tokens": 32} | settings))


def image(name, opening=1, length=100):
    """1,024 patches, in 64 tokens."""
    span = ImageSpan(Tile(str(name).encode(), 512, 512, b""), list(range(4, 68)))
    return Request(next(IDS), Prompt([opening] * 4 + [0] * (length - 4), [span]), SamplingParams(max_tokens=32))


def served(router, request):
    replica = router.assign(request)
    router.finish(request.id)
    return replica


@pytest.mark.parametrize("names", [range(8), [0] * 8], ids=["distinct", "identical"])
def test_equal_requests_split_evenly(names):
    router = new_router()
    assert sorted(router.assign(image(name)) for name in names) == [0] * 4 + [1] * 4


def test_an_image_weighs_as_much_as_many_short_texts():
    router = new_router()
    assert [router.assign(request) for request in (image(0), *map(text, range(2, 12)))] == [0] + [1] * 10


def test_a_follow_up_goes_to_its_prefix_and_a_known_image_to_its_tiles():
    router = new_router()
    assert [served(router, request) for request in (image(0), image(1), text(5), text(6))] == [0, 1, 0, 1]
    assert [served(router, image(name, length=200)) for name in (1, 1, 0, 0)] == [1, 1, 0, 0]
    assert [served(router, image(name, opening=2)) for name in (0, 1, 1)] == [0, 1, 1]
    assert [served(router, text(token, 80)) for token in (6, 5, 5)] == [1, 0, 0]


@pytest.mark.parametrize(("backlog", "expected"), [(500, 0), (5000, 1)])
def test_a_cache_is_worth_a_short_wait_but_not_a_long_one(backlog, expected):
    router = new_router()
    assert [served(router, image(0)), served(router, text(5)), router.assign(text(6, backlog))] == [0, 1, 0]
    assert router.assign(image(0)) == expected


def test_caches_that_are_off_attract_nothing():
    router = new_router(enable_prefix_caching=False, mm_encoder_cache_gb=0)
    assert [served(router, image(0)) for _ in range(4)] == [0, 1, 0, 1]


def test_load_falls_to_nothing_however_a_request_ends():
    router, running, waiting = new_router(), text(2, n=2), image(0)
    router.assign(running)
    router.assign(waiting)
    assert router.loads == {0: 40 + 2 * 32, 1: 100 + 1024 + 32}
    for _ in range(2):
        router.prefilled(running.id)
        router.finish(running.id, 1)
        router.finish(waiting.id)
        assert router.loads == {0: 32, 1: 0}
    router.finish(running.id, 0)
    assert (router.loads, router.replica_of(running.id)) == ({0: 0, 1: 0}, None)


def test_a_removed_replica_gives_up_its_requests_and_gets_no_more():
    router, requests = new_router(), [image(name) for name in range(4)]
    for request in requests:
        router.assign(request)
    assert router.remove(1) == [requests[1].id, requests[3].id]
    assert [router.assign(image(name)) for name in range(4)] == [0] * 4


def test_memory_levels_off():
    router = new_router(kv_blocks=50)
    tracemalloc.start()
    try:
        for name in range(2000):
            served(router, image(name))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 300_000


@pytest.mark.parametrize(
    "prompt",
    [Prompt([1] * 40), Prompt([1] * 5, [ImageSpan(Tile(b"key", 512, 512, b""), [1, 2, 3])])],
    ids=["blocks", "tiles"],  # the second is shorter than a block
)
def test_a_request_is_drawn_only_to_what_its_own_salt_has_cached(prompt):
    router, replicas = Router(EngineConfig(model="any"), 16 * 16, [100] * 3), []
    for salt in (None, "a", "b", "b", "a", None):
        replicas.append(router.assign(Request("id", prompt, SamplingParams(), cache_salt=salt)))
        router.finish("id")
    assert replicas == [0, 1, 2, 2, 1, 0]
