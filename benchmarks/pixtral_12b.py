"""Pixtral-12B's published sizes, as a folder for `load_format="dummy"`."""

import base64
import itertools
import json
import string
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
    "vision_config": {
        "model_type": "pixtral",
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "hidden_act": "silu",
        "image_size": 1024,
        "patch_size": 16,
    },
}
_CONTROLS = 1000


def resized(text: dict, vision: dict) -> dict:
    return CONFIG | {"text_config": CONFIG["text_config"] | text, "vision_config": CONFIG["vision_config"] | vision}


def save(folder: Path, *, fp8: bool, config: dict = CONFIG) -> str:
    quantization = {"quantization_config": {"quant_method": "fp8"}} if fp8 else {}
    (folder / "config.json").write_text(json.dumps(config | quantization))
    (folder / "tekken.json").write_text(json.dumps(_tokenizer(config["text_config"]["vocab_size"])))
    return str(folder)


def _tokenizer(size: int) -> dict:
    """Pixtral's prompt format over a made-up vocabulary: every byte, then words of three letters."""
    words = map(bytes, itertools.product(string.ascii_letters.encode(), repeat=3))
    tokens = [*(bytes([byte]) for byte in range(256)), *itertools.islice(words, size - _CONTROLS - 256)]
    counts = {"default_vocab_size": size, "default_num_special_tokens": _CONTROLS}
    return {
        "config": {"pattern": r"\S+|\s+", "version": "v3", **counts},
        "vocab": [{"token_bytes": base64.b64encode(token).decode()} for token in tokens],
        "multimodal": {"image_patch_size": 16, "max_image_size": 1024},
    }
