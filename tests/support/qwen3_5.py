"""Random-weight Qwen3.5 checkpoints in the published layout, with the published head counts and layer pattern."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import _decoder, _save
from tests.support.qwen import _TOKEN_IDS, IMAGE_SETTINGS, VIDEO_SETTINGS, _save_qwen_tokenizer

TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>")
# It behaves as the published template does: old reasoning is dropped, and the prompt opens the new.
TEMPLATE = (
    "{% macro shown(content) %}{% if content is string %}{{ content }}{% else %}{% for part in content %}"
    "{% if part.type in ('image', 'image_url') %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}{% endmacro %}"
    "{% if tools %}<|im_start|>{{ 'system\\n' + tools | tojson }}<function=f><|im_end|>{% endif %}"
    "{% for m in messages %}{% set text = shown(m.content) | trim %}{% if m.role == 'tool' %}"
    "<|im_start|>{{ 'user\\n<tool_response>\\n' + text + '\\n</tool_response>' }}"
    "{% else %}<|im_start|>{{ m.role + '\\n' }}"
    "{% if m.role == 'assistant' and not messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}"
    "{{ '<think>\\n' + m.reasoning_content | default('') + '\\n</think>\\n\\n' }}{% endif %}{{ text }}"
    "{% for call in m.tool_calls %}{{ '\\n' if not loop.first else '\\n\\n' if text }}"
    "{{ '<tool_call>\\n<function=' + call.function.name + '>\\n' }}"
    "{% for key, value in call.function.arguments | items %}{{ '<parameter=' + key + '>\\n' }}"
    "{{ value | tojson if value is iterable and value is not string else value }}{{ '\\n</parameter>\\n' }}"
    "{% endfor %}{{ '</function>\\n</tool_call>' }}{% endfor %}{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n<think>\\n' }}"
    "{{ '\\n</think>\\n\\n' if enable_thinking is false }}{% endif %}"
)
_EXPERTS = {
    "num_experts": 12,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 56,
}


def delta_heads(keys, values, key_size, value_size):
    names = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    return {f"linear_{name}": n for name, n in zip(names, (keys, values, key_size, value_size), strict=True)}


def save_qwen3_5(folder, **changes):
    """The attention of the 0.8B, and the delta-net head counts of the 27B."""
    return _save_model(folder, "qwen3_5", 8, 2, **delta_heads(16, 48, 32, 16) | {"head_dim": 256} | changes)


def save_qwen3_5_moe(folder, **changes):
    return _save_model(folder, "qwen3_5_moe", 16, 2, **delta_heads(16, 32, 16, 16) | _EXPERTS | changes)


def save_qwen3_5_text(folder, **changes):
    """The delta-net of the 0.8B, and the attention head counts of the 27B."""
    usual = delta_heads(16, 16, 128, 128) | {"num_hidden_layers": 4, "tie_word_embeddings": True}
    return _save_model(folder, "qwen3_5_text", 24, 4, **usual | changes)


def save_qwen3_5_moe_text(folder, **changes):
    usual = delta_heads(16, 64, 8, 8) | _EXPERTS | {"num_hidden_layers": 4, "num_experts_per_tok": 10}
    return _save_model(folder, "qwen3_5_moe_text", 32, 2, **usual | changes)


def _save_model(folder, kind, query_heads, kv_heads, template=TEMPLATE, tags=TAGS, rope=(), original=True, **changes):
    """`original` chooses between the two sets of names under which transformers can save a model."""
    tokenizer = _save_qwen_tokenizer(folder, template, tags)
    text = _decoder(tokenizer, query_heads, kv_heads) | {"num_hidden_layers": 5, "head_dim": 64} | changes
    sections = [11, 11, 10] if text["head_dim"] == 256 else [3, 3, 2]
    usual = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, "mrope_interleaved": True}
    text["rope_parameters"] = usual | {"partial_rotary_factor": 0.25} | dict(rope)
    if kind.endswith("_text"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **text))
    else:
        vision = {"depth": 2, "hidden_size": 96, "intermediate_size": 200, "num_heads": 12, "out_hidden_size": 96}
        config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision, **_TOKEN_IDS)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        classes = {"processor_class": "Qwen3VLProcessor", "image_processor_type": "Qwen2VLImageProcessorFast"}
        (folder / "preprocessor_config.json").write_text(json.dumps(IMAGE_SETTINGS | classes))
        (folder / "video_preprocessor_config.json").write_text(json.dumps(VIDEO_SETTINGS))
    _save(model, folder, save_original_format=original)

    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith("A_log"):  # most heads remember for hundreds of tokens, so that a wrong state shows
            tensors[name] = torch.linspace(-7, 1, len(tensor))[tensor.argsort()]
        elif name.endswith("mlp.gate.weight"):  # the last expert chosen then counts for little, as a tie may swap it
            tensors[name] = 2 * tensor
        elif name.endswith("norm.weight") and "visual" not in name and "linear_attn" not in name:
            tensors[name] = tensor - 1
    save_file(tensors | {"mtp.fc.weight": torch.ones(96, 192)}, folder / "model.safetensors", {"format": "pt"})
    return str(folder)
