"""The weights that transformers runs on: FP8 widened, and rounded where the engine was asked to round.

None of the loader's arithmetic is used here, since that is what is being checked.
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from vlm.checkpoint.files import weight_files
from vlm.checkpoint.spec import ModelSpec
from vlm.errors import ConfigError
from vlm.kernels import FP8, FP8_LARGEST
from vlm.parallel.scales import OPTIONAL_SCALES, WEIGHT_SCALES

_NEVER_ROUNDED = re.compile(r"position_embedding|pos_embed|\.gate\.weight")
_DECODER_LAYER = re.compile(r"^model\.((language|text)_model\.)?layers\.")


def parameter_count(spec: ModelSpec) -> int:
    return sum(math.prod(file.get_slice(name).get_shape()) for file, name in _stored(spec))


def dequantized(spec: ModelSpec, dtype: torch.dtype) -> dict[str, Tensor]:
    """transformers' own FP8 paths need more packages, and round activations too."""
    tensors = {name: file.get_tensor(name) for file, name in _stored(spec)}
    weights = {}
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        if leaf in WEIGHT_SCALES or leaf in OPTIONAL_SCALES:
            continue
        if tensor.dtype == FP8:
            scales = next((tensors[key] for kind in WEIGHT_SCALES if (key := f"{module}.{kind}") in tensors), None)
            if scales is None:
                raise ConfigError(f"the reference has no scale for its FP8 tensor {name}")
            tensor = tensor.float() * _spread(scales.float(), tensor.shape, spec.scale_blocks)
        weights[name] = tensor.to(dtype)
    return weights


def round_weights(model: torch.nn.Module, rounding: str) -> None:
    """Each row has its own scale. int8 rounds every matrix, and fp8 those in the decoder's layers."""
    for name, parameter in model.named_parameters():
        if parameter.ndim < 2 or _NEVER_ROUNDED.search(name) or (rounding == "fp8" and not _DECODER_LAYER.match(name)):
            continue
        if parameter.ndim == 5:  # a video's convolution, whose frames the engine adds up before it rounds
            parameter.data = parameter.data.mean(2, keepdim=True).expand_as(parameter)
        rows = (parameter.data.flatten(0, 1) if ".experts." in name else parameter.data.flatten(1)).float()
        steps = rows.abs().amax(1, keepdim=True).clamp(min=1e-30) / (FP8_LARGEST if rounding == "fp8" else 127)
        levels = (rows / steps).to(FP8).float() if rounding == "fp8" else (rows / steps).round()
        parameter.data = (levels * steps).to(parameter.dtype).reshape(parameter.shape)


def _stored(spec: ModelSpec) -> Iterator[tuple[Any, str]]:
    for name in weight_files(Path(spec.folder)):
        with safe_open(Path(spec.folder, name), "pt") as file:
            yield from ((file, key) for key in file.keys())  # noqa: SIM118


def _spread(scales: Tensor, shape: torch.Size, blocks: list[tuple[int, int]]) -> Tensor:
    """Scales of a tensor, of rows or of blocks, in a shape that multiplies the matrix."""
    if scales.numel() == 1 or scales.shape in ((shape[0],), (shape[0], 1)):
        return scales.reshape(-1, 1)
    for height, width in blocks:
        if scales.shape == (math.ceil(shape[0] / height), math.ceil(shape[1] / width)):
            return scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[: shape[0], : shape[1]]
    raise ConfigError(f"the reference has scales of shape {list(scales.shape)} for a matrix of {list(shape)}")
