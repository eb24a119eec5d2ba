"""A random-weight Qwen3-VL in the published layout, with the 2B model's head counts."""

import json

import torch
import transformers

from tests.support.checkpoints import _decoder, _save, _save_tokenizer

_CONTROLS = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
]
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


def save_qwen3_vl(
    folder, tied=False, tower_width=128, tower_heads=16, dtype=torch.float32, template=_TEMPLATE, tags=(), **decoder
):
    """Four layers, of which the first three take deep-stack features. An image is 4 to 36 tokens.

    `tags` become tokens that are not special, as `<think>` is in the published tokenizer.
    """
    tokenizer = _save_tokenizer(folder, _CONTROLS, template, adds_bos=False)
    if tokenizer.add_tokens(list(tags)):
        tokenizer.save_pretrained(folder)
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]}
    text = _decoder(tokenizer, 16, 8) | {"num_hidden_layers": 4, "head_dim": 128} | decoder
    vision = {"depth": 4, "hidden_size": tower_width, "intermediate_size": 200, "num_heads": tower_heads}
    config = transformers.Qwen3VLConfig(
        text_config=text | {"rope_parameters": rope | {"rope_theta": 1e4}},
        vision_config=vision | {"out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": [0, 1, 2]},
        vision_start_token_id=3,
        vision_end_token_id=4,
        image_token_id=5,
        video_token_id=6,
        tie_word_embeddings=tied,
    )
    model = transformers.Qwen3VLForConditionalGeneration(config)
    _save(model, folder, dtype)

    # The published files predate `rope_parameters`, and give the tower the whole model's type.
    stored = json.loads((folder / "config.json").read_text())
    del stored["text_config"]["rope_parameters"], stored["vision_config"]["rope_parameters"]
    stored["text_config"] |= {"rope_scaling": rope, "rope_theta": 1e4}
    stored["vision_config"]["model_type"] = "qwen3_vl"
    (folder / "config.json").write_text(json.dumps(stored))
    classes = {"processor_class": "Qwen3VLProcessor", "image_processor_type": "Qwen2VLImageProcessorFast"}
    (folder / "preprocessor_config.json").write_text(json.dumps(IMAGE_SETTINGS | classes))
    (folder / "video_preprocessor_config.json").write_text(json.dumps(VIDEO_SETTINGS))
    return str(folder)
