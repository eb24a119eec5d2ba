"""Llama. Its relatives are subclasses that choose another attention or feed-forward."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from vlm.architecture import DecoderConfig, Heads, RotaryConfig, activation_named
from vlm.models.config import Json, TextConfig
from vlm.models.family import TextFamily
from vlm.tokenizer.base import TokenizerClass

if TYPE_CHECKING:
    from vlm.parallel.loader import Loader
    from vlm.text.layers import Attention, FeedForward
    from vlm.text.state import Layer


class LlamaConfig(TextConfig, kw_only=True):
    pretraining_tp: Any = 1


class Llama(TextFamily):
    config_class: ClassVar[type[TextConfig]] = LlamaConfig
    tokenizer_class = TokenizerClass()
    rotates_part: ClassVar[bool] = False  # whether transformers' class honours partial_rotary_factor

    def __init__(self, settings: Json, max_model_len: int | None) -> None:
        self.config = config = self.config_class.read(settings)
        assert config.num_key_value_heads
        self.width, positions = config.hidden_size, config.max_position_embeddings
        head_size = config.head_dim or self.width // config.num_attention_heads
        self.heads = Heads(config.num_attention_heads, config.num_key_value_heads, head_size)
        self.activation = activation_named(config.hidden_act)
        served = max_model_len or positions
        self.rotary = RotaryConfig.of(head_size, config.rope_parameters, positions, served, self.rotates_part)
        self.decoder = DecoderConfig(
            width=self.width,
            mlp_width=config.intermediate_size,
            layers=config.num_hidden_layers,
            heads=self.heads,
            vocab_size=config.vocab_size,
            max_positions=positions,
            norm_eps=config.rms_norm_eps,
            tied=bool(config.tie_word_embeddings),
        )

    def build_layer(self, loader: Loader, index: int) -> Layer:
        from vlm.text.layers import DecoderLayer

        attention, mlp = self.build_attention(loader.at("self_attn"), index), self.build_mlp(loader, index)
        return DecoderLayer(loader, attention, mlp, self.width, self.config.rms_norm_eps)

    def build_attention(self, loader: Loader, index: int, **choices: Any) -> Attention:
        """A relative passes the keywords of `Attention` in which it differs."""
        from vlm.text.layers import Attention

        usual: Json = {"rotary": self.rotary, "bias": bool(self.config.attention_bias)}
        return Attention(loader, self.width, self.heads, **usual | choices)

    def build_mlp(self, loader: Loader, index: int) -> FeedForward:
        return self.gated_mlp(loader.at("mlp"), "gate_proj", "up_proj")

    def gated_mlp(self, loader: Loader, gate: str, up: str) -> FeedForward:
        from vlm.parallel.layers import MLP

        widths = self.width, self.config.intermediate_size, self.width
        return MLP(loader, (gate, up, "down_proj"), widths, self.activation, bias=bool(self.config.mlp_bias))
