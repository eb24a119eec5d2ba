"""What the engine asks of a model family, and the config readers that families share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from vlm.architecture import activation_named
from vlm.checkpoint.spec import ModelSpec
from vlm.errors import ConfigError
from vlm.kernels import Heads
from vlm.media.geometry import ImageGeometry
from vlm.parallel.loader import Loader
from vlm.prompt import Tile
from vlm.text.decoder import DecoderConfig
from vlm.text.experts import Routing
from vlm.text.positions import Positions
from vlm.text.rotary import Rotary
from vlm.vision.vit import TowerConfig

_DECODERS = ("llama", "mistral", "ministral3", "mixtral", "phi3", "qwen3_vl_text")

# Tower and projector: for each tile, one row of the decoder's `feature_width` per prompt slot.
Encoder = Callable[[Sequence[Tile]], Sequence[Tensor]]


class PlacedTile(NamedTuple):
    """Where a tile starts in a prompt, and its size in pixels."""

    first_slot: int
    width: int
    height: int


class Family(ABC):
    """Made from a spec alone, and reads no weights until asked. A config that it cannot serve is a ConfigError."""

    decoder: DecoderConfig
    # What checkpoints call the decoder and its output head, in each layout.
    body_names: Sequence[str]
    head_names: Sequence[str] = ("lm_head",)

    @abstractmethod
    def __init__(self, spec: ModelSpec) -> None: ...

    def positions(self, tiles: Sequence[PlacedTile]) -> Positions | None:
        """The rotary positions of a sequence with these tiles, or None if each token's is its index."""
        return None


class VisionFamily(Family):
    tower: TowerConfig

    @abstractmethod
    def geometry(self, max_edge: int | None) -> ImageGeometry: ...

    @abstractmethod
    def load_encoder(self, loader: Loader) -> Encoder: ...


def require(settings: dict[str, Any], **supported: Any) -> None:
    """Refuse a setting that is present with another value than the one that is implemented."""
    for name, value in supported.items():
        if settings.get(name) not in (None, value):
            raise ConfigError(f"{name}={settings[name]!r} is not supported for this model; it must be {value!r}")


def decoder_config(spec: ModelSpec) -> DecoderConfig:
    text = spec.config.get("text_config") or spec.config
    if (kind := text["model_type"]) not in _DECODERS:
        raise ConfigError(f"the decoder {kind!r} is not supported; these are: {', '.join(_DECODERS)}")
    query_heads, positions = text["num_attention_heads"], text["max_position_embeddings"]
    head_size = text.get("head_dim") or text["hidden_size"] // query_heads
    return DecoderConfig(
        width=text["hidden_size"],
        mlp_width=text["intermediate_size"],
        layers=text["num_hidden_layers"],
        heads=Heads(query_heads, text.get("num_key_value_heads") or query_heads, head_size),
        vocab_size=text["vocab_size"],
        max_positions=positions,
        norm_eps=text["rms_norm_eps"],
        activation=activation_named(text["hidden_act"]),
        rotary=Rotary.of(head_size, text["rope_parameters"], positions, spec.max_model_len or positions),
        window=None if kind in ("llama", "qwen3_vl_text") else text.get("sliding_window"),
        attention_bias=text.get("attention_bias", False),
        mlp_bias=text.get("mlp_bias", False),
        tied=any(config.get("tie_word_embeddings") for config in (spec.config, text)),
        fused=kind == "phi3",
        head_norms=kind == "qwen3_vl_text",
        routing=Routing(text["num_local_experts"], text["num_experts_per_tok"]) if kind == "mixtral" else None,
    )


def tower_config(vision: dict[str, Any], images: dict[str, Any]) -> TowerConfig:
    """`images` is the image processor's config, with the family's defaults filled in."""
    require(vision, num_channels=3)
    require(images, do_resize=True, do_center_crop=False)
    scale = images.get("rescale_factor", 1 / 255) if images.get("do_rescale", True) else 1
    mean, std = (images["image_mean"], images["image_std"]) if images.get("do_normalize", True) else (0, 1)

    def in_bytes(values: float | list[float]) -> list[float]:
        return [value / scale for value in (values if isinstance(values, list) else [values] * 3)]

    return TowerConfig(
        width=vision["hidden_size"],
        mlp_width=vision["intermediate_size"],
        layers=vision["num_hidden_layers"],
        head_count=vision["num_attention_heads"],
        patch_edge=vision["patch_size"],
        activation=activation_named(vision["hidden_act"]),
        norm_eps=vision.get("layer_norm_eps", 1e-5),
        pixel_mean=in_bytes(mean),
        pixel_std=in_bytes(std),
    )
