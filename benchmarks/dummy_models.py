"""The models of the GPU's tests and benchmark, as folders for dummy weights: whole, a few layers deep, or tiny."""

import json
from pathlib import Path
from typing import Literal, NamedTuple

from benchmarks import pixtral_12b
from benchmarks.families import save_tokenizer
from benchmarks.published_sizes import SIZES, Size
from vlm.config import EngineConfig
from vlm.models import image_geometry, resolve_model

PIXTRAL = "Pixtral-12B"
Scale = Literal["whole", "shallow", "tiny"]
# Each form's quantization_config. "int4" is rounded as it loads.
FORMS = {
    "bf16": None,
    "fp8": {"quant_method": "fp8"},
    "int4": None,
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}
_TEMPLATE = "{% for part in messages[0].content %}{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}"


class Changes(NamedTuple):
    text: dict
    vision: dict
    top: dict | None = None
    images: dict | None = None


def _layers(*kinds: str) -> dict:
    return {"num_hidden_layers": len(kinds), "layer_types": [f"{kind}_attention" for kind in kinds]}


_TWO, _WINDOWED = {"num_hidden_layers": 2}, _layers("sliding", "full")
_QWEN3 = Changes(_TWO, {"depth": 2, "deepstack_visual_indexes": [0]})
_QWEN3_5 = Changes(_layers("linear", "full"), {"depth": 2})
# One layer of each kind: random layers amplify rounding, and more would test no other shape.
_SHALLOW = {
    PIXTRAL: Changes(_TWO, _TWO),
    "Qwen3-VL-8B": _QWEN3,
    "Qwen3-VL-30B-A3B": _QWEN3,
    "Qwen2-VL-7B": Changes(_TWO, {"depth": 2}),
    "Qwen2.5-VL-7B": Changes(_TWO, {"depth": 2, "fullatt_block_indexes": [1]}),
    "Qwen3.5-9B": _QWEN3_5,
    "Qwen3.5-35B-A3B": _QWEN3_5,
    "gemma-3-12b": Changes(_WINDOWED, _TWO),
    "gemma-4-E4B": Changes(_layers(*2 * ("sliding", "full")) | {"num_kv_shared_layers": 2}, _TWO),
    "gemma-4-26B-A4B": Changes(_WINDOWED, _TWO),
    "LightOnOCR-2-1B": Changes(_TWO, _TWO),
}
NAMES = list(_SHALLOW)


def _tiny(config: dict) -> Changes:
    """Few heads and experts, since Triton's interpreter runs one program at a time."""
    kind, old = config["model_type"], config.get("text_config", config)
    text = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 1, "num_key_value_heads": 1}
    text |= {"vocab_size": 1280, "vocab_size_per_layer_input": 1280}
    smaller = {"num_experts": 3, "num_experts_per_tok": 2, "top_k_experts": 2, "moe_intermediate_size": 128}
    smaller |= {"num_global_key_value_heads": 1, "linear_num_value_heads": 1}
    text |= {key: value for key, value in smaller.items() if key in old} | {"linear_num_key_heads": 1}
    vision = {"hidden_size": 128, "intermediate_size": 128, "embed_dim": 128, "out_hidden_size": 128}
    vision |= {"num_heads": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 128}
    if kind == "gemma3":
        return Changes(
            text, vision | {"image_size": 56}, {"mm_tokens_per_image": 4}, {"size": {"height": 56, "width": 56}}
        )
    return Changes(text, vision, images={"max_soft_tokens": 70} if kind == "gemma4" else None)


def _changed(size: Size, changes: Changes) -> Size:
    config = size.config | {"vision_config": size.config["vision_config"] | changes.vision} | (changes.top or {})
    config |= {"text_config": config["text_config"] | changes.text} if "text_config" in config else changes.text
    return size._replace(config=config, images=size.images and size.images | (changes.images or {}))


def sized(name: str, scale: Scale) -> Size:
    size = Size(pixtral_12b.CONFIG, 0) if name == PIXTRAL else SIZES[name]
    if scale != "whole":
        size = _changed(size, _SHALLOW[name])
    return _changed(size, _tiny(size.config)) if scale == "tiny" else size


def save(folder: Path, name: str, form: str, scale: Scale) -> dict:
    """Returns the arguments of `LLM`."""
    size = sized(name, scale)
    config = size.config | ({"quantization_config": FORMS[form]} if FORMS[form] else {})
    options = {"model": str(folder), "load_format": "dummy", "quantization": "int4" if form == "int4" else None}
    # Tiny ones are for the interpreter, which has no bfloat16. Gemma 3 overflows in float16.
    options["dtype"] = "bfloat16" if scale != "tiny" else "float32" if name.startswith("gemma-3") else "float16"
    if name == PIXTRAL:
        pixtral_12b.save(folder, fp8=False, config=config)
        return options
    size._replace(config=config).save(folder)
    geometry = image_geometry(resolve_model(EngineConfig(**options)), None)
    save_tokenizer(folder, geometry, (640, 480))
    return options | {"chat_template": _TEMPLATE.replace("'IMAGE'", json.dumps(geometry.placeholder))}
