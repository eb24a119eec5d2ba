"""Each of `FAMILIES` against transformers, under each layout, chunking and number format."""

import json
import math
import shutil
from functools import cache

import pytest

from tests.support.drafts import engine_of
from tests.support.families import FAMILIES, PLAIN, full_only, takes_images, takes_video
from tests.support.oracle import Oracle
from tests.support.photos import noise
from tests.support.same import Trace, assert_same, traced
from tests.support.videos import pan, save_video, watching
from vlm import LLM
from vlm.cli import main
from vlm.config import EngineConfig
from vlm.engine.capacity.planner import forecast

WIDE, TALL = noise(150, 70), noise(60, 170, 1)
QUESTION = "What is in this picture? Describe the weather, then compare the two images. "
LONG = "".join(f"{number} {QUESTION[: 7 * number]}" for number in range(10))  # several windows
ANSWER = {"role": "assistant", "content": "Noise."}

every_family = pytest.mark.parametrize("family", FAMILIES)
oracle_of = cache(Oracle)


@pytest.fixture
def model(saved, family):
    return saved(family)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return save_video(tmp_path_factory.mktemp("clip") / "clip.mp4", pan(33, (90, 60)))


@pytest.fixture
def chats(model, clip):
    """The first is what the second follows up."""
    if not takes_images(model):
        turns = [[{"role": "user", "content": text}] for text in (2 * QUESTION, "And why?", "Hi", LONG)]
        return [turns[0], [*turns[0], ANSWER, *turns[1]], *turns[2:]]
    first, video = watching(WIDE, QUESTION), [watching(TALL, clip, "What happens?")] * takes_video(model)
    two = watching("Compare ", TALL, WIDE, " please.")
    return [first, [*first, ANSWER, *watching("And ", TALL)], two, watching(LONG), *video]


def check(llm, model, chats, tokens=12, dtype="float32"):
    outputs = llm.chat(chats, traced(tokens))
    for output, chat in zip(outputs, chats, strict=True):
        oracle_of(model).check(output, chat, dtype)
    return outputs


def check_under_pressure(model, chats, **layout):
    """Tiny chunks and blocks, in a pool that the batch outgrows; then cache hits, and several choices."""
    oracle = oracle_of(model)
    longest = max(len(oracle.inputs(chat)[0]) for chat in chats) + 40
    pool = {"block_size": 4, "max_model_len": longest, "num_gpu_blocks_override": longest // 4 + 1}
    with LLM(model, max_num_batched_tokens=13, **pool, **layout) as llm:
        check(llm, model, chats, 40)
        for _ in range(2):
            # Together the choices are longer than the pool, so one must give way.
            [output] = llm.chat(chats[2], traced(40, temperature=1, seed=0, n=longest // 40 + 2))
        assert engine_of(llm).scheduler.preemptions
        [first], [second] = (check(llm, model, [chat], 4) for chat in chats[:2])
    assert second.num_cached_tokens > len(first.prompt_token_ids) // 2
    prompt, pixels = oracle.inputs(chats[2])
    for choice in output.outputs[-2:]:
        reply = list(choice.token_ids)
        assert_same(choice, Trace(reply, list(oracle.logprobs(prompt, reply[:-1], pixels)[-len(reply) :])))


@every_family
@pytest.mark.parametrize(
    ("kernels", "dtype"),
    [
        ("native", "float32"),
        full_only("reference", "float32"),
        full_only("native", "bfloat16"),
        full_only("native", "float16"),
    ],
)
def test_one_rank(model, chats, kernels, dtype):
    with LLM(model, kernels=kernels, device="cpu", dtype=dtype) as llm:
        outputs = check(llm, model, chats, dtype=dtype)
        assert llm.get_tokenizer().encode(QUESTION) == oracle_of(model).tokenizer.encode(QUESTION)
    assert len({token for output in outputs for token in output.outputs[0].token_ids}) > 4


@pytest.mark.parametrize("family", [full_only(name) if name in PLAIN else name for name in FAMILIES])
@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({}, id="alone"),
        full_only({"tensor_parallel_size": 2}, id="tp2"),
        full_only({"tensor_parallel_size": 3}, id="tp3"),
        full_only({"pipeline_parallel_size": 2}, id="pp2"),
        full_only({"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "mm_encoder_tp_mode": "data"}, id="tp2pp2"),
    ],
)
def test_chunks_preemption_choices_and_cache_hits(model, chats, layout):
    check_under_pressure(model, chats, **layout)


@every_family
@pytest.mark.families
def test_chunks_of_one_token(model, chats):
    with LLM(model, max_num_batched_tokens=1, max_num_seqs=1) as llm:
        check(llm, model, chats[:3], 4)


@every_family
@pytest.mark.families
def test_the_triton_kernels(model, chats):
    """Without a GPU they are interpreted, which is slow."""
    pytest.importorskip("triton")
    with LLM(model, kernels="triton", dtype="float32", max_model_len=256, max_num_seqs=1) as llm:
        check(llm, model, chats[:1], 2)


@every_family
@pytest.mark.families
@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--dtype bfloat16",
        "--quantization int8",
        "--quantization int8 --kernels reference",
        "--quantization fp8",
        "--quantization fp8 -tp 2",
    ],
)
def test_vlm_verify(model, flags, capsys):
    """Its reference has the weights rounded as the engine's are."""
    status = main(["verify", model, *flags.split(), "--json"])
    captured = capsys.readouterr()
    assert status == 0, captured.out + captured.err
    middle = "ok" if takes_images(model) else "skipped"
    assert [stage["status"] for stage in json.loads(captured.out)["stages"]] == ["ok", middle, middle, "ok"]


@every_family
@pytest.mark.families
def test_a_plan_and_dummy_weights_need_only_the_config(model, chats, tmp_path):
    weightless = shutil.copytree(model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors*"))
    with_headers, without = (forecast(EngineConfig(model=str(folder)), 2**36) for folder in (model, weightless))
    assert with_headers.from_headers and not without.from_headers
    assert with_headers.capacity == without.capacity
    with LLM(weightless, load_format="dummy") as llm:
        assert math.isfinite(llm.chat(chats[0], traced(4))[0].outputs[0].cumulative_logprob)
