"""Random-weight Qwen models and LightOnOCR in their published layouts, with the smallest ones' head counts."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import _decoder, _save, _save_tokenizer

_CONTROLS = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
]
_TOKEN_IDS = {"vision_start_token_id": 3, "vision_end_token_id": 4, "image_token_id": 5, "video_token_id": 6}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' or 'image' in part or 'image_url' in part %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% elif part.type == 'video' or 'video' in part %}"
    "{% if add_vision_id %}Video: {% endif %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% elif 'text' in part %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}"
)
IMAGE_SETTINGS = {
    "size": {"shortest_edge": 64 * 64, "longest_edge": 192 * 192},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
}
VIDEO_SETTINGS = IMAGE_SETTINGS | {"size": {"shortest_edge": 4 * 64 * 64, "longest_edge": 6 * 128 * 128}}
# Qwen2-VL's one file serves images and videos. An image is 4 to 40 tokens, and a window 2 by 2 of them.
QWEN2_SETTINGS = {"min_pixels": 56 * 56, "max_pixels": 40 * 28 * 28, "patch_size": 14, "merge_size": 2}
QWEN2_SETTINGS |= {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 8, "moe_intermediate_size": 40, "mlp_only_layers": [1]}


def save_qwen3_vl(
    folder, tied=False, tower_width=128, tower_heads=16, dtype=torch.float32, template=_TEMPLATE, tags=(), **decoder
):
    """Four layers, of which the first three take deep-stack features. An image is 4 to 36 tokens."""
    tokenizer = _save_qwen_tokenizer(folder, template, tags)
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]}
    text = _decoder(tokenizer, 16, 8) | {"num_hidden_layers": 4, "head_dim": 128} | decoder
    vision = {"depth": 4, "hidden_size": tower_width, "intermediate_size": 200, "num_heads": tower_heads}
    config = transformers.AutoConfig.for_model(
        kind := "qwen3_vl_moe" if "num_experts" in text else "qwen3_vl",
        text_config=text | {"rope_parameters": rope | {"rope_theta": 1e4}},
        vision_config=vision | {"out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": [0, 1, 2]},
        **_TOKEN_IDS,
        tie_word_embeddings=tied,
    )
    _save(transformers.AutoModelForImageTextToText.from_config(config), folder, dtype)

    # The published files predate `rope_parameters`, and give the tower the whole model's type.
    stored = json.loads((folder / "config.json").read_text())
    del stored["text_config"]["rope_parameters"], stored["vision_config"]["rope_parameters"]
    stored["text_config"] |= {"rope_scaling": rope, "rope_theta": 1e4}
    stored["vision_config"]["model_type"] = kind
    (folder / "config.json").write_text(json.dumps(stored))
    classes = {"processor_class": "Qwen3VLProcessor", "image_processor_type": "Qwen2VLImageProcessorFast"}
    (folder / "preprocessor_config.json").write_text(json.dumps(IMAGE_SETTINGS | classes))
    (folder / "video_preprocessor_config.json").write_text(json.dumps(VIDEO_SETTINGS))
    return str(folder)


def save_qwen3_vl_moe(folder, transposed=True, **decoder):
    """The published checkpoints stack their experts as [experts, in, out]."""
    save_qwen3_vl(folder, **_EXPERTS | {"num_attention_heads": 32, "num_key_value_heads": 4} | decoder)
    tensors = load_file(folder / "model.safetensors")
    for down in [name for name in tensors if name.endswith("experts.down_proj")]:
        if (tensors[down].shape[2] == 96) != transposed:
            names = down, down.replace("down_proj", "gate_up_proj")
            tensors |= {name: tensors[name].mT.contiguous() for name in names}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def save_qwen2_vl(folder, kind="qwen2_vl", published=True, template=_TEMPLATE, tags=(), **decoder):
    """The published ones have a flat config and the old tensor names. Heads are 80 wide in the tower, as in theirs."""
    tokenizer = _save_qwen_tokenizer(folder, template, tags)
    query_heads = 12 if kind == "qwen2_vl" else 16
    width, rope = 16 * query_heads, {"type": "mrope", "mrope_section": [2, 3, 3]}
    text = _decoder(tokenizer, query_heads, 2) | {"hidden_size": width, "rope_scaling": rope, "rope_theta": 1e2}
    del text["head_dim"]
    vision = {"depth": 3, "num_heads": 2}
    if kind == "qwen2_vl":
        vision |= {"embed_dim": 160, "mlp_ratio": 2, "hidden_size": width}
    else:
        vision |= {"hidden_size": 160, "intermediate_size": 188, "out_hidden_size": width, "tokens_per_second": 2}
        vision |= {"window_size": 56, "fullatt_block_indexes": [1]}
    flat = text | decoder | _TOKEN_IDS | {"model_type": kind, "vision_config": vision, "tie_word_embeddings": published}
    config = transformers.CONFIG_MAPPING[kind].from_dict(json.loads(json.dumps(flat)))
    _save(transformers.AutoModelForImageTextToText.from_config(config), folder, save_original_format=published)
    if published:
        (folder / "config.json").write_text(json.dumps(flat))
    (folder / "preprocessor_config.json").write_text(json.dumps(QWEN2_SETTINGS))
    return str(folder)


def save_qwen2_5_vl(folder, **changes):
    return save_qwen2_vl(folder, "qwen2_5_vl", **changes)


def save_qwen2(folder, **changes):
    """The last two layers have a window."""
    window = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
    return save_qwen_text(folder, "qwen2", 14, 2, **window | changes)


def save_qwen3(folder, **changes):
    return save_qwen_text(folder, "qwen3", 16, 8, **{"tie_word_embeddings": True} | changes)


def save_qwen3_moe(folder, **changes):
    return save_qwen_text(folder, "qwen3_moe", 32, 4, **_EXPERTS | {"norm_topk_prob": True} | changes)


def save_qwen_text(folder, kind, query_heads, kv_heads, template=_TEMPLATE, tags=(), **decoder):
    tokenizer = _save_qwen_tokenizer(folder, template, tags)
    config = transformers.AutoConfig.for_model(kind, **_decoder(tokenizer, query_heads, kv_heads) | decoder)
    return _save(transformers.AutoModelForCausalLM.from_config(config), folder)


def save_lighton_ocr(folder, published=True):
    """The published ones have Mistral 3's model_type, and size images in patches, so a side may have an odd number."""
    template = _TEMPLATE.replace("<|vision_start|><|image_pad|><|vision_end|>", "<|image_pad|>")
    tokenizer = _save_qwen_tokenizer(folder, template)
    tower = {"hidden_size": 128, "intermediate_size": 200, "num_hidden_layers": 2, "num_attention_heads": 16}
    config = transformers.LightOnOcrConfig(
        vision_config=transformers.PixtralVisionConfig(**tower, hidden_act="silu", patch_size=14, image_size=154),
        text_config=transformers.Qwen3Config(**_decoder(tokenizer, 16, 8), tie_word_embeddings=True),
        image_token_id=5,
    )
    transformers.PixtralImageProcessorPil(size={"longest_edge": 154}, patch_size=14).save_pretrained(folder)
    _save(transformers.LightOnOcrForConditionalGeneration(config), folder)
    if published:
        older = {"model_type": "mistral3", "architectures": ["LightOnOCRForConditionalGeneration"]}
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | older))
    return str(folder)


def _save_qwen_tokenizer(folder, template, tags=()):
    """`tags` become tokens that are not special, as `<think>` is in the published tokenizer."""
    tokenizer = _save_tokenizer(folder, _CONTROLS, template, adds_bos=False)
    if tokenizer.add_tokens(list(tags)):
        tokenizer.save_pretrained(folder)
    return tokenizer
