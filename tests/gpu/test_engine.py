"""Whole models on the Triton back end against the reference: on a GPU if there is one, else interpreted."""

import shutil

import pytest
import transformers

from tests.support import checkpoints, fp8
from tests.support.photos import noise, user
from tests.support.quantized import save_quantized
from tests.support.same import assert_all_same, traced
from vlm import LLM

OPTIONS = {"max_num_seqs": 4, "max_model_len": 128, "num_gpu_blocks_override": 16, "dtype": "float32"}
# Three sequences run in the bucket of four.
GUARDED = {"logit_bias": {60: 30, 61: 30}, "extra_args": {"ngram_size": 1}, "repeat_penalty": 1.3}
SETTINGS = [traced(3, **GUARDED), traced(2, temperature=0.8, top_p=0.9, seed=1, no_repeat_ngram_size=1), traced(2)]


def assert_triton_equals_reference(model, device, chats, **options):
    with LLM(model, device="cpu", kernels="reference", enforce_eager=True, **OPTIONS | options) as llm:
        expected = llm.chat(chats, SETTINGS)
    with LLM(model, device=device.type, kernels="triton", **OPTIONS | options) as llm:
        assert_all_same(llm.chat(chats, SETTINGS), expected)


def test_pixtral(tiny_pixtral, tmp_path, device):
    """With fewer heads and layers than the usual tiny model, since the interpreter runs one program at a time."""
    config = transformers.AutoConfig.from_pretrained(tiny_pixtral)
    config.text_config.update({"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 1})
    config.vision_config.update({"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 32, "head_dim": 16})
    folder = shutil.copytree(tiny_pixtral, tmp_path / "model")
    model = checkpoints._save(transformers.LlavaForConditionalGeneration(config), folder)
    chats = [[user(noise(40, 30), "What?")], [user("Hi")], [user(noise(17, 17, 1))]]
    assert_triton_equals_reference(model, device, chats)


def test_fp8_mixtral(tmp_path, device, monkeypatch):
    monkeypatch.setenv("VLM_FP8_ACTIVATIONS", "0")  # the reference does not round activations
    sizes = {"num_hidden_layers": 1, "num_local_experts": 4, "hidden_size": 64, "intermediate_size": 48}
    wide = checkpoints.save_text_model(tmp_path / "wide", "mixtral", query_heads=4, kv_heads=2, **sizes)
    model, _ = fp8.save_fp8_method(wide, tmp_path, lambda shape: (1, shape[1]), "weight_scale")
    assert_triton_equals_reference(model, device, [[user("What is it?")], [user("Hi")], [user("Go on")]])


@pytest.mark.parametrize(
    "format",
    [
        "w4a16",
        *(pytest.param(f, marks=pytest.mark.families) for f in ("w8a8", "gptq desc_act", "awq", "nvfp4", "int4")),
    ],
)
def test_quantized_mixtral(tmp_path, device, format):
    pytest.importorskip("compressed_tensors")
    sizes = {"num_hidden_layers": 1, "num_local_experts": 3, "hidden_size": 64, "intermediate_size": 64}
    model = checkpoints.save_text_model(tmp_path / "wide", "mixtral", query_heads=4, kv_heads=2, **sizes)
    chats = [[user("What is it?")], [user("Hi")], [user("Go on")]]
    if format == "int4":
        assert_triton_equals_reference(model, device, chats, quantization=format)
    else:
        assert_triton_equals_reference(save_quantized(model, tmp_path, format)[0], device, chats)
