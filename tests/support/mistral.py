"""Mistral 3 with random weights, and copies of checkpoints in Mistral's own layout."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from tests.support import checkpoints

TRAINED_LENGTH = 32
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 64.0,
    "original_max_position_embeddings": TRAINED_LENGTH,
    "beta_fast": 4.0,
    "beta_slow": 0.5,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
YARN_PARAMS = {
    "yarn": {
        "original_max_position_embeddings": TRAINED_LENGTH,
        "factor": 64,
        "apply_scale": False,
        "beta": 4,
        "alpha": 0.5,
    },
    "llama_4_scaling": {"original_max_position_embeddings": TRAINED_LENGTH, "beta": 0.1},
}


def save_mistral3(folder, ministral=False, **save_options):
    """Mistral Small 3.x, or Ministral 3 with its YaRN and its tied head."""
    tokenizer = checkpoints._save_tokenizer(folder, checkpoints._MISTRAL_CONTROLS, checkpoints._PIXTRAL_TEMPLATE)
    decoder = checkpoints._decoder(tokenizer, 32, 8) | {"sliding_window": None, "tie_word_embeddings": ministral}
    kind, rotary = ("ministral3", dict(YARN)) if ministral else ("mistral", {"rope_theta": 1e4})
    tower = {"hidden_size": 128, "intermediate_size": 200, "num_hidden_layers": 2, "num_attention_heads": 16}
    config = transformers.Mistral3Config(
        vision_config=transformers.PixtralVisionConfig(**tower, hidden_act="silu", patch_size=14, image_size=140),
        text_config=transformers.AutoConfig.for_model(kind, **decoder, rope_parameters=rotary),
        tie_word_embeddings=ministral,
    )
    transformers.PixtralImageProcessorPil(size={"longest_edge": 140}, patch_size=14).save_pretrained(folder)
    return checkpoints._save(transformers.Mistral3ForConditionalGeneration(config), folder, **save_options)


def save_mistral_layout(model, source, folder, *, fp8=False, shards=1, **params):
    """Write transformers' `model` as Mistral would, beside the tokenizer.json of `source`.

    With `fp8`, the decoder's layers get a scale for each channel, and `model` is left with the rounded weights.
    """
    folder.mkdir(exist_ok=True)
    for path in [*Path(source).glob("tokenizer*"), *Path(source).glob("*.jinja")]:
        shutil.copy(path, folder)
    text, body = model.config.get_text_config(), getattr(model.model, "language_model", model.model)
    tensors = {"tok_embeddings.weight": body.embed_tokens.weight, "norm.weight": body.norm.weight}
    if not model.config.tie_word_embeddings:
        tensors["output.weight"] = model.lm_head.weight
    for index, layer in enumerate(body.layers):
        parts = layer.self_attn, layer.mlp, layer.input_layernorm, layer.post_attention_layernorm
        tensors |= _block(f"layers.{index}", *parts, text.head_dim, fp8)
    params = {
        "dim": text.hidden_size,
        "n_layers": text.num_hidden_layers,
        "head_dim": text.head_dim,
        "hidden_dim": text.intermediate_size,
        "n_heads": text.num_attention_heads,
        "n_kv_heads": text.num_key_value_heads,
        "rope_theta": text.rope_parameters["rope_theta"],
        "norm_eps": text.rms_norm_eps,
        "vocab_size": text.vocab_size,
        "max_position_embeddings": text.max_position_embeddings,
        "tied_embeddings": model.config.tie_word_embeddings,
        "kv_lora_rank": None,
        "quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"} if fp8 else None,
    } | params
    if hasattr(model.model, "vision_tower"):
        params["vision_encoder"] = _add_vision(tensors, model)
    (folder / "params.json").write_text(json.dumps(params))
    names = [f"consolidated-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    places = {name: names[n % shards] if shards > 1 else "consolidated.safetensors" for n, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file(
            {name: tensors[name].detach().contiguous() for name in tensors if places[name] == file}, folder / file
        )
    if shards > 1:
        (folder / "consolidated.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def _add_vision(tensors, model):
    tower, projector, config = model.model.vision_tower, model.model.multi_modal_projector, model.config.vision_config
    tensors["vision_encoder.patch_conv.weight"] = tower.patch_conv.weight
    tensors["vision_encoder.ln_pre.weight"] = tower.ln_pre.weight
    for index, layer in enumerate(tower.transformer.layers):
        parts = layer.attention, layer.feed_forward, layer.attention_norm, layer.ffn_norm
        tensors |= _block(f"vision_encoder.transformer.layers.{index}", *parts, config.head_dim, False)
    tensors |= projector.linear_1.state_dict(prefix="vision_language_adapter.w_in.")
    tensors |= projector.linear_2.state_dict(prefix="vision_language_adapter.w_out.")
    same = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "patch_size")
    params = {name: getattr(config, name) for name in same} | {"image_size": 128, "image_token_id": 10}
    if model.config.model_type == "llava":
        return params
    tensors["pre_mm_projector_norm.weight"] = projector.norm.weight
    tensors["patch_merger.merging_layer.weight"] = projector.patch_merger.merging_layer.weight
    merger = {"mm_projector_id": "patch_merge", "spatial_merge_size": 2, "add_pre_mm_projector_layer_norm": True}
    return params | merger | {"adapter_bias": False, "image_size": 140, "max_image_size": 140}


def _block(prefix, attention, mlp, first_norm, second_norm, head_size, fp8):
    linears = {f"attention.w{part}": getattr(attention, f"{part}_proj").weight for part in "qkvo"}
    tensors = {"attention_norm.weight": first_norm.weight, "ffn_norm.weight": second_norm.weight}
    if hasattr(mlp, "experts"):
        tensors["feed_forward.gate.weight"] = mlp.gate.weight
        for index, (both, down) in enumerate(zip(mlp.experts.gate_up_proj, mlp.experts.down_proj, strict=True)):
            parts = zip("132", (*both.chunk(2), down), strict=True)
            linears |= {f"feed_forward.experts.{index}.w{number}": weight.clone() for number, weight in parts}
    else:
        parts = zip("132", (mlp.gate_proj, mlp.up_proj, mlp.down_proj), strict=True)
        linears |= {f"feed_forward.w{number}": module.weight for number, module in parts}
    for name, weight in linears.items():
        rows = torch.arange(len(weight))
        if name[-2:] in ("wq", "wk"):
            # Rows 2i and 2i + 1 of a head are what transformers keeps at i and at i + half a head.
            within = rows % head_size
            rows = rows - within + within // 2 + within % 2 * (head_size // 2)
        values = weight.detach()
        if fp8:
            scales = values.abs().amax(1, keepdim=True) / 448
            values = (values / scales).to(torch.float8_e4m3fn)
            weight.data = values.float() * scales
            tensors |= {f"{name}.qscale_weight": scales[rows], f"{name}.qscale_act": torch.ones(())}
        tensors[f"{name}.weight"] = values[rows]
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}
