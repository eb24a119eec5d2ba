"""On the native kernels, a request's logprobs have the same bits however the engine comes to compute them."""

import random

import pytest
import torch

from tests.support import checkpoints
from tests.support.drafts import engine_of, predicting
from tests.support.families import FAMILIES, full_only, takes_images
from tests.support.photos import noise, user
from tests.support.quantized import EVERYTHING, save_quantized
from tests.support.same import traced
from vlm import LLM
from vlm.kernels.cpu import choose_isa

pytestmark = [
    pytest.mark.skipif(not choose_isa(), reason="needs the native kernels"),
    pytest.mark.usefixtures("every_draft"),
]

FORMATS = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    "int8": {"dtype": "bfloat16", "quantization": "int8"},
    "fp8": {"dtype": "bfloat16", "quantization": "fp8"},
    "int4": {"dtype": "bfloat16", "quantization": "int4"},
    "fp8 cache": {"dtype": "bfloat16", "kv_cache_dtype": "fp8"},
}
STORED = {"gptq desc_act": "float16", "nvfp4": "bfloat16", "awq": "float32", "w8a8": "bfloat16"}  # and their dtypes
ALONE = {"enable_prefix_caching": False, "mm_encoder_cache_gb": 0, "max_num_seqs": 1, "speculation": False}
SETTINGS = [
    traced(20, prompt_logprobs=2),
    traced(20, temperature=1, seed=1, top_p=0.9, logprobs=0),
    traced(20, temperature=0.8, seed=2, frequency_penalty=0.7, presence_penalty=0.2, repetition_penalty=1.2),
    traced(20, temperature=1, seed=3, n=2, top_k=20),
    traced(20),
]
LONGEST = 600  # tokens
SAMPLE = ("qwen3_vl", "qwen3_5", "gemma4_small")  # one for each pool


@pytest.fixture(scope="module")
def relatives(tiny_pixtral, tiny_idefics3, tmp_path_factory):
    # Torch divides work among threads, and into vectors and remainders, by size: hence a real vocabulary's size.
    experts = {"num_local_experts": 5, "num_experts_per_tok": 3, "vocab_size": 49_283, "head_dim": 20}
    return {
        "pixtral": tiny_pixtral,
        "idefics3": tiny_idefics3,
        "mixtral": checkpoints.save_text_model(tmp_path_factory.mktemp("experts"), "mixtral", **experts),
        "window": checkpoints.save_text_model(tmp_path_factory.mktemp("window"), "mistral", sliding_window=37),
    }


@pytest.fixture
def set_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # or the engine would choose
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def conversations(rng, with_images):
    def text(length):
        return "".join(rng.choices("abcdefgh ,.0123", k=length))

    shared, long = noise(100, 70), text(rng.randint(300, 400))
    parts = [
        [shared, text(5)],
        [text(9), noise(rng.randint(17, 120), rng.randint(17, 120), 1), shared],
        [long],
        [noise(64, 64, 2), text(rng.randint(1, 40))],
        [long[:200], text(3)],
    ]
    if with_images:
        return [[user(*each)] for each in parts]
    return [[{"role": "user", "content": "".join(part for part in each if isinstance(part, str))}] for each in parts]


def bits(outputs):
    return [
        (output.prompt_logprobs, [(choice.token_ids, choice.logprobs) for choice in output.outputs])
        for output in outputs
    ]


@pytest.mark.parametrize(
    ("family", "format"),
    [
        *(("pixtral", format) for format in FORMATS),
        ("idefics3", "gptq desc_act"),
        *(full_only(family, format) for family in ("pixtral", "mixtral") for format in STORED),
        *(("idefics3", format) for format in ("bfloat16", "int8")),
        *((family, "bfloat16") for family in (*SAMPLE, "mixtral", "window")),
        *(full_only(family, format) for family in FAMILIES for format in ("float32", "int8", "fp8", "int4")),
        *(full_only(family, "bfloat16") for family in FAMILIES if family not in SAMPLE),
    ],
)
def test_cache_hits_chunks_batch_mates_preemption_threads_and_drafts(
    relatives, saved, set_threads, tmp_path, family, format
):
    rng, model = random.Random(f"{family} {format}"), relatives.get(family) or saved(family)
    if format in STORED:
        model, _ = save_quantized(model, tmp_path, format, EVERYTHING)
    chats = conversations(rng, takes_images(model))
    common = {"device": "cpu", "kernels": "native", "max_model_len": LONGEST} | (
        FORMATS.get(format) or {"dtype": STORED[format]}
    )
    set_threads(1)
    with LLM(model, **common, **ALONE, enforce_eager=True) as llm:
        alone = llm.chat(chats, SETTINGS)

    set_threads(rng.choice([2, 3]))
    with LLM(model, **common, block_size=rng.choice([1, 16, 32])) as llm:
        assert bits(llm.chat(chats, SETTINGS)) == bits(alone)
        warm = llm.chat(chats, predicting(SETTINGS, alone))
        assert bits(warm) == bits(alone)
        assert warm[2].num_cached_tokens > 0 and sum(engine_of(llm).drafter.accepted) > 0

    set_threads(rng.choice([1, 2]))
    size = rng.choice([3, 4, 5])
    blocks = (len(alone[2].prompt_token_ids) + 20) // size + 1  # just enough for the longest
    tight = {"block_size": size, "num_gpu_blocks_override": blocks, "max_num_batched_tokens": rng.randint(7, 70)}
    with LLM(model, **common | {"max_model_len": "auto"}, **tight) as llm:
        order = [0, 1, 3, 4, 2, 2, 2]
        settings = predicting(SETTINGS, alone, seed=1)
        outputs = llm.chat([chats[index] for index in order], [settings[index] for index in order])
        assert bits(outputs) == bits(alone[index] for index in order)
        assert engine_of(llm).scheduler.preemptions > 0
