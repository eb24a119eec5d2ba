"""Rotary positions, with the scalings that checkpoints ask for."""

import math

import torch
from torch import Tensor

from vlm.architecture import RotaryConfig
from vlm.kernels import Rotation


def frequencies(head_size: int, theta: float) -> Tensor:
    """Radians per position for each pair of a head."""
    return 1.0 / theta ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)


class Rotary:
    """Turns positions into the angles of one `RotaryConfig`."""

    def __init__(self, config: RotaryConfig, device: torch.device) -> None:
        self._config = config
        self._frequencies = _scaled_frequencies(config).to(device)
        self._amplitude = _amplitude(config)
        self._axes = None if config.axes is None else torch.tensor(config.axes).to(device)

    def __call__(self, positions: Tensor) -> Rotation:
        """`positions` is [tokens, axes], or [tokens] if they are the same on every axis."""
        if positions.dim() == 1:
            angles = positions[:, None] * self._frequencies
        else:
            assert self._axes is not None
            angles, positions = positions.index_select(1, self._axes) * self._frequencies, positions[:, 0]
        cos, sin = angles.cos(), angles.sin()
        if self._amplitude != 1:
            cos, sin = cos * self._amplitude, sin * self._amplitude
        if not (growth := self._config.llama_4_scaling_beta):
            return Rotation(cos, sin)
        # Queries grow with the logarithm of how many trained lengths have passed.
        lengths = positions // self._config.original_max_position_embeddings
        return Rotation(cos, sin, 1 + growth * lengths.float().log1p())


def _scaled_frequencies(config: RotaryConfig) -> Tensor:
    base = frequencies(config.head_size, config.rope_theta)
    if config.rope_type == "linear":
        return base / config.factor
    if config.rope_type == "proportional":
        base[int(config.partial_rotary_factor * config.head_size // 2) :] = 0
        return base / config.factor
    if config.rope_type in ("llama3", "yarn"):
        # Slow pairs are stretched, fast ones are kept, and those between are blended.
        kept = (_kept_by_llama3 if config.rope_type == "llama3" else _kept_by_yarn)(base, config).clamp(0, 1)
        return (1 - kept) * base / config.factor + kept * base
    if config.rope_type == "longrope":
        return base / torch.tensor(config.pair_factors)
    return base


def _kept_by_llama3(base: Tensor, config: RotaryConfig) -> Tensor:
    turns = config.original_max_position_embeddings * base / (2 * math.pi)
    return (turns - config.low_freq_factor) / (config.high_freq_factor - config.low_freq_factor)


def _kept_by_yarn(base: Tensor, config: RotaryConfig) -> Tensor:
    trained = config.original_max_position_embeddings

    def pair_that_makes(turns: float) -> float:
        return len(base) * math.log(trained / (turns * 2 * math.pi)) / math.log(config.rope_theta)

    first, last = pair_that_makes(config.beta_fast or 32), pair_that_makes(config.beta_slow or 1)
    if config.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(base) - 1)
    return 1 - (torch.arange(len(base)) - first) / (last - first or 0.001)


def _amplitude(config: RotaryConfig) -> float:
    """What multiplies the cosines and sines."""
    if config.rope_type not in ("yarn", "longrope"):
        return 1.0
    if config.attention_factor:
        return config.attention_factor
    stretch = math.log(max(1, config.factor))
    if config.rope_type == "longrope":
        return math.sqrt(1 + stretch / math.log(config.original_max_position_embeddings))
    if config.mscale and config.mscale_all_dim:
        return (1 + 0.1 * stretch * config.mscale) / (1 + 0.1 * stretch * config.mscale_all_dim)
    return 1 + 0.1 * stretch
