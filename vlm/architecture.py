"""A model's sizes and choices as plain data, which can be read without torch."""

from dataclasses import dataclass
from typing import Literal

from vlm.errors import ConfigError

Activation = Literal["silu", "gelu", "gelu_tanh"]


_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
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
