"""Any layout gives the one-rank answer. Ranks are real processes."""

import json
import shutil
from itertools import accumulate

import jsonschema
import pytest
from safetensors.torch import load_file, save_file

from tests.support import checkpoints
from tests.support.drafts import assert_some_accepted_and_some_rejected, predicting
from tests.support.oracle import Oracle
from tests.support.photos import noise, user
from tests.support.processes import forked_ranks
from tests.support.same import TOLERANCE, assert_all_same, traced
from vlm import LLM, SamplingParams
from vlm.engine.commands import StepPlan
from vlm.engine.executor.executor import ProcessExecutor
from vlm.engine.executor.ipc import Channel
from vlm.engine.scheduler.scheduler import Scheduler
from vlm.engine.speculation.costs import RowCosts
from vlm.errors import ConfigError, EngineError
from vlm.kernels.cpu import choose_isa

pytestmark = pytest.mark.slow

CONVERSATIONS = [
    [user(noise(100, 70), "What is this?")],
    [user("Compare ", noise(33, 120, 1), noise(64, 64, 2), noise(100, 70))],
    [user("No image at all.")],
    [user(noise(100, 70), "What is this?")],
    [user(noise(48, 48, 3))],
]
SETTINGS = [
    traced(48),
    traced(24, temperature=1, seed=1),
    traced(64, prompt_logprobs=1),
    traced(48, temperature=0.9, seed=5, n=2, repetition_penalty=1.3),
    traced(64, temperature=1, top_p=0.9),
]
TIGHT = {"max_num_batched_tokens": 23, "block_size": 4, "num_gpu_blocks_override": 56, "max_model_len": "auto"}


@pytest.fixture(scope="module", autouse=True)
def quick_ranks():
    with forked_ranks():
        yield


def layout(tp, pp, **more):
    return {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, **more}


def prompt_scores(output):
    pairs = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    return [entry[token].logprob for token, entry in pairs]


@pytest.fixture(scope="module")
def one_rank(tiny_pixtral, tiny_idefics3):
    def answers(folder):
        with LLM(folder, speculation=False) as llm:
            return folder, llm.chat(CONVERSATIONS, SETTINGS)

    return {"pixtral": answers(tiny_pixtral), "idefics3": answers(tiny_idefics3)}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, layout(tp, 1)) for family in ("pixtral", "idefics3") for tp in (2, 3, 4)),
        *(("pixtral", layout(tp, 2)) for tp in (1, 2, 3, 4)),
        ("idefics3", layout(1, 3)),
        ("pixtral", layout(3, 1, mm_encoder_tp_mode="data")),
        ("idefics3", layout(2, 2, mm_encoder_tp_mode="data")),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else value,
)
def test_images_chunks_preemption_drafts_and_seeds(one_rank, monkeypatch, family, options):
    schedulers, schedule = set(), Scheduler.schedule
    monkeypatch.setattr(Scheduler, "schedule", lambda self: schedulers.add(self) or schedule(self))
    monkeypatch.setattr(RowCosts, "worthwhile", lambda self, sequences, chances: len(chances))
    folder, expected = one_rank[family]
    with LLM(folder, **options, **TIGHT) as llm:
        outputs = llm.chat(CONVERSATIONS, SETTINGS[:2] + predicting(SETTINGS[2:], expected[2:]))
        assert_some_accepted_and_some_rejected(llm)
    assert_all_same(outputs, expected)
    assert prompt_scores(outputs[2]) == pytest.approx(prompt_scores(expected[2]), abs=TOLERANCE["float32"])
    assert schedulers.pop().preemptions > 0


@pytest.mark.skipif(not choose_isa(), reason="needs the native kernels")
def test_stages_change_no_bit(tiny_pixtral):
    def logprobs(stages):
        with LLM(tiny_pixtral, device="cpu", dtype="bfloat16", **layout(1, stages)) as llm:
            return [choice.logprobs for output in llm.chat(CONVERSATIONS, SETTINGS) for choice in output.outputs]

    assert logprobs(2) == logprobs(1)


def test_only_the_first_stage_receives_pixels_and_stages_overlap(tiny_pixtral, monkeypatch):
    pixels, in_flight, send, sample = {}, [], Channel.send, ProcessExecutor.sample

    def counting(self, message):
        if isinstance(message, StepPlan):
            pixels[self] = pixels.get(self, 0) + sum(len(tile.pixels) for tile in message.encode)
        send(self, message)

    retire = Scheduler.retire
    monkeypatch.setattr(Channel, "send", counting)
    monkeypatch.setattr(ProcessExecutor, "sample", lambda *arguments: in_flight.append(1) or sample(*arguments))
    monkeypatch.setattr(Scheduler, "retire", lambda *arguments: in_flight.append(-1) or retire(*arguments))
    with LLM(tiny_pixtral, **layout(1, 3)) as llm:
        llm.chat([[user(noise(128, 128, seed))] for seed in range(6)], traced(4))
    assert list(pixels.values()) == [6 * 128 * 128 * 3, 0, 0]
    assert max(accumulate(in_flight)) == 3


@pytest.mark.parametrize("ranks", [3, 4, 8])
def test_forty_query_heads_over_ten_kv_heads(tmp_path, ranks):
    folder = checkpoints.save_text_model(tmp_path, query_heads=40, kv_heads=10, hidden_size=80, vocab_size=32064)
    conversation = [{"role": "user", "content": "Describe the weather in this picture."}]
    with LLM(folder, tensor_parallel_size=ranks) as llm:
        [output] = llm.chat(conversation, traced(16))
    Oracle(folder).check(output, conversation)


def test_tied_embeddings_reach_the_last_stage(tmp_path):
    folder = checkpoints.save_text_model(tmp_path, tie_word_embeddings=True)
    conversation = [{"role": "user", "content": "Describe the weather."}]
    with LLM(folder, **layout(1, 2)) as llm:
        [output] = llm.chat(conversation, traced(16))
    Oracle(folder).check(output, conversation)


@pytest.mark.parametrize(("max_model_len", "prompt", "reply"), [(24000, 21800, 8), ("auto", 1650 * 16 - 8, 8)])
def test_stages_do_not_divide_the_pool(tmp_path, max_model_len, prompt, reply):
    sizes = {"query_heads": 1, "kv_heads": 1, "num_hidden_layers": 2, "max_position_embeddings": 32768}
    folder = checkpoints.save_text_model(tmp_path, **sizes)
    request = {"prompt_token_ids": [20 + index * index % 251 for index in range(prompt)]}
    with LLM(folder, **layout(1, 2), num_gpu_blocks_override=1650, max_model_len=max_model_len) as llm:
        outputs = llm.generate(request, traced(reply))
    with LLM(folder) as llm:
        assert_all_same(outputs, llm.generate(request, traced(reply)))
    assert len(outputs[0].outputs[0].token_ids) == reply


def test_a_tensor_that_no_stage_reads_is_refused(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"model.extra": tensors["model.norm.weight"].clone()}, folder / "model.safetensors")
    with pytest.raises(ConfigError, match=r"1 tensors .* model\.extra"):
        LLM(folder, **layout(1, 2))


def test_an_error_in_a_step_names_its_rank_and_cause(tiny_llama, monkeypatch):
    execute = ProcessExecutor.execute

    def spoiled(self, plan):
        plan.evict = [b"no such tile"]
        execute(self, plan)

    monkeypatch.setattr(ProcessExecutor, "execute", spoiled)
    with LLM(tiny_llama, **layout(1, 2)) as llm, pytest.raises(EngineError, match=r"rank 0 failed: KeyError.*no such"):
        llm.generate("Hi")


def test_a_step_that_never_ends_is_noticed_though_every_rank_is_alive(tiny_llama, monkeypatch):
    # The second stage gets a plan that the first never does, and waits for it.
    monkeypatch.setattr(ProcessExecutor, "execute", lambda self, plan: self._ranks[1].send(plan))
    with LLM(tiny_llama, **layout(1, 2), rank_timeout=4) as llm, pytest.raises(EngineError, match="a step stalled"):
        llm.generate("Hi")


WEATHER = {
    "type": "object",
    "properties": {"location": {"type": "string"}, "format": {"enum": ["celsius", "fahrenheit"]}},
    "required": ["location", "format"],
}


def weather_calls(**options):
    cities = ["Paris", "Oslo", "Lima", "Cairo", "Tokyo", "Rome", "Delhi", "Quito", "Perth", "Accra"]
    questions = [text.format(city) for city in cities for text in ("What is the weather in {}?", "Is it cold in {}?")]
    with LLM(checkpoints.SMOLVLM, dtype="float32", **options) as llm:
        outputs = llm.chat(
            [[user(question)] for question in questions],
            SamplingParams(seed=8, max_tokens=200),
            tools=[{"type": "function", "function": {"name": "get_current_weather", "parameters": WEATHER}}],
            tool_choice={"type": "function", "function": {"name": "get_current_weather"}},
        )
    return [(output.outputs[0].finish_reason, output.outputs[0].tool_calls[0].arguments) for output in outputs]


@pytest.fixture(scope="module")
def weather_on_one_rank():
    return weather_calls()


@pytest.mark.parametrize("backend", ["mp", "ray"])
def test_forced_tool_calls_come_whole_through_two_stages(weather_on_one_rank, backend):
    calls = weather_calls(pipeline_parallel_size=2, distributed_executor_backend=backend)
    assert calls == weather_on_one_rank
    for finish_reason, arguments in calls:
        assert finish_reason == "stop"
        jsonschema.validate(json.loads(arguments), WEATHER)
