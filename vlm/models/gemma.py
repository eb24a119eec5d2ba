"""The decoders of Gemma 3 and Gemma 4: windowed layers between full ones, each kind with its own rotary base."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import msgspec

from vlm.architecture import DecoderConfig, Heads, RotaryConfig, activation_named
from vlm.config import Positive
from vlm.errors import ConfigError
from vlm.models.config import Config, Json, require
from vlm.models.family import TextFamily
from vlm.tokenizer.base import TokenizerClass

if TYPE_CHECKING:
    from vlm.parallel.layers import MLP
    from vlm.parallel.loader import Loader
    from vlm.text.layers import Attention
    from vlm.text.sandwich import LayerEmbeddings
    from vlm.text.state import Layer

_WINDOWED, _FULL = "sliding_attention", "full_attention"
_Index = Annotated[str, msgspec.Meta(pattern=r"^\d{1,6}$")]
_Count = Annotated[int, msgspec.Meta(ge=0)]


class _GemmaConfig(Config, kw_only=True):
    vocab_size: Positive = 262144
    hidden_size: Positive = 2304
    intermediate_size: Positive = 9216
    num_hidden_layers: Positive = 30
    num_attention_heads: Positive = 8
    num_key_value_heads: Positive = 4
    head_dim: Positive = 256
    hidden_activation: str = "gelu_pytorch_tanh"
    max_position_embeddings: Positive = 131072
    rms_norm_eps: float = 1e-6
    rope_parameters: dict[str, Json] = msgspec.field(default_factory=dict)  # by layer type
    attention_bias: bool = False
    sliding_window: Positive = 512
    layer_types: list[Literal["sliding_attention", "full_attention"]] = msgspec.field(default_factory=list)
    final_logit_softcapping: Annotated[float, msgspec.Meta(gt=0)] | None = None
    tie_word_embeddings: bool = True
    eos_token_id: int | list[int] | None = 1
    pad_token_id: _Count | None = 0
    # These change no answer.
    bos_token_id: Any = 2
    attention_dropout: Any = 0.0
    initializer_range: Any = 0.02
    use_cache: Any = True

    @classmethod
    def with_layers(cls, settings: Json, period: Any, rotaries: Json) -> Json:
        """Fill in each layer's type, with a full one in every `period`, and each type's rotary parameters."""
        if settings.get("layer_types") is None:
            count = settings.get("num_hidden_layers", cls().num_hidden_layers)
            count, period = msgspec.convert((count, period), tuple[Positive, Positive])
            settings["layer_types"] = [_WINDOWED if (index + 1) % period else _FULL for index in range(count)]
        given = dict(msgspec.convert(settings.get("rope_parameters") or {}, Json))
        by_type = {kind: msgspec.convert(given.pop(kind, None) or usual, Json) for kind, usual in rotaries.items()}
        # What is left was set by an override, or is an older config's scaling. Windows are too short to need either.
        given |= msgspec.convert(settings.pop("rope_scaling", None) or {}, Json)
        by_type[_FULL] = by_type[_FULL] | ({"rope_type": given["type"]} if "type" in given else {}) | given
        usual = {kind: {"rope_type": "default", "rope_theta": each["rope_theta"]} for kind, each in rotaries.items()}
        return settings | {"rope_parameters": {kind: usual[kind] | each for kind, each in by_type.items()}}


class _Gemma(TextFamily):
    config_class: ClassVar[type[_GemmaConfig]]

    def __init__(self, settings: Json, max_model_len: int | None) -> None:
        self.config = config = self.config_class.read(settings)
        if len(config.layer_types) != config.num_hidden_layers:
            raise ConfigError(f"layer_types must have an entry for each of {config.num_hidden_layers} layers")
        self.width, positions = config.hidden_size, config.max_position_embeddings
        self.activation = activation_named(config.hidden_activation)
        self.heads = {kind: self._heads_of(kind) for kind in dict.fromkeys(config.layer_types)}
        self.rotaries = {
            kind: RotaryConfig.of(heads.size, config.rope_parameters[kind], positions, max_model_len or positions)
            for kind, heads in self.heads.items()
        }
        self.decoder = DecoderConfig(
            width=self.width,
            mlp_width=config.intermediate_size,
            layers=config.num_hidden_layers,
            heads=self.heads[config.layer_types[0]],
            vocab_size=config.vocab_size,
            max_positions=positions,
            norm_eps=config.rms_norm_eps,
            tied=config.tie_word_embeddings,
            embedding_scale=self.width**0.5,
            logit_cap=config.final_logit_softcapping,
            window=config.sliding_window if _WINDOWED in self.heads else None,
        )

    def _heads_of(self, kind: str) -> Heads:
        return Heads(self.config.num_attention_heads, self.config.num_key_value_heads, self.config.head_dim)

    def _attention(self, layer: Loader, index: int, **choices: Any) -> Attention:
        from vlm.text.layers import Attention

        config, kind = self.config, self.config.layer_types[index]
        return Attention(
            layer.at("self_attn"),
            self.width,
            self.heads[kind],
            self.rotaries[kind],
            window=config.sliding_window if kind == _WINDOWED else None,
            bias=config.attention_bias,
            qk_norm_eps=config.rms_norm_eps,
            **choices,
        )

    def _mlp(self, layer: Loader, inner: int) -> MLP:
        from vlm.parallel.layers import MLP

        names = "gate_proj", "up_proj", "down_proj"
        return MLP(layer.at("mlp"), names, (self.width, inner, self.width), self.activation, bias=False)


class Gemma3TextConfig(_GemmaConfig, kw_only=True):
    vocab_size: Positive = 262208
    num_hidden_layers: Positive = 26
    sliding_window: Positive = 4096
    query_pre_attn_scalar: Positive = 256
    attn_logit_softcapping: float | None = None
    use_bidirectional_attention: bool | None = False

    @classmethod
    def modernize(cls, settings: Json) -> Json:
        settings = super().modernize(settings)
        bases = {_WINDOWED: settings.pop("rope_local_base_freq", 1e4), _FULL: settings.pop("rope_theta", 1e6)}
        period = settings.get("sliding_window_pattern", 6)
        settings.setdefault("_sliding_window_pattern", period)
        return cls.with_layers(settings, period, {kind: {"rope_theta": base} for kind, base in bases.items()})


class Gemma3Text(_Gemma):
    config_class = Gemma3TextConfig
    tokenizer_class = TokenizerClass("GemmaTokenizer")
    config: Gemma3TextConfig

    def __init__(self, settings: Json, max_model_len: int | None) -> None:
        require(settings, attn_logit_softcapping=None, use_bidirectional_attention=False)
        super().__init__(settings, max_model_len)
        self.decoder = replace(self.decoder, norm_plus_one=True)

    def build_layer(self, loader: Loader, index: int) -> Layer:
        import torch

        from vlm.text.sandwich import SandwichLayer

        if loader.kernels.activation_dtype == torch.float16:
            raise ConfigError("Gemma 3's activations overflow in float16; set dtype to bfloat16 or float32")
        scale = self.config.query_pre_attn_scalar**-0.5
        attention = self._attention(loader, index, scale=scale, norm_plus_one=True, bidirectional=True)
        mlp = self._mlp(loader, self.config.intermediate_size)
        return SandwichLayer(loader, attention, mlp, self.width, self.config.rms_norm_eps, plus_one=True)


class _HeadsOfLayer(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    head_dim: Positive | None = None
    num_key_value_heads: Positive | None = None


class _Gemma4Config(_GemmaConfig, kw_only=True):
    use_bidirectional_attention: Literal["vision"] | None = None
    attention_k_eq_v: bool = False  # in full layers
    num_kv_shared_layers: _Count = 0
    use_double_wide_mlp: bool = False  # in those layers
    per_layer_config: dict[_Index, _HeadsOfLayer] = msgspec.field(default_factory=dict)

    @classmethod
    def modernize(cls, settings: Json) -> Json:
        """Before `per_layer_config`, the heads of full layers had fields of their own."""
        full = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
        settings = cls.with_layers(super().modernize(settings), 6, {_WINDOWED: {"rope_theta": 1e4}, _FULL: full})
        kinds = settings["layer_types"] = [*msgspec.convert(settings["layer_types"], list[str])[:-1], _FULL]
        heads = {"head_dim": settings.pop("global_head_dim", 512)}
        if (count := settings.pop("num_global_key_value_heads", None)) and settings.get("attention_k_eq_v"):
            heads["num_key_value_heads"] = count
        digits = len(str(len(kinds) - 1))
        return {"per_layer_config": {f"{at:0{digits}}": heads for at, k in enumerate(kinds) if k == _FULL}} | settings


class Gemma4TextConfig(_Gemma4Config, kw_only=True):
    vocab_size_per_layer_input: _Count = 262144
    hidden_size_per_layer_input: _Count | None = 256
    enable_moe_block: bool = False
    num_experts: Positive | None = None
    top_k_experts: Positive | None = None
    moe_intermediate_size: Positive | None = None


class Gemma4UnifiedTextConfig(_Gemma4Config, kw_only=True):
    max_position_embeddings: Positive = 262144
    sliding_window: Positive = 1024
    use_bidirectional_attention: Literal["vision"] | None = "vision"


class Gemma4UnifiedText(_Gemma):
    """Gemma 4 without per-layer embeddings or experts."""

    config_class: ClassVar[type[_Gemma4Config]] = Gemma4UnifiedTextConfig
    tokenizer_class = TokenizerClass()
    config: _Gemma4Config

    def __init__(self, settings: Json, max_model_len: int | None) -> None:
        super().__init__(settings, max_model_len)
        kinds = self.config.layer_types
        self._own_kv_layers = len(kinds) - self.config.num_kv_shared_layers
        # The layers that follow read the keys and values of the last of these that is of their type.
        self._writers = {kind: index for index, kind in enumerate(kinds[: max(0, self._own_kv_layers)])}
        if self._writers.keys() != set(kinds):
            raise ConfigError("num_kv_shared_layers must leave a layer of each type with its own keys and values")
        shared = range(self._own_kv_layers, len(kinds))
        # Checkpoints may hold projections that those layers never use.
        self.unused_names = [rf"model\.(language_model\.)?layers\.{index}\.self_attn\.[kv]_" for index in shared]
        self.decoder = replace(self.decoder, last_cut=min((self._writers[kinds[at]] for at in shared), default=None))

    def _heads_of(self, kind: str) -> Heads:
        config, usual = self.config, super()._heads_of(kind)
        by_layer = {int(index): own for index, own in config.per_layer_config.items()}
        own = [by_layer.get(at, _HeadsOfLayer()) for at, each in enumerate(config.layer_types) if each == kind]
        heads, *others = {Heads(usual.query, o.num_key_value_heads or usual.kv, o.head_dim or usual.size) for o in own}
        if others:
            raise ConfigError(f"per_layer_config must give every {kind} layer the same heads")
        return heads

    def build_layer(self, loader: Loader, index: int, **parts: Any) -> Layer:
        from vlm.text.sandwich import SandwichLayer

        config, kind, shared = self.config, self.config.layer_types[index], index >= self._own_kv_layers
        values = "k_proj" if config.attention_k_eq_v and kind == _FULL else "v_proj"
        attention = self._attention(
            loader,
            index,
            scale=1.0,
            value_norm=True,
            bidirectional=config.use_bidirectional_attention == "vision" and kind == _WINDOWED,
            inputs=("q_proj", "k_proj", values),
            kv_source=self._writers[kind] if shared else None,
        )
        mlp = self._mlp(loader, config.intermediate_size * (2 if shared and config.use_double_wide_mlp else 1))
        gain = loader.number("layer_scalar", (1,), 1.0)
        return SandwichLayer(loader, attention, mlp, self.width, config.rms_norm_eps, gain=gain, **parts)


class Gemma4Text(Gemma4UnifiedText):
    config_class = Gemma4TextConfig
    config: Gemma4TextConfig

    def __init__(self, settings: Json, max_model_len: int | None) -> None:
        super().__init__(settings, max_model_len)
        config = self.config
        self._experts = config.num_experts or 0, config.top_k_experts or 0, config.moe_intermediate_size or 0
        count, top_k, inner = self._experts
        if config.enable_moe_block and not (inner and 0 < top_k <= count):
            raise ConfigError("enable_moe_block needs moe_intermediate_size, and top_k_experts of at most num_experts")
        if (size := config.hidden_size_per_layer_input) and config.vocab_size_per_layer_input < config.vocab_size:
            raise ConfigError(f"vocab_size_per_layer_input must be at least vocab_size, {config.vocab_size}")
        self.decoder = replace(
            self.decoder,
            mlp_width=config.intermediate_size + config.enable_moe_block * top_k * inner,
            layer_input_width=size or 0,
            image_slot_token=config.pad_token_id or 0,
        )

    def build_layer(self, loader: Loader, index: int, **parts: Any) -> Layer:
        from vlm.text.sandwich import LayerInputGate, ParallelExperts

        eps, (count, top_k, inner) = self.config.rms_norm_eps, self._experts
        if self.config.enable_moe_block:
            parts["experts"] = ParallelExperts(
                loader, self.width, inner, self.activation, eps, count=count, top_k=top_k
            )
        if size := self.decoder.layer_input_width:
            parts["input_gate"] = LayerInputGate(loader, self.width, size, self.activation, eps)
        return super().build_layer(loader, index, **parts)

    def load_layer_inputs(self, body: Loader) -> LayerEmbeddings | None:
        from vlm.text.sandwich import LayerEmbeddings

        if not (size := self.decoder.layer_input_width):
            return None
        tokens, decoder = self.config.vocab_size_per_layer_input, self.decoder
        return LayerEmbeddings(body, tokens, self.width, decoder.layers, size, decoder.norm_eps)
