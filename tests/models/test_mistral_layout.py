"""Mistral's own layout gives transformers' answers, and is told from transformers' layout with no flags."""

import json
import shutil
from fnmatch import fnmatch
from importlib.resources import files as package_files
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import checkpoints
from tests.support.mistral import save_mistral_layout
from tests.support.oracle import Oracle
from tests.support.photos import noise, user
from tests.support.same import assert_same, traced
from vlm import LLM
from vlm.checkpoint import files
from vlm.config import EngineConfig
from vlm.engine.capacity.planner import forecast
from vlm.errors import ConfigError
from vlm.media.geometry import MistralPatchRows
from vlm.models.discovery import resolve_model, resolve_settings
from vlm.models.registry import family_of, image_geometry

CHAT = [user("Compare ", noise(100, 70), noise(33, 200, seed=1), " the images.")]
TEXT = [{"role": "user", "content": "Describe the weather in this picture, then compare the two images. " * 3}]
TOKENIZERS = package_files("mistral_common") / "data"
PIXTRAL_12B = {
    **{"dim": 5120, "n_layers": 40, "head_dim": 128, "hidden_dim": 14336, "n_heads": 32, "n_kv_heads": 8},
    **{"rope_theta": 1e9, "norm_eps": 1e-5, "vocab_size": 131072},
    "vision_encoder": {
        **{"hidden_size": 1024, "num_channels": 3, "image_size": 1024, "patch_size": 16, "rope_theta": 1e4},
        **{"intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16, "image_token_id": 10},
    },
}


@pytest.fixture(scope="module")
def oracle(tiny_pixtral):
    return Oracle(tiny_pixtral)


@pytest.fixture
def native(oracle, tiny_pixtral, tmp_path):
    return save_mistral_layout(oracle.model, tiny_pixtral, tmp_path / "native")


@pytest.fixture
def both(native, tiny_pixtral):
    return shutil.copytree(tiny_pixtral, native, dirs_exist_ok=True)


def reply(folder, chat=CHAT, **options):
    with LLM(folder, max_num_batched_tokens=29, **options) as llm:
        return llm.chat(chat, traced(16))[0]


def spec_of(folder, **options):
    return resolve_model(EngineConfig(model=str(folder), **options))


def write_params(folder, **changes):
    (folder / "params.json").write_text(json.dumps(PIXTRAL_12B | changes))
    return folder


def test_pixtral_is_the_same_in_all_three_layouts(oracle, tiny_pixtral, native, tmp_path):
    new_names = checkpoints.save_pixtral(tmp_path / "new", save_original_format=False)
    sharded = save_mistral_layout(oracle.model, tiny_pixtral, tmp_path / "sharded", shards=3)
    first, *others = map(reply, (native, sharded, tiny_pixtral, new_names))
    oracle.check(first, CHAT)
    for other in others:
        assert other.prompt_token_ids == first.prompt_token_ids
        assert_same(other, first)


def test_fp8_with_channel_scales(tiny_pixtral, tmp_path):
    rounded = Oracle(tiny_pixtral)
    rounded.check(reply(save_mistral_layout(rounded.model, tiny_pixtral, tmp_path, fp8=True)), CHAT)


@pytest.mark.parametrize(
    ("settings", "params"),
    [
        ({"kind": "mistral", "sliding_window": 21, "tie_word_embeddings": True}, {"sliding_window": 21}),
        ({"kind": "mixtral", "num_local_experts": 4}, {"moe": {"num_experts": 4, "num_experts_per_tok": 2}}),
    ],
)
def test_text_models(tmp_path, settings, params):
    folder = checkpoints.save_text_model(tmp_path / "hf", **settings)
    oracle = Oracle(folder)
    oracle.check(reply(save_mistral_layout(oracle.model, folder, tmp_path / "native", **params), TEXT), TEXT)


@pytest.mark.parametrize(
    ("load_format", "config_format", "layout"),
    [
        ("auto", "auto", "mistral"),
        ("auto", "hf", "hf"),
        ("safetensors", "auto", "hf"),
        ("hf", "mistral", "hf"),
        ("mistral", "hf", "mistral"),
    ],
)
def test_a_folder_with_both_layouts(both, oracle, load_format, config_format, layout):
    options = {"load_format": load_format, "config_format": config_format}
    assert spec_of(both, **options).weights_format == layout
    oracle.check(reply(both, **options), CHAT)


def test_a_format_that_is_not_there(native, tiny_pixtral):
    for folder, options, cause in [
        (native, {"load_format": "hf"}, "model.safetensors"),
        (native, {"config_format": "hf"}, "config.json"),
        (tiny_pixtral, {"load_format": "mistral"}, "consolidated.safetensors"),
        (tiny_pixtral, {"config_format": "mistral"}, "params.json"),
        (tiny_pixtral, {"tokenizer_mode": "mistral"}, "tekken.json"),
    ]:
        with pytest.raises(ConfigError, match=f"has no {cause}"):
            spec_of(folder, **options)


def test_transformers_tensors_under_mistrals_file_name(both):
    (both / "model.safetensors").replace(both / "consolidated.safetensors")
    with pytest.raises(ConfigError, match="has no tensors for"):
        LLM(both)


@pytest.mark.parametrize("layout", ["mistral", "hf"])
def test_one_copy_is_downloaded(both, tmp_path, monkeypatch, layout):
    if layout == "hf":
        (both / "consolidated.safetensors").unlink()
    cache = tmp_path / "snapshots" / ("c" * 40)

    def download(_, allow_patterns, **__):
        cache.mkdir(parents=True, exist_ok=True)
        for path in both.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, cache)
        return str(cache)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.HfApi.model_info", lambda *_, **__: SimpleNamespace(sha=cache.name))
    monkeypatch.setattr("huggingface_hub.file_exists", lambda _, name, **__: (both / name).exists())
    spec, config = spec_of("some/model"), EngineConfig(model="some/model")
    assert (spec.weights_format, spec.dtype) == (layout, "float32")
    shutil.rmtree(cache)  # as on another node
    assert files.local_folder(config, spec.folder, spec.weights_format) == cache
    assert [path.name for path in cache.glob("*.safetensors")] == files.weight_files(both, layout)


@pytest.mark.parametrize("name", ["../other.safetensors", "/models/other.safetensors", "a/../../b", "..\\b"])
def test_an_index_stays_in_its_folder(native, name):
    (native / "consolidated.safetensors.index.json").write_text(json.dumps({"weight_map": {"norm.weight": name}}))
    with pytest.raises(ConfigError, match="outside the model's folder"):
        spec_of(native)


def test_plans_and_dummy_weights(native, tiny_pixtral):
    plans = [forecast(EngineConfig(model=str(folder)), 2**32) for folder in (native, tiny_pixtral)]
    assert plans[0].from_headers
    assert plans[0].capacity == plans[1].capacity
    (native / "consolidated.safetensors").unlink()
    assert not forecast(EngineConfig(model=str(native)), 2**32).from_headers
    assert reply(native, load_format="dummy").outputs[0].token_ids


def test_pixtral_12b_from_its_published_settings(tmp_path):
    shutil.copy(TOKENIZERS / "tekken_240911.json", write_params(tmp_path) / "tekken.json")
    spec = spec_of(tmp_path, load_format="dummy")
    decoder = family_of(spec).decoder
    assert (spec.dtype, spec.stop_token_ids, spec.mistral_tokenizer) == ("bfloat16", [2], "tekken.json")
    assert (decoder.max_positions, family_of(spec).text.config.sliding_window, decoder.tied) == (128_000, None, False)
    geometry = image_geometry(spec, None)
    assert isinstance(geometry, MistralPatchRows)
    assert (geometry.longest_edge, geometry.patch_edge) == (1024, 16)


def test_rotary_bases_and_the_context_beside(tmp_path):
    write_params(tmp_path, vision_encoder=PIXTRAL_12B["vision_encoder"] | {"rope_theta": 500})
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"max_position_embeddings": 4096}}))
    config = spec_of(tmp_path, load_format="dummy").config
    assert [config[part]["rope_parameters"]["rope_theta"] for part in ("text_config", "vision_config")] == [1e9, 500]
    assert config["text_config"]["max_position_embeddings"] == 4096


def test_what_the_tokenizers_file_decides(tmp_path):
    config = EngineConfig(model=str(write_params(tmp_path)))
    for name in ("mistral_instruct_tokenizer_240323.model.v3", "mistral_instruct_tokenizer_241114.model.v7m1"):
        shutil.copy(TOKENIZERS / name, tmp_path / f"tokenizer.model{Path(name).suffix}")
    spec = resolve_settings(config)
    assert (spec.mistral_tokenizer, spec.stop_token_ids) == ("tokenizer.model.v7m1", [2])
    sizes = {"image_patch_size": 16, "max_image_size": 512}
    tekken = {"special_tokens": [{"rank": 5, "token_str": "</s>"}], "image": sizes}
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    spec = resolve_settings(config)
    assert (spec.stop_token_ids, image_geometry(spec, None).longest_edge) == ([5], 512)
    sizes["spatial_merge_size"] = 2
    for content, cause in [(json.dumps(tekken), "every 32 pixels"), ("{", r"cannot read .*tekken\.json")]:
        (tmp_path / "tekken.json").write_text(content)
        with pytest.raises(ConfigError, match=cause):
            resolve_settings(config)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"kv_lora_rank": 256}, "kv_lora_rank"),
        ({"dim": None}, "dim"),
        ({"n_heads": 0}, "n_heads"),
        ({"model_type": "mamba"}, "mamba"),
        ({"sliding_window": [None, 32768]}, "differs between layers"),
        ({"moe": {"num_experts": 8, "num_experts_per_tok": 2, "num_shared_experts": 1}}, "num_shared_experts"),
        ({"quantization": {"qformat_weight": "int4"}}, "int4"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"vision_encoder": PIXTRAL_12B["vision_encoder"] | {"spatial_merge_size": 2}}, "only together"),
    ],
)
def test_params_that_cannot_be_served(tmp_path, changes, cause):
    with pytest.raises(ConfigError, match=cause):
        spec_of(write_params(tmp_path, **changes))
