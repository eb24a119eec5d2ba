"""The fields of config.json, under transformers' names. A family subclasses these, and states its own defaults."""

from typing import Any, ClassVar, Self

import msgspec

from vlm.config import Positive
from vlm.errors import ConfigError

Json = dict[str, Any]
_TRAINED = "original_max_position_embeddings"


class Config(msgspec.Struct, kw_only=True):
    """A subclass lists every field of transformers' class, so that `hf_overrides` can tell a real name from a typo."""

    model_type: str = ""
    dtype: str | None = None
    # These change no answer.
    architectures: Any = None
    transformers_version: Any = None
    _name_or_path: Any = ""
    output_attentions: Any = False
    output_hidden_states: Any = False
    return_dict: Any = True
    chunk_size_feed_forward: Any = 0
    is_encoder_decoder: Any = False
    id2label: Any = None
    label2id: Any = None
    problem_type: Any = None

    @classmethod
    def read(cls, settings: Json) -> Self:
        return msgspec.convert(settings, cls)

    @classmethod
    def fill(cls, stored: Json) -> Json:
        """The settings under today's names, with the defaults filled in. Unknown keys are kept."""
        settings = cls.modernize(dict(stored))
        return settings | msgspec.to_builtins(cls.read(settings))

    @classmethod
    def modernize(cls, settings: Json) -> Json:
        """Respell what older versions of transformers wrote. It may change `settings`."""
        older = settings.pop("torch_dtype", None)
        return settings | {"dtype": settings.get("dtype") or older}


class RopeConfig(Config, kw_only=True):
    """For a model with rotary positions."""

    default_theta: ClassVar[float] = 1e4

    rope_parameters: Json = {}

    @classmethod
    def modernize(cls, settings: Json) -> Json:
        """Before `rope_parameters`, the base and the scaling stood apart."""
        settings = super().modernize(settings)
        given = settings.pop("rope_scaling", None) or settings.get("rope_parameters") or {}
        rope = {"rope_theta": settings.pop("rope_theta", cls.default_theta)} | msgspec.convert(given, Json)
        rope.setdefault("rope_type", rope.get("type", "default"))
        if (partial := settings.pop("partial_rotary_factor", None)) is not None:
            rope.setdefault("partial_rotary_factor", partial)
        if rope["rope_type"] in ("llama3", "yarn", "longrope") and _TRAINED in settings:
            rope[_TRAINED] = settings[_TRAINED]
        return settings | {"rope_parameters": rope}


class TextConfig(RopeConfig, kw_only=True):
    """What Llama and its relatives share, with Llama's defaults."""

    # Whether a missing head_dim is worked out before hf_overrides apply, as in transformers' class, or after.
    fills_head_dim: ClassVar[bool] = True

    vocab_size: Positive = 32000
    hidden_size: Positive = 4096
    intermediate_size: Positive = 11008
    num_hidden_layers: Positive = 32
    num_attention_heads: Positive = 32
    num_key_value_heads: Positive | None = None
    head_dim: Positive | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Positive = 2048
    rms_norm_eps: float = 1e-6
    attention_bias: bool | None = False
    mlp_bias: bool | None = False
    tie_word_embeddings: bool | None = False
    eos_token_id: int | list[int] | None = 2
    # These change no answer.
    bos_token_id: Any = 1
    pad_token_id: Any = None
    attention_dropout: Any = 0.0
    initializer_range: Any = 0.02
    use_cache: Any = True

    def __post_init__(self) -> None:
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        if self.fills_head_dim:
            self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        if self.rope_parameters.get("rope_type") in ("llama3", "yarn", "longrope"):
            trained = {_TRAINED: self.max_position_embeddings}
            self.rope_parameters = trained | self.rope_parameters


class MultimodalConfig(Config, kw_only=True):
    """A tower's config beside a decoder's. The registry fills `text_config`, by the `model_type` in it."""

    text_config: Json = {}
    tie_word_embeddings: bool = False

    @classmethod
    def with_parts(cls, settings: Json, text: Json, vision: type[Config], vision_defaults: Json) -> Json:
        """`text` and `vision_defaults` stand in for a part that is left out. One that is given takes only its type."""

        def part(name: str, default: Json) -> Json:
            if (given := settings.get(name)) is None:
                return default
            return {"model_type": default["model_type"]} | msgspec.convert(given, Json)

        tower = vision.fill(part("vision_config", vision_defaults))
        return settings | {"text_config": part("text_config", text), "vision_config": tower}


def require(settings: Json, **supported: Any) -> None:
    """Refuse a setting that is present with another value than the one that is implemented."""
    for name, value in supported.items():
        if settings.get(name) not in (None, value):
            raise ConfigError(f"{name}={settings[name]!r} is not supported for this model; it must be {value!r}")


def overridden(settings: Json, overrides: Json, path: str = "") -> Json:
    """Apply `hf_overrides`. `settings` has its defaults filled in, so a name that it lacks would have no effect."""
    settings = dict(settings)
    for name, value in overrides.items():
        if name in ("rope_theta", "rope_scaling", "rope_parameters") and "rope_parameters" in settings:
            settings["rope_parameters"] = settings["rope_parameters"] | _rope_override(name, value)
            if isinstance(value, dict) and _TRAINED in value and _TRAINED in settings:  # which would win
                settings[_TRAINED] = value[_TRAINED]
        elif name.endswith("_config") and isinstance(value, dict) and isinstance(settings.get(name), dict):
            settings[name] = overridden(settings[name], value, f"{path}{name}.")
        elif name in settings or name == "quantization_config":
            settings[name] = value
        elif "text_config" in settings:
            settings["text_config"] = overridden(settings["text_config"], {name: value}, path)
        else:
            raise ConfigError(f"hf_overrides sets {path}{name}, which this model's config does not have")
    return settings


def _rope_override(name: str, value: Any) -> Json:
    if name == "rope_theta":
        return {name: value}
    if value is None:
        return {"rope_type": "default"}
    if not isinstance(value, dict):
        raise ConfigError(f"in hf_overrides, {name} must be an object")
    return {"rope_type": value["type"]} | value if "type" in value else value
