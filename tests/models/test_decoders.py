"""Mixtral, Phi-3 and the rotary scalings, on random weights with the real head counts, against transformers."""

import shutil
from functools import cache

import pytest
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import save_text_model
from tests.support.oracle import Oracle
from tests.support.same import traced
from vlm import LLM

LONG = [{"role": "user", "content": "Describe the weather in this picture, then compare the two images. " * 5}]
SHORT = [{"role": "user", "content": "Hi there"}]


def rotary(kind, **parameters):
    return {"rope_type": kind, "rope_theta": 1e4, "original_max_position_embeddings": 48, **parameters}


PHI3 = {"kind": "phi3", "query_heads": 40, "kv_heads": 10, "hidden_size": 320, "head_dim": 8, "pad_token_id": 0}
FACTORS = {"short_factor": [1.0, 1.1, 1.5, 2.0], "long_factor": [1.2, 3.0, 9.0, 30.0]}
MODELS = {
    "mixtral": {"kind": "mixtral", "query_heads": 32, "kv_heads": 8, "sliding_window": 37},
    "phi3": PHI3 | {"sliding_window": 21},
    "phi3 longrope": PHI3 | {"original_max_position_embeddings": 48, "rope_parameters": rotary("longrope", **FACTORS)},
    "llama3.1": {
        "query_heads": 32,
        "kv_heads": 8,
        "rope_parameters": rotary("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0),
    },
    "yarn": {"rope_parameters": rotary("yarn", factor=2048 / 48)},
    "yarn, tuned": {"rope_parameters": rotary("yarn", factor=2048 / 48, beta_fast=4, truncate=False)},
    "yarn, with the trained length beside it": {
        "original_max_position_embeddings": 32,
        "rope_parameters": rotary("yarn", factor=2048 / 48),
    },
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: save_text_model(tmp_path_factory.mktemp("model"), **MODELS[name]))


def check(folder, conversations=(LONG,), oracle=None, **options):
    with LLM(folder, max_num_batched_tokens=29, **options) as llm:
        outputs = llm.chat(list(conversations), traced(24))
    for output, conversation in zip(outputs, conversations, strict=True):
        Oracle(oracle or folder).check(output, conversation)
        assert len(set(output.outputs[0].token_ids)) > 4
    return outputs


@pytest.mark.parametrize("kernels", ["native", "reference"])
@pytest.mark.parametrize("name", MODELS)
def test_past_the_window_and_the_trained_length(saved, name, kernels):
    [output] = check(saved(name), kernels=kernels)
    assert len(output.prompt_token_ids) > 48


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"tensor_parallel_size": 3}, {"pipeline_parallel_size": 2}], ids=["tp3", "pp2"])
@pytest.mark.parametrize("name", ["mixtral", "phi3", "llama3.1"])
def test_layouts(saved, name, layout):
    check(saved(name), [LONG, SHORT], **layout)


def test_longrope_takes_the_short_factors_only_if_no_sequence_can_outgrow_them(saved):
    check(saved("phi3 longrope"), [SHORT], max_model_len=48)
    with pytest.raises(AssertionError, match="token"):
        check(saved("phi3 longrope"), [SHORT], max_model_len=49)


@pytest.mark.parametrize(
    ("name", "tensor"), [("mixtral", "block_sparse_moe.gate.weight"), ("phi3", "self_attn.qkv_proj.weight")]
)
def test_the_comparison_notices_a_wrong_order_of_experts_or_heads(saved, tmp_path, name, tensor):
    folder = shutil.copytree(saved(name), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    rows = tensors[f"model.layers.1.{tensor}"]
    half = 1 if name == "mixtral" else 8
    rows[: 2 * half] = rows[: 2 * half].roll(half, 0)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(AssertionError, match="token"):
        check(folder, oracle=saved(name))
