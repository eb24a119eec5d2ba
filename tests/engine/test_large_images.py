"""An image that is too large for one step is encoded a few layers at a time, between the tokens of other requests."""

import signal
from collections import Counter
from unittest import mock

import pytest
import transformers

from tests.support import checkpoints
from tests.support.drafts import engine_of
from tests.support.families import full_only
from tests.support.oracle import Oracle
from tests.support.photos import noise, user
from tests.support.processes import forked_ranks
from tests.support.same import assert_all_same, traced
from vlm import LLM
from vlm.engine.executor.executor import LocalExecutor
from vlm.engine.messages import EnableStats
from vlm.engine.scheduler.scheduler import Scheduler
from vlm.errors import EngineError
from vlm.kernels.cpu import CpuKernels, choose_isa
from vlm.vision.vit import Block

LAYERS = 12
TEXT, IMAGE = [user("Tell me a story.")], [user("What is ", noise(100, 70), "?")]
CHATS = [TEXT, IMAGE, [user(noise(33, 90, 1), "and", noise(100, 70))], [user(noise(64, 64, 2))], TEXT]
SETTINGS = [traced(30), traced(9, prompt_logprobs=1), traced(9, temperature=1, seed=1, n=2), traced(9), traced(4)]


@pytest.fixture(scope="module")
def deep(tiny_pixtral, tmp_path_factory):
    """A Pixtral with a narrow tower of many layers, which takes images past a CPU's budget."""
    folder, config = tmp_path_factory.mktemp("deep"), transformers.AutoConfig.from_pretrained(tiny_pixtral)
    config.vision_config = transformers.PixtralVisionConfig(
        hidden_size=32, intermediate_size=48, num_hidden_layers=LAYERS, num_attention_heads=2, hidden_act="silu"
    )
    config.text_config.max_position_embeddings = 4096
    transformers.AutoTokenizer.from_pretrained(tiny_pixtral).save_pretrained(folder)
    transformers.PixtralImageProcessorPil(size={"longest_edge": 1024}).save_pretrained(folder)
    return checkpoints._save(transformers.LlavaForConditionalGeneration(config), folder)


def with_budget(pixels, model, **options):
    """With 1 pixel each step takes one layer."""
    with mock.patch("vlm.engine.scheduler.budgets.step_budgets", lambda *_, on_cpu: (4096, pixels)):
        return LLM(model, speculation=False, **options)


@pytest.fixture
def plans(monkeypatch):
    seen, schedule = [], Scheduler.schedule

    def watched(self):
        if step := schedule(self):
            seen.append(step.plan)
        return step

    monkeypatch.setattr(Scheduler, "schedule", watched)
    return seen


@pytest.fixture
def tower(monkeypatch):
    """Counts the layers that run, and calls `at[count]` before that one."""
    watch, block = mock.Mock(layers=0, at={}), Block.__call__

    def counted(*arguments):
        watch.layers += 1
        watch.at.get(watch.layers, lambda: None)()
        return block(*arguments)

    monkeypatch.setattr(Block, "__call__", counted)
    return watch


def assert_equal(outputs, wanted):
    """To the bit, where the kernels promise that."""
    assert_all_same(outputs, wanted)
    if choose_isa():
        for ours, theirs in zip(outputs, wanted, strict=True):
            assert [choice.logprobs for choice in ours.outputs] == [choice.logprobs for choice in theirs.outputs]


def test_a_stream_ends_while_a_large_image_is_encoded(deep):
    chats, settings = [TEXT, [user(noise(768, 768), "What?")]], [traced(5), traced(2)]
    with LLM(deep, device="cpu", max_num_batched_tokens=4096, speculation=False) as llm:
        stream, image = llm.chat(chats, settings)
    assert stream.metrics.finished_time < image.metrics.first_token_time
    with with_budget(2**30, deep, device="cpu") as llm:
        in_one_pass = llm.chat(chats, settings)
    assert in_one_pass[0].metrics.finished_time > in_one_pass[1].metrics.first_token_time
    assert_equal([stream, image], in_one_pass)


def test_a_paused_pass_agrees_with_transformers_and_costs_no_more_work_alone(deep, plans, tower):
    with with_budget(1, deep) as llm:
        [output] = llm.chat(IMAGE, traced(3))
    assert tower.layers == LAYERS == sum(plan.encodes for plan in plans)
    assert sum(bool(plan.batch_rows) for plan in plans) == 3  # runs of the decoder
    Oracle(deep).check(output, IMAGE)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *((family, "bfloat16") for family in ("qwen3_vl", "qwen2_5_vl", "gemma4_small")),
        *(full_only(family, "float32") for family in ("qwen3_vl", "qwen2_5_vl", "gemma4_small", "gemma4_moe")),
        *(full_only(family, "bfloat16") for family in ("lighton_ocr", "qwen2_vl", "qwen3_5", "gemma3")),
    ],
)
def test_each_tower_gives_the_bits_of_one_pass(saved, plans, family, dtype):
    if not choose_isa():
        pytest.skip("needs the native kernels")
    replies = []
    for pixels in (2**30, 1):
        assert not any(plan.pause_after for plan in plans)
        with with_budget(pixels, saved(family), device="cpu", dtype=dtype) as llm:
            replies.append(llm.chat(CHATS, SETTINGS))
    assert any(plan.pause_after and plan.sampling_rows for plan in plans)
    assert_equal(*replies)


@pytest.fixture(scope="module")
def in_one_pass(deep):
    with LLM(deep, speculation=False) as llm:
        return llm.chat(CHATS, SETTINGS)


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_preemption_in_the_middle_of_a_pass(deep, in_one_pass, plans, monkeypatch, steps_in_flight):
    monkeypatch.setattr(LocalExecutor, "max_in_flight", steps_in_flight)
    blocks = sum(-(-len(output.prompt_token_ids) // 4) for output in in_one_pass[:2])  # none for the stream to grow
    with with_budget(1, deep, block_size=4, num_gpu_blocks_override=blocks, max_model_len="auto") as llm:
        assert_equal(llm.chat(CHATS[:2], SETTINGS[:2]), in_one_pass[:2])
    assert Counter(tile.key for plan in plans for tile in plan.encode).most_common(1)[0][1] > 1


def test_requests_share_one_pass_which_is_timed_and_released_once(deep, tower, monkeypatch):
    chats, seconds = [TEXT, IMAGE, [user(noise(100, 70))]], []
    monkeypatch.setattr(CpuKernels, "release_large_scratch", release := mock.Mock())
    with with_budget(1, deep, device="cpu", mm_encoder_cache_gb=0) as llm:
        engine = engine_of(llm)
        engine.handle(EnableStats())

        def step(step=engine.step):
            updates = step()
            seconds.extend(updates.stats.encode_seconds if updates.stats else [])
            return updates

        engine.step = step
        outputs = llm.chat(chats, traced(20))
        assert (tower.layers, len(seconds), release.call_count) == (LAYERS, 1, bool(choose_isa()))
        assert_equal(llm.chat(chats[2], traced(20)), outputs[2:])


def test_an_abandoned_image_stops_within_a_layer(deep, in_one_pass, tower):
    tower.at[3] = lambda: signal.raise_signal(signal.SIGINT)
    with with_budget(1, deep) as llm:
        with pytest.raises(KeyboardInterrupt):
            llm.chat(IMAGE, SETTINGS[1])
        assert_equal(llm.chat(TEXT, SETTINGS[0]), in_one_pass[:1])
        assert tower.layers == 3
        assert_equal(llm.chat(IMAGE, SETTINGS[1]), in_one_pass[1:2])


def test_an_error_in_a_later_layer_is_reported(deep, tower):
    tower.at[5] = mock.Mock(side_effect=MemoryError("no room for this layer"))
    with with_budget(1, deep) as llm, pytest.raises(EngineError, match="no room for this layer"):
        llm.chat([TEXT, IMAGE], traced(20))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tp", "pp", "mode"),
    [(2, 2, "data"), (2, 1, "weights"), full_only(1, 3, "weights"), full_only(3, 1, "data")],
)
def test_layouts(deep, in_one_pass, plans, tp, pp, mode):
    layout = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, "mm_encoder_tp_mode": mode}
    with forked_ranks(), with_budget(tp, deep, **layout) as llm:
        alone = llm.chat(CHATS[3], SETTINGS[3])
        outputs = llm.chat(CHATS, SETTINGS)
    assert_all_same(outputs + alone, [*in_one_pass, in_one_pass[3]])
    assert outputs[4].metrics.finished_time < outputs[1].metrics.first_token_time
    assert any(plan.resume and not plan.batch_rows for plan in plans)
