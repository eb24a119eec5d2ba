"""A model's sizes and choices as plain data, which can be read without torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from vlm.errors import ConfigError
from vlm.prompt import Tile

Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu"]


_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ConfigError(f"the activation {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


@dataclass(frozen=True)
class Heads:
    """How a fused row divides: `query` heads, then `kv` key heads, then `kv` value heads, each `size` wide."""

    query: int
    kv: int
    size: int

    @property
    def widths(self) -> tuple[int, int, int]:
        return self.query * self.size, self.kv * self.size, self.kv * self.size


@dataclass(frozen=True)
class DecoderConfig:
    """What the engine needs to know of a decoder. What is inside a layer is the family's business."""

    width: int
    mlp_width: int  # the inner columns that one token passes through
    layers: int
    heads: Heads
    vocab_size: int
    max_positions: int
    norm_eps: float
    tied: bool
    image_layers: int = 0  # how many layers, from the first, have image features added to their output
    norm_plus_one: bool = False  # whether norms scale by 1 + their weight
    embedding_scale: float = 1.0  # of tokens, and not of image features
    logit_cap: float | None = None
    window: int | None = None  # if set, the layers that have this window give their older KV blocks back
    bidirectional_tokens: int = 0  # where an image's tokens see each other: the most that one may have
    image_slot_token: int | None = None  # what is embedded in an image's slots, if not the prompt's own id
    layer_input_width: int = 0  # of the input that each layer gets beside the residual
    last_cut: int | None = None  # the layers from this one on share KV, and so a pipeline stage

    @property
    def max_stages(self) -> int:
        return self.layers if self.last_cut is None else self.last_cut + 1

    @property
    def feature_width(self) -> int:
        """The width of a row of encoder output: the input's features, then those of each image layer."""
        return self.width * (1 + self.image_layers)


# The rotary scalings, each with the keys that it cannot do without.
_ROPE_TYPES = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
    "longrope": ("short_factor", "long_factor"),
    "proportional": (),
}


class RotaryConfig(msgspec.Struct, frozen=True, kw_only=True):
    """A config's `rope_parameters`, checked. Layers with equal ones share their angles."""

    head_size: int  # the leading elements of a head that are rotated
    rope_type: str = "default"
    rope_theta: float
    factor: float = 1.0
    original_max_position_embeddings: int | float = 1
    attention_factor: float | None = None
    llama_4_scaling_beta: float | None = None
    axes: tuple[int, ...] | None = None  # where positions have several axes, the one that turns each pair
    # proportional: the share of the pairs that turn
    partial_rotary_factor: float = 1.0
    # llama3
    low_freq_factor: float = 1.0
    high_freq_factor: float = 1.0
    # yarn
    beta_fast: float | None = None
    beta_slow: float | None = None
    truncate: bool | None = True
    mscale: float | None = None
    mscale_all_dim: float | None = None
    # longrope: the short or the long factors, chosen once because a change would void every cached key
    pair_factors: tuple[float, ...] = ()

    @classmethod
    def of(
        cls, head_size: int, parameters: dict[str, Any], max_positions: int, served_length: int, partial: bool = False
    ) -> "RotaryConfig":
        """`partial` says that the family's attention can rotate only the start of a head."""
        if (kind := parameters["rope_type"]) not in _ROPE_TYPES:
            raise ConfigError(f"the rotary scaling {kind!r} is not supported; these are: {', '.join(_ROPE_TYPES)}")
        share = msgspec.convert(parameters.get("partial_rotary_factor", 1), float)
        if share != 1 and not partial and kind != "proportional":
            raise ConfigError("partial_rotary_factor is not supported")
        if not 2 <= share * head_size <= head_size and share != 1:
            raise ConfigError(
                f"partial_rotary_factor is {share}, but must rotate from 2 to all of {head_size} elements"
            )
        if kind != "proportional":
            head_size = int(head_size * share)
        if missing := [name for name in _ROPE_TYPES[kind] if name not in parameters]:
            raise ConfigError(f"the rotary scaling {kind!r} needs {missing[0]} in rope_parameters")
        if head_size % 2:
            raise ConfigError(f"rotary positions need an even head_dim, not {head_size}")
        trained = parameters.get("original_max_position_embeddings") or max_positions
        derived = {
            "head_size": head_size,
            "original_max_position_embeddings": trained,
            "factor": parameters.get("factor") or (1 if kind == "proportional" else max_positions / trained),
        }
        if kind == "longrope":
            name = "long_factor" if served_length > trained else "short_factor"
            if len(parameters[name]) != head_size // 2:
                raise ConfigError(f"{name} in rope_parameters must hold {head_size // 2} numbers")
            derived["pair_factors"] = parameters[name]
        return msgspec.convert(parameters | derived, cls)


@dataclass(frozen=True)
class TowerConfig:
    width: int
    mlp_width: int
    layers: int
    head_count: int
    patch_edge: int
    activation: Activation
    norm_eps: float
    # A channel's byte b enters the tower as (b - mean) / std.
    pixel_mean: Sequence[float]
    pixel_std: Sequence[float]

    @property
    def heads(self) -> Heads:
        return Heads(self.head_count, self.head_count, self.width // self.head_count)

    @property
    def mlp_widths(self) -> tuple[int, int, int]:
        return self.width, self.mlp_width, self.width

    def grid(self, tile: Tile) -> tuple[int, int]:
        """Rows and columns of patches."""
        return tile.height // self.patch_edge, tile.width // self.patch_edge

    def patches(self, tile: Tile) -> int:
        return math.prod(self.grid(tile))
