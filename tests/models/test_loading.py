"""A checkpoint or an option that cannot be served is refused, with its cause."""

import json
import shutil
from importlib.resources import files

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from tests.support.checkpoints import save_idefics3, save_text_model
from tests.support.mistral import save_mistral3
from tests.support.photos import noise
from tests.support.qwen import save_qwen3_vl
from tests.support.same import assert_same, traced
from vlm import LLM, SamplingParams
from vlm.config import EngineConfig
from vlm.errors import ConfigError, RequestError
from vlm.models.discovery import resolve_model, resolve_settings

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported; these are: .*idefics3"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"hidden_act": "relu"}, "relu"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "dynamic"),
        ({"intermediate_size": 160}, r"gate_proj.weight has shape \[168, 96\]"),
        ({"num_hidden_layers": 4}, "model.layers.3"),
        ({"num_hidden_layers": 2}, "does not call for, such as model.layers.2"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_a_config_that_does_not_fit(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ConfigError, match=cause):
        LLM(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop(UP), "model.layers.1.mlp.up_proj"),
        (lambda tensors: tensors.update({UP: tensors[UP].to(torch.int8)}), "up_proj.weight is stored as I8"),
    ],
)
def test_a_bad_tensor(folder, change, cause):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ConfigError, match=cause):
        LLM(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_file_that_is_cut_short_or_missing(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-100])
    with pytest.raises(ConfigError, match=name):
        LLM(folder)
    (folder / name).unlink()
    with pytest.raises(ConfigError, match=f"has no {name}"):
        LLM(folder)


@pytest.mark.parametrize("save", [save_idefics3, save_mistral3, save_qwen3_vl])
def test_a_fine_tune_saved_without_its_processor(save, tmp_path):
    folder = save(tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(ConfigError, match=r"has no preprocessor_config\.json"):
        LLM(folder)
    for options in ({"load_format": "dummy"}, {"language_model_only": True}):
        assert resolve_model(EngineConfig(model=folder, **options)).image_config == {}


def test_pixtral_does_without_its_processor_and_says_so(tiny_pixtral, tmp_path, caplog):
    folder = shutil.copytree(tiny_pixtral, tmp_path / "model", ignore=shutil.ignore_patterns("preprocessor*"))
    resolve_model(EngineConfig(model=str(folder)))
    assert "has no preprocessor_config.json" in caplog.text


def test_language_model_only(tiny_pixtral):
    with LLM(tiny_pixtral, language_model_only=True, limit_mm_per_prompt={"image": 4}) as llm:
        assert llm.generate("Hi", traced(1))[0].finished
        with pytest.raises(RequestError, match="images"):
            llm.generate({"prompt": "[IMG]", "multi_modal_data": {"image": noise(32, 32)}})


def test_rope_scaling_is_as_in_the_config_and_lengthens_the_context(folder, tiny_llama):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    edit_json(folder / "config.json", rope_parameters=rope | scaling, max_position_embeddings=8192)
    with LLM(tiny_llama, rope_scaling=scaling, max_model_len=5000) as given, LLM(folder) as stored:
        assert given.generate({"prompt_token_ids": [20] * 2100}, SamplingParams(max_tokens=1))[0].finished
        assert_same(given.generate("Hi there", traced(8))[0], stored.generate("Hi there", traced(8))[0])


def test_a_mistral_repository_with_both_kinds_of_tokenizer(tmp_path):
    folder = save_text_model(tmp_path, kind="mistral")
    shutil.copy(files("mistral_common") / "data/tekken_240718.json", tmp_path / "tekken.json")
    for options, file in [({}, "tekken.json"), ({"chat_template": "{{ 1 }}"}, None), ({"tokenizer_mode": "hf"}, None)]:
        assert resolve_model(EngineConfig(model=folder, **options)).mistral_tokenizer == file
    with LLM(folder, tokenizer_mode="hf") as llm:
        [output] = llm.generate("Hi there", traced(1))
    assert output.prompt_token_ids == Tokenizer.from_file(f"{folder}/tokenizer.json").encode("Hi there").ids


def test_a_config_saved_on_windows(folder, tiny_llama):
    path = folder / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    with LLM(folder) as edited, LLM(tiny_llama) as clean:
        assert_same(edited.generate("Hi", traced(4))[0], clean.generate("Hi", traced(4))[0])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tensor_parallel_size": 9}, "any size from 1 to 8"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size"),
        ({"max_model_len": 4096}, "only 2048 positions"),
        ({"num_gpu_blocks_override": 10}, "set max_model_len to 160 or less"),
        ({"kv_cache_memory_bytes": 100}, "no memory for a KV cache"),
        ({"max_num_seq": 4}, "did you mean 'max_num_seqs'"),
        ({"limit_mm_per_prompt": {"image": -1}}, "limit_mm_per_prompt"),
        pytest.param({"device": "cuda"}, "sees 0", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="GPU")),
    ],
)
def test_an_option_that_cannot_work(tiny_llama, options, cause):
    with pytest.raises(ConfigError, match=cause):
        LLM(tiny_llama, **options)


def test_a_folder_that_is_not_there(tmp_path):
    with pytest.raises(ConfigError, match="not a folder"):
        LLM(tmp_path / "absent")


def test_one_request_can_use_every_block(tiny_llama):
    with LLM(tiny_llama, num_gpu_blocks_override=5, max_model_len="auto") as llm:
        [output] = llm.generate({"prompt_token_ids": [20] * 50}, SamplingParams(ignore_eos=True))
    assert (len(output.outputs[0].token_ids), output.outputs[0].finish_reason) == (30, "length")


def test_a_format_that_only_modelopts_file_names_is_refused_from_the_settings(folder):
    config, file = EngineConfig(model=str(folder)), folder / "hf_quant_config.json"
    file.write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    resolve_settings(config)
    file.write_text(json.dumps({"quantization": {"quant_algo": "W4A16_AWQ"}}))
    with pytest.raises(ConfigError, match="quant_algo 'W4A16_AWQ' is not supported"):
        resolve_settings(config)


def test_the_generation_config_gives_stop_ids_and_defaults(folder, tiny_llama):
    with LLM(tiny_llama) as llm:
        greedy = list(llm.generate("Hi", traced(8))[0].outputs[0].token_ids)
    edit_json(folder / "generation_config.json", eos_token_id=[2, greedy[5]], top_k=1)
    with LLM(folder) as llm:
        [choice] = llm.generate("Hi")[0].outputs
    assert (list(choice.token_ids), choice.finish_reason) == (greedy[: greedy.index(greedy[5]) + 1], "stop")
