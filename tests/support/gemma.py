"""Random-weight Gemma models, with the published head counts and patterns of layers.

Heads of the published sizes are slow, so of these only `gemma3_text` and `gemma4_text` have them by default.
"""

import json

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from tests.support.checkpoints import _CORPUS, _save

_PARTS = (
    "{% macro parts(c) %}{% if c is string %}{{ c | trim }}{% else %}{% for p in c %}"
    "{{ p.text | trim if p.type == 'text' else MEDIA }}{% endfor %}{% endif %}{% endmacro %}"
)
_GEMMA3_TEMPLATE = _PARTS.replace("MEDIA", "'<start_of_image>'") + (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.role | replace('assistant', 'model') }}\n"
    "{{ parts(m.content) }}<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
# As in the published one, calls and their results are one turn of the model's, and keys are sorted.
GEMMA4_TEMPLATE = _PARTS.replace("MEDIA", "'<|' + p.type + '|>'") + (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, item in v | dictsort %}{{ k }}:{{ value(item) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for item in v %}{{ value(item) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    "{{ bos_token }}{% if tools or enable_thinking %}<|turn>system\n{{ '<|think|>\\n' if enable_thinking }}"
    "{% for t in tools or () %}<|tool>declaration:{{ t.function.name }}{{ value(t.function) }}<tool|>{% endfor %}"
    "<turn|>\n{% endif %}{% for m in messages %}{% if m.role == 'tool' %}"
    "<|tool_response>response:{{ m.name }}{{ value({'value': parts(m.content)}) }}<tool_response|>{% else %}"
    "{% if loop.first or loop.previtem.role != 'tool' or m.role == 'user' %}"
    "<|turn>{{ m.role | replace('assistant', 'model') }}\n{% endif %}"
    "{% if m.tool_calls and m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}"
    "{{ parts(m.content) }}{% for c in m.tool_calls %}"
    "<|tool_call>call:{{ c.function.name }}{{ value(c.function.arguments) }}<tool_call|>"
    "{% else %}<turn|>\n{% endfor %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>model\n{% endif %}"
)
_GEMMA3_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_GEMMA4_TOKENS = {
    **{"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"},
    **{"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"},
}
_GEMMA4_OTHERS = [
    *("<|turn>", "<turn|>", "<|video|>", "<|think|>", "<|channel>", "<channel|>", "<|tool>", "<tool|>", '<|"|>'),
    *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
]
PUBLISHED_HEADS = {"head_dim": 256, "global_head_dim": 512}
_WINDOWED, _FULL = "sliding_attention", "full_attention"


def new_tokenizer(named=_GEMMA4_TOKENS, others=_GEMMA4_OTHERS, template=GEMMA4_TEMPLATE):
    """As in the published ones, a run of line breaks is one token, so an image's own join those of the template."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    trained.train_from_iterator([*_CORPUS, "call:get{n:1}"], trainers.BpeTrainer(vocab_size=70, show_progress=False))
    model = json.loads(trained.to_str())["model"]
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces = dict.fromkeys([*pieces, *model["vocab"], "\n\n", "\n\n\n"])
    merges = [*dict.fromkeys([*map(tuple, model["merges"]), ("\n", "\n"), ("\n\n", "\n")])]
    vocab = {piece: id_ for id_, piece in enumerate(pieces)}
    tokenizer = transformers.GemmaTokenizer(vocab, merges, add_bos_token=True, extra_special_tokens=dict(named))
    tokenizer.add_tokens(list(others), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def _decoder(tokenizer, heads, kv_heads, layers=6, **others):
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 96, "intermediate_size": 168, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 2048}
    return sizes | {"sliding_window": 24} | others


def _saved(model, tokenizer, folder, **options):
    """Beyond `_save`: every stored scalar differs from its default, and the values are sized as trained ones are."""
    _save(model, folder)
    generator, less_one = torch.Generator().manual_seed(1), model.config.model_type.startswith("gemma3")
    for name, tensor in model.state_dict().items():
        leaf, noise = name.rpartition(".")[2], torch.randn(tensor.shape, generator=generator)
        if leaf in ("layer_scalar", "scale", "per_expert_scale", "std_scale"):
            tensor.copy_(0.9 + 0.1 * noise)
        elif leaf == "std_bias":
            tensor.copy_(3 * noise)
        elif leaf.endswith(("_min", "_max")):  # those of q's and k's inputs are equal, and v's differ
            size = 1.5 if name.endswith(("q_proj.input_" + leaf[-3:], "k_proj.input_" + leaf[-3:])) else 1.5 + noise / 8
            tensor.copy_(size if leaf.endswith("_max") else -size)
        elif name.endswith("model.norm.weight"):  # with positive scales, a tied head would only repeat its input
            tensor.copy_(0.5 * noise - int(less_one))
        elif name.endswith("k_norm.weight") and not less_one:  # which stands in for the scale of the scores
            tensor *= 1.5 / len(tensor) ** 0.5
        elif "norm" in name and less_one and not name.startswith("model.vision_tower"):
            tensor -= 1
        elif leaf in ("pos_embedding", "mm_input_projection_weight"):
            tensor.copy_(noise * (1 if leaf == "pos_embedding" else 0.1))
        elif name.endswith("router.proj.weight"):  # decisive, so that a tie for the last place matters little
            tensor *= 20
    model.save_pretrained(folder, **options)
    tokenizer.save_pretrained(folder)
    return str(folder)


def _gemma3_text(heads, kv_heads, **changes):
    tokenizer = new_tokenizer(_GEMMA3_TOKENS, ("<start_of_turn>", "<end_of_turn>"), _GEMMA3_TEMPLATE)
    return tokenizer, _decoder(tokenizer, heads, kv_heads, **changes)


def save_gemma3_text(folder, **changes):
    """The 1B's heads, with a cap on the logits that the published ones do without."""
    tokenizer, text = _gemma3_text(4, 1, **{"final_logit_softcapping": 4.0} | changes)
    return _saved(transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**text)), tokenizer, folder)


def save_gemma3(folder, images=None, head=False, **options):
    """The 4B's heads, with scores scaled as in the 27B. An image is 36 tokens, and so longer than the window."""
    rope = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    tokenizer, text = _gemma3_text(8, 4, query_pre_attn_scalar=42, head_dim=32, **rope)
    vision = {"hidden_size": 96, "intermediate_size": 136, "num_hidden_layers": 2, "num_attention_heads": 16}
    config = transformers.Gemma3Config(
        text_config=text,
        vision_config=vision | {"image_size": 168, "patch_size": 14, "vision_use_head": head},
        mm_tokens_per_image=36,
        image_token_index=tokenizer.image_token_id,
    )
    settings = {"size": {"height": 168, "width": 168}} | (images or {})
    transformers.Gemma3ImageProcessorPil(**settings).save_pretrained(folder)
    return _saved(transformers.Gemma3ForConditionalGeneration(config), tokenizer, folder, **options)


# The E2B: four windowed layers to a full one, of which the later ones share keys and values.
_SMALL = {
    "layer_types": 2 * [*4 * [_WINDOWED], _FULL],
    "num_kv_shared_layers": 5,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
}
_LARGE = {"attention_k_eq_v": True, "use_bidirectional_attention": "vision"}
_EXPERTS = {"enable_moe_block": True, "num_experts": 16, "top_k_experts": 8, "moe_intermediate_size": 48}


def _gemma4_text(shape, tokenizer, **changes):
    common = {"final_logit_softcapping": 6.0, "head_dim": 16, "global_head_dim": 32}
    if shape == "E2B":
        return _decoder(tokenizer, 8, 1, 10, vocab_size_per_layer_input=len(tokenizer), **common | _SMALL | changes)
    if shape == "12B":
        return _decoder(tokenizer, 16, 8, num_global_key_value_heads=1, **common | _LARGE | changes)
    moe = {"num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0} | _EXPERTS
    return _decoder(tokenizer, 16, 8, **common | _LARGE | moe | changes)


def _save_gemma4(folder, model_class, shape, vision, audio=None, changes=(), **options):
    """Images and frames take the smallest budget, of 70 tokens. A video is three frames."""
    tokenizer = new_tokenizer()
    ids = {f"{kind}_token_id": tokenizer.convert_tokens_to_ids(f"<|{kind}|>") for kind in ("image", "video", "audio")}
    text = _gemma4_text(shape, tokenizer, **dict(changes))
    config = model_class.config_class(text_config=text, vision_config=vision, audio_config=audio, **ids)
    sizes = {"max_soft_tokens": 70, "patch_size": vision["patch_size"], "pooling_kernel_size": 3}
    processors = {"image_processor": sizes, "video_processor": sizes | {"num_frames": 3}}
    (folder / "processor_config.json").write_text(json.dumps(processors))
    return _saved(model_class(config), tokenizer, folder, **options)


def _tower(heads, **choices):
    sizes = {"hidden_size": 8 * heads, "intermediate_size": 136, "num_hidden_layers": 2, "head_dim": 8, "patch_size": 4}
    return (
        sizes | {"num_attention_heads": heads, "num_key_value_heads": heads, "position_embedding_size": 512} | choices
    )


def save_gemma4_small(folder, **changes):
    """Like the E2B, with its clipped tower, and an audio tower that is not served."""
    audio = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32}
    model_class, vision = transformers.Gemma4ForConditionalGeneration, _tower(12, use_clipped_linears=True)
    return _save_gemma4(folder, model_class, "E2B", vision, audio, changes)


def save_gemma4_moe(folder, **changes):
    """Like the 26B, which is the 31B with experts."""
    model_class = transformers.Gemma4ForConditionalGeneration
    return _save_gemma4(folder, model_class, "26B", _tower(16, standardize=True), changes=changes)


def save_gemma4_unified(folder, **options):
    """Like the 12B."""
    vision = {"patch_size": 4, "mm_embed_dim": 80, "output_proj_dims": 80, "mm_posemb_size": 280}
    return _save_gemma4(folder, transformers.Gemma4UnifiedForConditionalGeneration, "12B", vision, {}, **options)


def save_gemma4_text(folder, **changes):
    """The E4B's heads and run of layers."""
    tokenizer = new_tokenizer()
    shape = {"num_key_value_heads": 2, "layer_types": None, "num_hidden_layers": 8, "num_kv_shared_layers": 2}
    text = _gemma4_text("E2B", tokenizer, use_double_wide_mlp=False, **PUBLISHED_HEADS) | shape | changes
    return _saved(transformers.Gemma4ForCausalLM(transformers.Gemma4TextConfig(**text)), tokenizer, folder)


def save_gemma4_unified_text(folder):
    tokenizer = new_tokenizer()
    config = transformers.Gemma4UnifiedTextConfig(**_gemma4_text("12B", tokenizer))
    return _saved(transformers.Gemma4UnifiedForCausalLM(config), tokenizer, folder)
