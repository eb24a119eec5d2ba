"""Each family states its config's defaults, and they are transformers'."""

import copy
import json
from pathlib import Path

import pytest
import transformers
from huggingface_hub import hf_hub_download

from tests.support.checkpoints import SMOLLM, SMOLVLM
from vlm.config import EngineConfig
from vlm.models import family_of
from vlm.models.discovery import resolve_settings
from vlm.models.registry import TEXT_FAMILIES, VISION_FAMILIES

PIXTRAL = {"vision_config": {"model_type": "pixtral"}, "vision_feature_layer": -1}
PIXTRAL["vision_feature_select_strategy"] = "full"
QWEN = {"vision_config": {"out_hidden_size": 4096}}
# The least that each family can be served with.
BARE = {kind: {} for kind in (*TEXT_FAMILIES, *VISION_FAMILIES)} | {"llava": PIXTRAL, "qwen3_vl": QWEN}
BARE |= {"qwen3_moe": {"norm_topk_prob": True}, "qwen3_vl_moe": {"vision_config": {"out_hidden_size": 2048}}}
BARE |= {"qwen2_5_vl": {"vision_config": {"out_hidden_size": 8192}}}
BARE |= {"qwen3_5": QWEN, "qwen3_5_moe": BARE["qwen3_vl_moe"]}
BARE |= {"gemma3": {"mm_tokens_per_image": 49}} | {kind: {"vision_config": {}} for kind in ("gemma4", "gemma4_unified")}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FACTORS = {"short_factor": [1.0] * 48, "long_factor": [2] * 48}
OLDER = [
    ("gemma3_text", {"rope_theta": 5.0, "rope_local_base_freq": 7, "sliding_window_pattern": 3, "rope_scaling": None}),
    ("gemma3", BARE["gemma3"] | {"text_config": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}}),
    ("gemma4_text", {"global_head_dim": 128, "num_global_key_value_heads": 1, "num_hidden_layers": 11}),
    ("gemma4_unified_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    ("gemma4", {"vision_config": {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}}),
    ("llama", {"torch_dtype": "float16", "rope_theta": 5e5, "rope_scaling": None}),
    ("llama", {"torch_dtype": "float16", "dtype": "bfloat16", "num_key_value_heads": None, "head_dim": None}),
    ("llama", {"rope_scaling": LLAMA3, "rope_theta": 500000, "max_position_embeddings": 8192}),
    ("llama", {"rope_scaling": {"type": "linear", "factor": 2}, "rope_parameters": {"rope_theta": 7.0}}),
    ("llama", {"rope_scaling": {"type": "yarn", "factor": 2.0}, "original_max_position_embeddings": 1024}),
    ("llama", {"rope_parameters": {"rope_theta": 7.0}, "rope_theta": 9.0, "partial_rotary_factor": 1.0}),
    ("mistral", {"sliding_window": None, "hidden_size": 5120, "eos_token_id": [2, 3], "unknown": {"key": 1}}),
    ("ministral3", {"rope_theta": 5.0}),
    ("ministral3", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    ("ministral3", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "llama_4_scaling_beta": 0.2}}),
    ("mixtral", {"num_experts": 4, "hidden_size": 1024}),
    ("phi3", {"rope_scaling": {"type": "su", **FACTORS}, "max_position_embeddings": 131072}),
    ("phi3", {"rope_scaling": {"type": "longrope", "original_max_position_embeddings": 7, **FACTORS}}),
    ("qwen3_5_text", {"full_attention_interval": 2, "num_hidden_layers": 5, "partial_rotary_factor": 0.5}),
    ("qwen3_5_text", {"rope_scaling": {"rope_type": "default", "partial_rotary_factor": 0.75}, "rope_theta": 1e7}),
    ("idefics3", {"text_config": {"hidden_size": 576, "num_attention_heads": 9}, "pad_token_id": 2}),
    ("idefics3", {"text_config": {"model_type": "phi3"}, "vision_config": {"hidden_size": 768}}),
    ("smolvlm", {"text_config": {"hidden_size": 576, "num_attention_heads": 9}, "pad_token_id": 2}),
    ("llava", PIXTRAL | {"text_config": {"model_type": "mistral", "head_dim": 128, "rope_theta": 1e9}}),
    ("llava", PIXTRAL | {"vision_config": {"model_type": "pixtral", "rope_theta": 500.0}, "torch_dtype": "bfloat16"}),
    ("mistral3", {"text_config": {"model_type": "ministral3", "torch_dtype": "bfloat16"}, "vision_config": {}}),
    ("mistral3", {"text_config": {}, "tie_word_embeddings": False}),
    ("qwen2_vl", {"hidden_size": 1536, "num_attention_heads": 12, "rope_scaling": {"type": "mrope"}}),
    ("qwen2_vl", {"rope_theta": 5.0, "torch_dtype": "bfloat16", "tie_word_embeddings": True, "vision_token_id": 9}),
    ("qwen3_moe", {"num_experts": 16, "norm_topk_prob": True, "head_dim": 128}),
    (
        "qwen3_vl",
        {
            "vision_config": {"model_type": "qwen3_vl", "out_hidden_size": 4096, "num_attention_heads": 8},
            "text_config": {"rope_scaling": {"rope_type": "default", "mrope_section": [32, 16, 16]}},
        },
    ),
]
# Neither side reads these. Old configs hold sampling settings, which now come from generation_config.json.
NOTES = {"id2label", "label2id", "_pad_token_id", *transformers.GenerationConfig().to_dict()}
NOTES -= {"bos_token_id", "eos_token_id", "pad_token_id", "use_cache"}


def flat(settings, prefix=""):
    for name, value in settings.items():
        if isinstance(value, dict) and name not in NOTES:
            yield from flat(value, f"{prefix}{name}.")
        elif name not in NOTES:
            yield prefix + name, value


def assert_as_in_transformers(stored, folder):
    (folder / "config.json").write_text(json.dumps(stored))
    if stored["model_type"] in ("idefics3", "smolvlm"):
        edge = stored.get("vision_config", {}).get("image_size", 224)
        (folder / "preprocessor_config.json").write_text(json.dumps({"max_image_size": {"longest_edge": edge}}))
    ours = dict(flat(resolve_settings(EngineConfig(model=str(folder))).config))
    config = transformers.CONFIG_MAPPING[stored["model_type"]].from_dict(copy.deepcopy(stored))
    config.get_text_config().standardize_rope_params()  # again, as when transformers builds the model
    theirs = dict(flat(json.loads(config.to_json_string(use_diff=False))))

    # Fields that only some of transformers' classes have.
    prefix = "text_config." * ("text_config.hidden_size" in theirs)
    for name in ("attention_bias", "mlp_bias", "tie_word_embeddings"):
        for side in (ours, theirs):
            side.setdefault(prefix + name, False)
    for name in ("bos_token_id", "eos_token_id", "head_dim"):
        theirs.setdefault(prefix + name, None)
    # It writes these out as the config is read. Here they are worked out after hf_overrides, and logits test them.
    if f"{prefix}use_sliding_window" in theirs:
        for side in (ours, theirs):
            side.pop(f"{prefix}layer_types", None)
            side.pop(f"{prefix}sliding_window")
    for name, value in ((f"{prefix}intermediate_size", 12288), ("vision_config.deepstack_visual_indexes", [])):
        if name in ours:
            theirs.setdefault(name, value)
    if stored["model_type"] == "gemma3":  # SigLIP's own config lacks this field of Idefics3's
        del ours["vision_config.initializer_range"]
    # What it adds for its own use.
    for side in (ours, theirs):
        for name in ("model_type", "head_dim", "vocab_size", "rope_parameters.rope_type"):
            side.pop(f"vision_config.{name}", None)
        side.pop(f"{prefix}rope_parameters.max_position_embeddings", None)
        side.setdefault(f"{prefix}rope_parameters.partial_rotary_factor", 1.0)
    assert ours == theirs


@pytest.mark.parametrize("kind", BARE)
def test_the_defaults(kind, tmp_path):
    assert_as_in_transformers({"model_type": kind} | BARE[kind], tmp_path)


@pytest.mark.parametrize(("kind", "settings"), OLDER)
def test_partial_configs_and_older_spellings(kind, settings, tmp_path):
    assert_as_in_transformers({"model_type": kind} | settings, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("model", [SMOLVLM, SMOLLM, "ibm-granite/granite-docling-258M"])
def test_published_configs(model, tmp_path):
    assert_as_in_transformers(json.loads(Path(hf_hub_download(model, "config.json")).read_text()), tmp_path)


def described(folder, stored, **options):
    (folder / "config.json").write_text(json.dumps(stored))
    return resolve_settings(EngineConfig(model=str(folder), **options))


@pytest.mark.parametrize(("kind", "head_size"), [("phi3", 8), ("mixtral", 8), ("llama", 128)])
def test_an_override_of_the_width_reaches_a_head_size_that_the_config_leaves_open(tmp_path, kind, head_size):
    spec = described(tmp_path, {"model_type": kind}, hf_overrides={"hidden_size": 256})
    assert family_of(spec).decoder.heads.size == head_size


def test_torchs_aliases_and_a_trained_length_written_as_a_float(tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512.0}
    spec = described(tmp_path, {"model_type": "llama", "torch_dtype": "half", "rope_scaling": yarn})
    assert (spec.dtype, family_of(spec).rotary.original_max_position_embeddings) == ("float16", 512)


def test_an_overridden_trained_length_beats_the_one_beside_the_scaling(tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    stored = {"model_type": "llama", "original_max_position_embeddings": 1024}
    spec = described(tmp_path, stored, hf_overrides={"rope_scaling": yarn})
    assert family_of(spec).rotary.original_max_position_embeddings == 256
