"""Rotary positions, with the scalings that checkpoints ask for."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from vlm.errors import ConfigError
from vlm.kernels import Rotation

_KINDS = ("default", "linear", "llama3", "yarn", "longrope")


def frequencies(head_size: int, theta: float) -> Tensor:
    """Radians per position for each pair of a head."""
    return 1.0 / theta ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: Tensor
    amplitude: float = 1.0
    # Queries grow by `query_growth` times the logarithm of how many `trained_length`s have passed.
    query_growth: float = 0.0
    trained_length: int = 1
    axes: Tensor | None = None  # where positions have several axes, the one that turns each pair

    @classmethod
    def of(cls, head_size: int, parameters: dict[str, Any], max_positions: int, served_length: int) -> "Rotary":
        """From a config's `rope_parameters`."""
        if parameters.get("partial_rotary_factor", 1) != 1:
            raise ConfigError("partial_rotary_factor is not supported")
        if (kind := parameters.get("rope_type", "default")) not in _KINDS:
            raise ConfigError(f"the rotary scaling {kind!r} is not supported; these are: {', '.join(_KINDS)}")
        base, amplitude = frequencies(head_size, parameters["rope_theta"]), 1.0
        trained = parameters.get("original_max_position_embeddings") or max_positions
        factor = parameters.get("factor") or max_positions / trained
        if kind == "linear":
            base = base / factor
        elif kind in ("llama3", "yarn"):
            # Slow pairs are stretched, fast ones are kept, and those between are blended.
            kept = (_kept_by_llama3 if kind == "llama3" else _kept_by_yarn)(base, parameters, trained).clamp(0, 1)
            base = (1 - kept) * base / factor + kept * base
            amplitude = _yarn_amplitude(parameters, factor) if kind == "yarn" else 1.0
        elif kind == "longrope":
            # Chosen once, because a change of factors would void every cached key.
            base = base / torch.tensor(parameters["long_factor" if served_length > trained else "short_factor"])
            amplitude = math.sqrt(1 + math.log(max(1, factor)) / math.log(trained))
        if kind in ("yarn", "longrope"):
            amplitude = parameters.get("attention_factor") or amplitude
        return cls(base, amplitude, parameters.get("llama_4_scaling_beta") or 0.0, trained)

    def to(self, device: torch.device) -> "Rotary":
        axes = None if self.axes is None else self.axes.to(device)
        return replace(self, frequencies=self.frequencies.to(device), axes=axes)

    def __call__(self, positions: Tensor) -> Rotation:
        """`positions` is [tokens, axes], or [tokens] if they are the same on every axis."""
        if positions.dim() == 1:
            angles = positions[:, None] * self.frequencies
        else:
            assert self.axes is not None
            angles, positions = positions.index_select(1, self.axes) * self.frequencies, positions[:, 0]
        cos, sin = angles.cos(), angles.sin()
        if self.amplitude != 1:
            cos, sin = cos * self.amplitude, sin * self.amplitude
        gain = 1 + self.query_growth * (positions // self.trained_length).float().log1p() if self.query_growth else None
        return Rotation(cos, sin, gain)


def _kept_by_llama3(base: Tensor, parameters: dict[str, Any], trained: int) -> Tensor:
    turns, low, high = trained * base / (2 * math.pi), parameters["low_freq_factor"], parameters["high_freq_factor"]
    return (turns - low) / (high - low)


def _kept_by_yarn(base: Tensor, parameters: dict[str, Any], trained: int) -> Tensor:
    def pair_that_makes(turns: float) -> float:
        return len(base) * math.log(trained / (turns * 2 * math.pi)) / math.log(parameters["rope_theta"])

    first, last = pair_that_makes(parameters.get("beta_fast") or 32), pair_that_makes(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(base) - 1)
    return 1 - (torch.arange(len(base)) - first) / (last - first or 0.001)


def _yarn_amplitude(parameters: dict[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(1, factor))
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        return (1 + growth * parameters["mscale"]) / (1 + growth * parameters["mscale_all_dim"])
    return 1 + growth
