"""Qwen3.5 and its successors, dense or with experts: delta-nets in three layers of four, behind Qwen3-VL's tower."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import msgspec

from vlm.config import Positive
from vlm.errors import ConfigError
from vlm.models.config import Json, TextConfig, require
from vlm.models.llama import Llama
from vlm.models.qwen3_vl import Qwen3VL, Qwen3VLConfig, Qwen3VLVisionConfig, interleaved_axes
from vlm.models.qwen_vl import QwenVLConfig
from vlm.tokenizer.base import TokenizerClass

if TYPE_CHECKING:
    from vlm.parallel.loader import Loader
    from vlm.text.layers import FeedForward, Mixer
    from vlm.text.state import Layer

_TOKENIZER = TokenizerClass("Qwen3_5Tokenizer", forced=True)
_DRAFT_HEAD = r"mtp\."


class Qwen35TextConfig(TextConfig, kw_only=True):
    vocab_size: Positive = 248320
    intermediate_size: Positive = 12288
    num_attention_heads: Positive = 16
    num_key_value_heads: Positive | None = 4
    head_dim: Positive | None = 256
    max_position_embeddings: Positive = 32768
    linear_conv_kernel_dim: Positive = 4
    linear_key_head_dim: Positive = 128
    linear_value_head_dim: Positive = 128
    linear_num_key_heads: Positive = 16
    linear_num_value_heads: Positive = 32
    layer_types: list[Literal["linear_attention", "full_attention"]] = msgspec.field(default_factory=list)
    eos_token_id: int | list[int] | None = None
    bos_token_id: Any = None

    @classmethod
    def modernize(cls, settings: Json) -> Json:
        if settings.get("layer_types") is None:
            interval = msgspec.convert(settings.pop("full_attention_interval", 4), Positive)
            layers = range(1, 1 + msgspec.convert(settings.get("num_hidden_layers", cls().num_hidden_layers), Positive))
            settings["layer_types"] = ["linear_attention" if n % interval else "full_attention" for n in layers]
        return super().modernize({"partial_rotary_factor": 0.25} | settings)


class Qwen35MoeTextConfig(Qwen35TextConfig, kw_only=True):
    hidden_size: Positive = 2048
    num_hidden_layers: Positive = 40
    num_key_value_heads: Positive | None = 2
    moe_intermediate_size: Positive = 512
    shared_expert_intermediate_size: Positive = 512
    num_experts: Positive = 256
    num_experts_per_tok: Positive = 8
    # These change no answer.
    output_router_logits: Any = False
    router_aux_loss_coef: Any = 0.001


class Qwen35Text(Llama):
    """Norms scale by 1 + their weight. Attention rotates part of each head, and has a gate on its output."""

    config_class: ClassVar[type[TextConfig]] = Qwen35TextConfig
    tokenizer_class = _TOKENIZER._replace(forced=False)
    rotates_part = True
    # A decoder that was taken out of a vision model may keep its names, and the tower.
    body_names = ("model.language_model", "model")
    unused_names = (_DRAFT_HEAD, r"model\.visual\.")

    config: Qwen35TextConfig

    def __init__(self, settings: Json, max_model_len: int | None) -> None:
        super().__init__(settings, max_model_len)
        config, rope = self.config, self.config.rope_parameters
        require(settings, attn_output_gate=True, mlp_bias=False, mlp_only_layers=[])
        require(rope, mrope_interleaved=True)
        for name in ("hidden_act", "output_gate_type"):
            if settings.get(name) != "swish":
                require(settings, **{name: "silu"})
        if len(config.layer_types) < config.num_hidden_layers:
            raise ConfigError(f"layer_types lists {len(config.layer_types)} of {config.num_hidden_layers} layers")
        if config.linear_num_value_heads % config.linear_num_key_heads:
            raise ConfigError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        axes = interleaved_axes(self.rotary.head_size // 2, rope.get("mrope_section", (11, 11, 10)))
        self.rotary = msgspec.structs.replace(self.rotary, axes=axes)
        self.decoder = replace(self.decoder, norm_plus_one=True)

    def build_layer(self, loader: Loader, index: int) -> Layer:
        from vlm.text.layers import DecoderLayer

        mixer, mlp = self._build_mixer(loader, index), self.build_mlp(loader, index)
        return DecoderLayer(loader, mixer, mlp, self.width, self.config.rms_norm_eps, norm_plus_one=True)

    def _build_mixer(self, loader: Loader, index: int) -> Mixer:
        from vlm.kernels.interface import DeltaHeads
        from vlm.text.delta_net import DeltaNet

        config, eps = self.config, self.config.rms_norm_eps
        if config.layer_types[index] == "full_attention":
            return self.build_attention(loader.at("self_attn"), index, gated=True, qk_norm_eps=eps, norm_plus_one=True)
        heads = DeltaHeads(
            key=config.linear_num_key_heads,
            value=config.linear_num_value_heads,
            key_size=config.linear_key_head_dim,
            value_size=config.linear_value_head_dim,
            taps=config.linear_conv_kernel_dim,
        )
        return DeltaNet(loader.at("linear_attn"), self.width, heads, eps)


class Qwen35MoeText(Qwen35Text):
    config_class = Qwen35MoeTextConfig
    tokenizer_class = _TOKENIZER

    config: Qwen35MoeTextConfig

    def __init__(self, settings: Json, max_model_len: int | None) -> None:
        super().__init__(settings, max_model_len)
        config = self.config
        if config.num_experts_per_tok > config.num_experts:
            raise ConfigError(f"num_experts_per_tok is more than the {config.num_experts} experts")
        routed = config.moe_intermediate_size * config.num_experts_per_tok
        self.decoder = replace(self.decoder, mlp_width=routed + config.shared_expert_intermediate_size)

    def build_mlp(self, loader: Loader, index: int) -> FeedForward:
        from vlm.text.experts import MixtureWithSharedExpert

        return MixtureWithSharedExpert(
            loader.at("mlp"),
            self.width,
            self.config.moe_intermediate_size,
            self.activation,
            experts=self.config.num_experts,
            top_k=self.config.num_experts_per_tok,
            shared=self.config.shared_expert_intermediate_size,
        )


class Qwen35VisionConfig(Qwen3VLVisionConfig, kw_only=True):
    deepstack_visual_indexes: list[int] = msgspec.field(default_factory=list)

    def __post_init__(self) -> None:
        if self.deepstack_visual_indexes:
            raise ValueError("deepstack_visual_indexes must be empty for this model")


class Qwen35Config(Qwen3VLConfig, kw_only=True):
    text_type = "qwen3_5_text"
    vision_class = Qwen35VisionConfig

    image_token_id: Any = 248056
    video_token_id: Any = 248057
    vision_start_token_id: Any = 248053
    vision_end_token_id: Any = 248054


class Qwen35MoeConfig(Qwen35Config, kw_only=True):
    text_type = "qwen3_5_moe_text"


class Qwen35(Qwen3VL):
    config_class: ClassVar[type[QwenVLConfig]] = Qwen35Config
    tokenizer_class = _TOKENIZER
    unused_names = (_DRAFT_HEAD,)


class Qwen35Moe(Qwen35):
    config_class = Qwen35MoeConfig
