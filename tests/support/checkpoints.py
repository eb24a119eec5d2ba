"""Small random-weight checkpoints with the real models' head counts, saved by transformers."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

_CORPUS = ["What is in this picture? Describe the image, then compare the two images.\n\nUser: Assistant: weather"]
_MISTRAL_CONTROLS = [
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"),
]
_IDEFICS_CONTROLS = [
    *("<|endoftext|>", "<|im_start|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
]
# Like Pixtral's first template, this reads a text part's `content` and has no tools.
_PIXTRAL_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content + eos_token }}{% else %}[INST]"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '[IMG]' if part.type == 'image' else part['content'] }}{% endfor %}{% endif %}[/INST]{% endif %}{% endfor %}"
)
_IDEFICS_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}: {% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<end_of_utterance>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
_TEXT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ m.content + eos_token if m.role == 'assistant' else '[INST]' + m.content + '[/INST]' }}{% endfor %}"
)


def save_pixtral(folder, **save_options):
    tokenizer = _save_tokenizer(folder, _MISTRAL_CONTROLS, _PIXTRAL_TEMPLATE)
    config = transformers.LlavaConfig(
        vision_config=transformers.PixtralVisionConfig(
            hidden_size=128, intermediate_size=200, num_hidden_layers=2, num_attention_heads=16, hidden_act="silu"
        ),
        text_config=transformers.MistralConfig(
            **_decoder(tokenizer, 32, 8), sliding_window=None, rope_parameters={"rope_theta": 1e4}
        ),
        image_token_index=10,
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
    )
    transformers.PixtralImageProcessorPil(size={"longest_edge": 128}).save_pretrained(folder)
    return _save(transformers.LlavaForConditionalGeneration(config), folder, **save_options)


def save_idefics3(folder, tile_edge=64, tower_heads=12, query_heads=9, kv_heads=3):
    """Tiles of 64 pixels and 4 tokens, on a grid of at most 3 by 3."""
    tokenizer = _save_tokenizer(folder, _IDEFICS_CONTROLS, _IDEFICS_TEMPLATE, adds_bos=False)
    vision = {"hidden_size": 96, "intermediate_size": 136, "num_hidden_layers": 2, "num_attention_heads": tower_heads}
    config = transformers.Idefics3Config(
        vision_config={**vision, "image_size": tile_edge, "patch_size": 16},
        text_config=transformers.LlamaConfig(**_decoder(tokenizer, query_heads, kv_heads) | {"hidden_size": 72}),
        image_token_id=3,
        pad_token_id=0,
        scale_factor=2,
    )
    sizes = {"size": {"longest_edge": 3 * tile_edge}, "max_image_size": {"longest_edge": tile_edge}}
    transformers.Idefics3ImageProcessorPil(**sizes).save_pretrained(folder)
    processor = {"processor_class": "Idefics3Processor", "image_seq_len": (tile_edge // 32) ** 2}
    (folder / "processor_config.json").write_text(json.dumps(processor))
    return _save(transformers.Idefics3ForConditionalGeneration(config), folder)


def save_text_model(folder, kind="llama", query_heads=8, kv_heads=2, dtype=torch.float32, **settings):
    tokenizer = _save_tokenizer(folder, _MISTRAL_CONTROLS, _TEXT_TEMPLATE)
    config = transformers.AutoConfig.for_model(kind, **_decoder(tokenizer, query_heads, kv_heads) | settings)
    return _save(transformers.AutoModelForCausalLM.from_config(config), folder, dtype)


def _decoder(tokenizer, query_heads, kv_heads):
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": 96,
        "intermediate_size": 168,
        "num_hidden_layers": 3,
        "num_attention_heads": query_heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 16,
        "max_position_embeddings": 2048,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


def _save_tokenizer(folder, controls, template, adds_bos=True):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=331, special_tokens=controls, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(_CORPUS, trainer)
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(f"{controls[1]} $A", special_tokens=[(controls[1], 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=controls[0], bos_token=controls[1], eos_token=controls[2]
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


def _save(model, folder, dtype=torch.float32, **options):
    """transformers' own initialisation is so small that attention is uniform, and would hide mistakes."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 1:
            values = 0.2 * values + name.endswith("weight")
        elif "embed_tokens" in name and model.config.tie_word_embeddings:
            values *= 0.2
        elif "embed_tokens" not in name and "position_embedding" not in name:
            gain = 1.5 if any(part in name for part in ("q_proj", "k_proj", "qkv_proj", "lm_head")) else 1
            values *= gain / (parameter.shape[-1] if "experts" in name else parameter[0].numel()) ** 0.5
        parameter.data = values
    model.to(dtype).save_pretrained(folder, **options)
    return str(folder)
