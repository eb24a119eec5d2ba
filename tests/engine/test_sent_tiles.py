"""A tile's pixels cross to an engine's process once, and every request is whole again when it gets there."""

import asyncio
import random
from collections import Counter

import pytest

from tests.support.photos import noise, user
from vlm import LLM, AsyncLLM, SamplingParams
from vlm.config import EngineConfig
from vlm.engine.executor.ipc import Channel
from vlm.engine.host import image_allowance
from vlm.engine.messages import Request
from vlm.engine.sent_tiles import SentTiles
from vlm.prompt import ImageSpan, Prompt, Tile

GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, logprobs=0)


def pixel_bytes(request):
    return sum(len(span.tile.pixels) for span in request.prompt.spans)


@pytest.mark.parametrize("capacity", [0, 9000, 30_000, 10**7])
def test_both_sides_agree_through_any_evictions(capacity):
    rng, client, engine, whole, sent = random.Random(0), SentTiles(capacity), SentTiles(capacity), 0, 0
    tiles = [Tile.of(side, side, rng.randbytes(3 * side * side)) for side in range(4, 64, 5)]
    for _ in range(500):
        spans = [ImageSpan(tile, [slot]) for slot, tile in enumerate(rng.choices(tiles, k=rng.randrange(6)))]
        request = Request("", Prompt([0] * 6, spans), GREEDY, cache_salt=rng.choice([None, "a"]))
        stripped = client.strip(request)
        assert engine.restore(stripped) == request
        whole, sent = whole + pixel_bytes(request), sent + pixel_bytes(stripped)
    assert sent < whole if capacity else sent == whole
    if capacity == 10**7:
        assert sent == 2 * sum(len(tile.pixels) for tile in tiles)  # once for each salt


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.families)])
def test_a_tile_that_was_not_sent_again_is_encoded_again(tiny_pixtral, monkeypatch, replicas):
    """No encoding or block is kept, and the pool is so small that sequences are preempted."""
    options = {"mm_encoder_cache_gb": 0, "enable_prefix_caching": False, "max_model_len": 128, "speculation": False}
    chats = [[user(noise(64, 48, index % 2), f"Question {index}")] for index in range(8)]
    with LLM(tiny_pixtral, **options) as llm:
        expected = [output.outputs[0] for output in llm.chat(chats, GREEDY)]
    sent, stats, send = Counter(), [], Channel.send

    def counting(channel, message):
        if isinstance(message, Request):
            sent[channel, message.cache_salt] += pixel_bytes(message)
        send(channel, message)

    async def answers(llm, salt):
        outputs = await asyncio.gather(*(llm.chat(chat, GREEDY, cache_salt=salt) for chat in chats))
        return [output.outputs[0] for output in outputs]

    class Observer:
        on_stats = staticmethod(stats.append)
        track = on_replica_lost = staticmethod(lambda _: None)

    monkeypatch.setattr(Channel, "send", counting)
    with AsyncLLM(tiny_pixtral, num_gpu_blocks_override=8, data_parallel_size=replicas, **options) as llm:
        llm._dispatcher.watch(Observer)
        for salt in (None, None, "other"):
            for ours, theirs in zip(asyncio.run(answers(llm, salt)), expected, strict=True):
                assert ours.token_ids == theirs.token_ids
                assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob, abs=1e-3)
    assert any(each.preemptions for each in stats)
    assert len(sent) == 2 * replicas and set(sent.values()) <= {count * 64 * 48 * 3 for count in (1, 2)}


@pytest.mark.parametrize(
    ("given", "host_gib", "gib"), [(None, 0, 0.05), (None, 20, 1), (None, 1000, 4), (0, 1000, 0), (8, 0, 8)]
)
def test_the_default_cache_grows_with_a_gpu_hosts_memory(given, host_gib, gib):
    config = EngineConfig(model="any", mm_processor_cache_gb=given)
    assert config.image_cache_bytes(image_allowance(host_gib * 2**30)) == int(gib * 2**30)
