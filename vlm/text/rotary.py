"""Rotary position frequencies, with the scalings that checkpoints ask for."""

import math
from typing import Any

import torch
from torch import Tensor

from vlm.errors import ConfigError


def frequencies(head_size: int, parameters: dict[str, Any]) -> Tensor:
    """Radians per position for each pair of a head, from a config's `rope_parameters`."""
    base = 1.0 / parameters["rope_theta"] ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)
    kind = parameters.get("rope_type", "default")
    if parameters.get("partial_rotary_factor", 1) != 1:
        raise ConfigError("partial_rotary_factor is not supported")
    if kind == "default":
        return base
    if kind == "linear":
        return base / parameters["factor"]
    if kind == "llama3":
        # Slow pairs are stretched, fast ones are kept, and those between are blended.
        turns = parameters["original_max_position_embeddings"] * base / (2 * math.pi)
        low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        return (1 - kept) * base / parameters["factor"] + kept * base
    raise ConfigError(f"the rotary scaling {kind!r} is not supported; these are: default, linear, llama3")
