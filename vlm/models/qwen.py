"""Qwen's text models: Llama with biases in Qwen2, a norm on each head in Qwen3, and experts in Qwen3-MoE."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from vlm.config import Positive
from vlm.errors import ConfigError
from vlm.models.config import Json, TextConfig, require
from vlm.models.llama import Llama
from vlm.tokenizer.base import TokenizerClass

if TYPE_CHECKING:
    from vlm.parallel.loader import Loader
    from vlm.text.layers import Attention, FeedForward


class QwenConfig(TextConfig, kw_only=True):
    vocab_size: Positive = 151936
    intermediate_size: Positive = 22016
    num_key_value_heads: Positive | None = 32
    max_position_embeddings: Positive = 32768
    eos_token_id: int | list[int] | None = None
    bos_token_id: Any = None

    def window(self, index: int) -> int | None:
        """That layer's sliding window, if it has one."""
        return None


class Qwen2Config(QwenConfig, kw_only=True):
    fills_head_dim = False

    use_sliding_window: bool | None = False
    sliding_window: Positive | None = 4096
    max_window_layers: int | None = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def window(self, index: int) -> int | None:
        size = self.sliding_window if self.use_sliding_window else None
        if self.layer_types is None:
            return size if index >= (self.max_window_layers or 0) else None
        if len(self.layer_types) < self.num_hidden_layers:
            raise ConfigError(f"layer_types lists {len(self.layer_types)} of {self.num_hidden_layers} layers")
        if self.layer_types[index] == "full_attention":
            return None
        if size is None:
            raise ConfigError("layer_types has sliding_attention, which needs use_sliding_window and a sliding_window")
        return size


class _Qwen(Llama):
    config_class: ClassVar[type[QwenConfig]]
    config: QwenConfig

    def __init__(self, settings: Json, max_model_len: int | None) -> None:
        super().__init__(settings, max_model_len)
        self._windows = [self.config.window(index) for index in range(self.decoder.layers)]

    def build_attention(self, loader: Loader, index: int, **choices: Any) -> Attention:
        return super().build_attention(loader, index, window=self._windows[index], **choices)


class Qwen2(_Qwen):
    config_class: ClassVar[type[QwenConfig]] = Qwen2Config
    tokenizer_class = TokenizerClass("Qwen2Tokenizer", forced=True)

    def build_attention(self, loader: Loader, index: int, **choices: Any) -> Attention:
        return super().build_attention(loader, index, bias=True, output_bias=False, **choices)


class Qwen3Config(Qwen2Config, kw_only=True):
    head_dim: Positive | None = 128


class Qwen3(_Qwen):
    config_class: ClassVar[type[QwenConfig]] = Qwen3Config
    tokenizer_class = TokenizerClass("Qwen2Tokenizer")

    def build_attention(self, loader: Loader, index: int, **choices: Any) -> Attention:
        return super().build_attention(loader, index, qk_norm_eps=self.config.rms_norm_eps, **choices)


class ExpertsConfig(QwenConfig, kw_only=True):
    """What Qwen3's mixtures share, with the text model's defaults."""

    hidden_size: Positive = 2048
    intermediate_size: Positive = 6144  # of the layers that have no experts
    num_hidden_layers: Positive = 24
    num_key_value_heads: Positive | None = 4
    moe_intermediate_size: Positive = 768
    num_local_experts: Positive = 128
    num_experts_per_tok: Positive = 8
    decoder_sparse_step: Positive = 1
    mlp_only_layers: list[int] | None = None
    # These change no answer.
    output_router_logits: Any = False
    router_aux_loss_coef: Any = 0.001

    @classmethod
    def modernize(cls, settings: Json) -> Json:
        if "num_experts" in settings:
            settings["num_local_experts"] = settings.pop("num_experts")
        return super().modernize(settings)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.mlp_only_layers = self.mlp_only_layers or []
        if self.num_experts_per_tok > self.num_local_experts:
            raise ValueError(f"num_experts_per_tok is more than the {self.num_local_experts} experts")


class Qwen3WithExperts(Qwen3):
    config: ExpertsConfig

    def __init__(self, settings: Json, max_model_len: int | None) -> None:
        super().__init__(settings, max_model_len)
        config = self.config
        self.decoder = replace(self.decoder, mlp_width=config.moe_intermediate_size * config.num_experts_per_tok)

    def build_mlp(self, loader: Loader, index: int) -> FeedForward:
        from vlm.text.experts import MixtureOfExperts

        config = self.config
        if index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step:
            return super().build_mlp(loader, index)
        return MixtureOfExperts(
            loader.at("mlp"),
            self.width,
            config.moe_intermediate_size,
            self.activation,
            experts=config.num_local_experts,
            top_k=config.num_experts_per_tok,
        )


class Qwen3MoeConfig(ExpertsConfig, kw_only=True):
    fills_head_dim = False

    norm_topk_prob: bool = False
    use_sliding_window: bool = False
    sliding_window: Positive | None = 4096

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None


class Qwen3Moe(Qwen3WithExperts):
    config_class = Qwen3MoeConfig

    def __init__(self, settings: Json, max_model_len: int | None) -> None:
        super().__init__(settings, max_model_len)
        require(settings, norm_topk_prob=True)  # as every published model has it
