"""Mistral's own checkpoint format: params.json and tensor names, turned into transformers'."""

import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

import msgspec

from vlm.config import Positive
from vlm.errors import ConfigError

_PositiveFloat = Annotated[float, msgspec.Meta(gt=0)]
_USUAL_CONTEXT = 128_000


class _Strict(msgspec.Struct, forbid_unknown_fields=True):
    """A setting that is not listed may change the answers, so it is refused. A Literal lists what is implemented."""


class _Vision(_Strict):
    hidden_size: Positive
    intermediate_size: Positive
    num_hidden_layers: Positive
    num_attention_heads: Positive
    image_size: Positive
    patch_size: Positive
    max_image_size: Positive | None = None
    num_channels: Literal[3] = 3
    rope_theta: _PositiveFloat = 1e4
    adapter_bias: bool = True
    add_pre_mm_projector_layer_norm: bool = False
    mm_projector_id: Literal["", "patch_merge"] = ""
    spatial_merge_size: Positive = 1
    # The tokenizer decides these.
    image_token_id: int = 10
    image_break_token_id: int = 12
    image_end_token_id: int = 13


class _Yarn(_Strict):
    original_max_position_embeddings: Positive
    factor: _PositiveFloat
    beta: _PositiveFloat = 32.0
    alpha: _PositiveFloat = 1.0
    apply_scale: bool = True


class _QueryGrowth(_Strict):
    original_max_position_embeddings: Positive
    beta: float


class _Experts(_Strict):
    num_experts: Positive
    num_experts_per_tok: Positive


class _Quantization(_Strict):
    qformat_weight: Literal["fp8_e4m3"]
    qscheme_weight: str = ""  # the shape of a stored scale says the same
    block_size_out: Positive | None = None
    block_size_in: Positive | None = None
    # Activations are never rounded.
    qscheme_act: str = ""
    qdynamic_act: bool = False


class _Params(_Strict):
    dim: Positive
    n_layers: Positive
    hidden_dim: Positive
    n_heads: Positive
    vocab_size: Positive
    norm_eps: _PositiveFloat
    n_kv_heads: Positive | None = None
    head_dim: Positive | None = None
    rope_theta: _PositiveFloat | None = None
    sliding_window: Positive | list[Positive | None] | None = None
    max_position_embeddings: Positive | None = None
    max_seq_len: Positive | None = None
    max_batch_size: int = 0
    tied_embeddings: bool = False
    activation: str = "silu"
    model_type: Literal["transformer"] = "transformer"
    causal: bool = True
    use_biases: bool = False
    yarn: _Yarn | None = None
    llama_4_scaling: _QueryGrowth | None = None
    moe: _Experts | None = None
    vision_encoder: _Vision | None = None
    quantization: _Quantization | None = None
    quantization_config: dict[str, Any] | None = None


def translate(stored: dict[str, Any], known_context: int | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config and the image processor's settings. `known_context` serves where params.json gives none."""
    stored = _without_nulls(stored)
    # llm-compressor puts its own config where Mistral puts FP8's.
    if isinstance(given := stored.get("quantization"), dict) and {"config_groups", "quant_method"} & given.keys():
        stored.setdefault("quantization_config", stored.pop("quantization"))
    try:
        params = msgspec.convert(stored, _Params)
    except msgspec.ValidationError as error:
        raise ConfigError(str(error)) from None
    if not params.causal or params.use_biases:
        raise ConfigError("causal must be true and use_biases false")
    text = _text(params, known_context)
    shared: dict[str, Any] = {"tie_word_embeddings": params.tied_embeddings}
    if quantization := _quantization(params):
        shared["quantization_config"] = quantization
    if not (vision := params.vision_encoder):
        return text | shared, {}
    images = {"size": {"longest_edge": vision.max_image_size or vision.image_size}}
    return _multimodal(vision) | shared | {"text_config": text}, images


def _without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    """Mistral lists the features that a model lacks as null."""
    return {
        name: _without_nulls(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if value is not None
    }


def _text(params: _Params, known_context: int | None) -> dict[str, Any]:
    windows = set(params.sliding_window) if isinstance(params.sliding_window, list) else {params.sliding_window}
    if len(windows) != 1:
        raise ConfigError("a sliding_window that differs between layers is not supported")
    window, yarn = windows.pop(), params.yarn
    stretched = int(yarn.factor * yarn.original_max_position_embeddings) if yarn else None
    context = params.max_position_embeddings or params.max_seq_len or known_context or stretched or _USUAL_CONTEXT
    text = {
        "model_type": "ministral3" if yarn or params.llama_4_scaling else "mistral",
        "hidden_size": params.dim,
        "intermediate_size": params.hidden_dim,
        "num_hidden_layers": params.n_layers,
        "num_attention_heads": params.n_heads,
        "num_key_value_heads": params.n_kv_heads or params.n_heads,
        "head_dim": params.head_dim or params.dim // params.n_heads,
        "vocab_size": params.vocab_size,
        "rms_norm_eps": params.norm_eps,
        "hidden_act": params.activation,
        "sliding_window": window,
        "max_position_embeddings": context,
        "tie_word_embeddings": params.tied_embeddings,
        "pad_token_id": None,
        # The first Mistral 7B, with a window, and the first Mixtral, without, do not state their base.
        "rope_parameters": {"rope_theta": params.rope_theta or (1e4 if window else 1e6)} | _rotary_scaling(params),
    }
    if moe := params.moe:
        text |= {"model_type": "mixtral", "num_local_experts": moe.num_experts}
        text["num_experts_per_tok"] = moe.num_experts_per_tok
    return text


def _rotary_scaling(params: _Params) -> dict[str, Any]:
    scaling: dict[str, Any] = {"rope_type": "default"}
    if yarn := params.yarn:
        scaling = {
            "rope_type": "yarn",
            "factor": yarn.factor,
            "original_max_position_embeddings": yarn.original_max_position_embeddings,
            "beta_fast": yarn.beta,
            "beta_slow": yarn.alpha,
        } | ({} if yarn.apply_scale else {"attention_factor": 1.0})
    if growth := params.llama_4_scaling:
        trained = growth.original_max_position_embeddings
        if scaling.setdefault("original_max_position_embeddings", trained) != trained:
            raise ConfigError("yarn and llama_4_scaling must have the same original_max_position_embeddings")
        scaling["llama_4_scaling_beta"] = growth.beta
    return scaling


def _quantization(params: _Params) -> dict[str, Any] | None:
    if params.quantization_config or not (stored := params.quantization):
        return params.quantization_config or None
    block = [stored.block_size_out, stored.block_size_in]
    return {"quant_method": "fp8", "weight_block_size": block if all(block) else None}


def _multimodal(vision: _Vision) -> dict[str, Any]:
    merges = vision.mm_projector_id == "patch_merge"
    if merges != vision.add_pre_mm_projector_layer_norm or (vision.spatial_merge_size > 1 and not merges):
        raise ConfigError(
            "mm_projector_id='patch_merge', add_pre_mm_projector_layer_norm and spatial_merge_size "
            "are supported only together"
        )
    same = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "image_size", "patch_size")
    tower = {name: getattr(vision, name) for name in same}
    tower |= {"model_type": "pixtral", "hidden_act": "silu", "rope_theta": vision.rope_theta}
    config = {
        "vision_config": tower,
        "image_token_index": vision.image_token_id,
        "vision_feature_layer": -1,
        "projector_hidden_act": "gelu",
        "multimodal_projector_bias": vision.adapter_bias,
    }
    if merges:
        return config | {"model_type": "mistral3", "spatial_merge_size": vision.spatial_merge_size}
    return config | {"model_type": "llava", "vision_feature_select_strategy": "full"}


_ATTENTION = [(r"\.attention\.w([qkvo])\.", r".attention.\1_proj.")]
_MLP = [
    (rf"\.feed_forward\.w{number}\.", f".feed_forward.{name}_proj.")
    for number, name in enumerate(("gate", "down", "up"), start=1)
]
_VISION = [
    (r"^vision_encoder\.", "vision_tower."),
    (r"^vision_language_adapter\.w_in\.", "multi_modal_projector.linear_1."),
    (r"^vision_language_adapter\.w_out\.", "multi_modal_projector.linear_2."),
    (r"^pre_mm_projector_norm\.", "multi_modal_projector.norm."),
    (r"^patch_merger\.", "multi_modal_projector.patch_merger."),
]
_DECODER = [
    (r"^tok_embeddings\.", "embed_tokens."),
    (r"\.attention\.", ".self_attn."),
    (r"\.kv_fake_quantizer\.qscale_act$", ".kv_scale"),
    (r"\.attention_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"\.feed_forward\.(gate|experts)\.", r".block_sparse_moe.\1."),
    (r"\.feed_forward\.", ".mlp."),
]


def renamer(stored: Iterable[str]) -> Callable[[str], str]:
    """For a checkpoint with these names. Beside a tower, transformers keeps the decoder one level down."""
    prefix = "language_model." if any(name.startswith("vision_encoder.") for name in stored) else ""

    def rename(name: str) -> str:
        name = _replaced(name, _ATTENTION + _MLP)
        if (vision := _replaced(name, _VISION)) != name:
            return vision
        if name.startswith("output."):
            return f"{prefix}lm_head{name.removeprefix('output')}"
        # This also hides a tensor that already has transformers' name, whose rotary pairs must not be reordered.
        return f"{prefix}model.{_replaced(name, _DECODER)}"

    return rename


def _replaced(name: str, rules: list[tuple[str, str]]) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name
