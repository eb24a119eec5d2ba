"""Mistral's text models: Llama with a sliding window, YaRN in Ministral 3, and experts in Mixtral."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from vlm.config import Positive
from vlm.models.config import Json, TextConfig
from vlm.models.llama import Llama
from vlm.tokenizer.base import TokenizerClass

if TYPE_CHECKING:
    from vlm.parallel.loader import Loader
    from vlm.text.layers import Attention, FeedForward


class MistralConfig(TextConfig, kw_only=True):
    intermediate_size: Positive = 14336
    num_key_value_heads: Positive | None = 8
    max_position_embeddings: Positive = 131072
    sliding_window: int | None = 4096


class Mistral(Llama):
    config_class: ClassVar[type[MistralConfig]] = MistralConfig
    tokenizer_class = TokenizerClass(forced=True)
    config: MistralConfig

    def build_attention(self, loader: Loader, index: int, **choices: Any) -> Attention:
        return super().build_attention(loader, index, window=self.config.sliding_window, **choices)


class Ministral3Config(MistralConfig, kw_only=True):
    vocab_size: Positive = 131072
    num_hidden_layers: Positive = 34
    head_dim: Positive | None = 128
    max_position_embeddings: Positive = 262144
    rms_norm_eps: float = 1e-5
    sliding_window: int | None = None
    pad_token_id: Any = 11

    @classmethod
    def modernize(cls, settings: Json) -> Json:
        if settings.get("rope_parameters") is None:
            settings["rope_parameters"] = {
                "type": "yarn",
                "rope_theta": 1e6,
                "factor": 16.0,
                "original_max_position_embeddings": 16384,
                "beta_fast": 32.0,
                "beta_slow": 1.0,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.1,
            }
        return super().modernize(settings)


class Ministral3(Mistral):
    config_class = Ministral3Config


class MixtralConfig(MistralConfig, kw_only=True):
    default_theta = 1e6
    fills_head_dim = False

    rms_norm_eps: float = 1e-5
    sliding_window: int | None = None
    num_local_experts: Positive = 8
    num_experts_per_tok: Positive = 2
    # These change no answer.
    output_router_logits: Any = False
    router_aux_loss_coef: Any = 0.001
    router_jitter_noise: Any = 0.0

    @classmethod
    def modernize(cls, settings: Json) -> Json:
        if "num_experts" in settings:
            settings["num_local_experts"] = settings.pop("num_experts")
        return super().modernize(settings)


class Mixtral(Mistral):
    config_class = MixtralConfig
    config: MixtralConfig

    def __init__(self, settings: Json, max_model_len: int | None) -> None:
        super().__init__(settings, max_model_len)
        self.decoder = replace(self.decoder, mlp_width=self.config.intermediate_size * self.config.num_experts_per_tok)

    def build_mlp(self, loader: Loader, index: int) -> FeedForward:
        from vlm.text.experts import MixtureOfExperts

        return MixtureOfExperts(
            loader.at("block_sparse_moe"),
            self.width,
            self.config.intermediate_size,
            self.activation,
            experts=self.config.num_local_experts,
            top_k=self.config.num_experts_per_tok,
            names=("w1", "w3", "w2"),
        )
