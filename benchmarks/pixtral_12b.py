"""Pixtral-12B's published sizes, as a folder for `load_format="dummy"`."""

import json
import shutil
from importlib.resources import files
from pathlib import Path

CONFIG = {
    "model_type": "llava",
    "dtype": "bfloat16",
    "image_token_index": 10,
    "vision_feature_layer": -1,
    "vision_feature_select_strategy": "full",
    "text_config": {
        "model_type": "mistral",
        "hidden_size": 5120,
        "intermediate_size": 14336,
        "num_hidden_layers": 40,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 131072,
        "max_position_embeddings": 1024000,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e9,
        "sliding_window": None,
    },
    "vision_config": {"model_type": "pixtral", "hidden_act": "silu", "image_size": 1024, "patch_size": 16},
}


def save(folder: Path, *, fp8: bool) -> str:
    quantization = {"quantization_config": {"quant_method": "fp8"}} if fp8 else {}
    (folder / "config.json").write_text(json.dumps(CONFIG | quantization))
    shutil.copy(str(files("mistral_common") / "data/tekken_240911.json"), folder / "tekken.json")
    return str(folder)
