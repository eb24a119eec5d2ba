"""transformers' forward pass on the CPU, on weights that are widened as the engine's are.

None of the loader's arithmetic is used unless the report says so, since that is what is being checked.
"""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor

from vlm.checkpoint.files import read_json, weight_files
from vlm.checkpoint.spec import ModelSpec
from vlm.engine.host import available_memory
from vlm.errors import ConfigError
from vlm.kernels import FP8
from vlm.models.registry import VISION_FAMILIES, model_type_of
from vlm.parallel.scales import OPTIONAL_SCALES, WEIGHT_SCALES
from vlm.verify.cases import Answer
from vlm.verify.reference_packed import unpacked

_MEMORY_SHARE = 0.7  # for weights; the rest is for loading and activations
_SCALE_ENDINGS = ("_scale", "_scale_inv")  # after the name of a stack of experts
_CODES_PER_ELEMENT = {"I32": 8, "U8": 2}


class ReferenceModel:
    """`settings` is transformers' config. `weights` replace the folder's."""

    def __init__(self, folder: str, settings: Any, dtype: str, weights: dict[str, Tensor] | None = None) -> None:
        has_images = settings.model_type in VISION_FAMILIES
        classes = (
            transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            if has_images
            else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        )
        source: dict[str, Any] = {"state_dict": weights} if weights else {"use_safetensors": True}
        model_class: Any = classes[type(settings)]
        self.model, loading = model_class.from_pretrained(
            None if weights else folder,
            **source,
            config=settings,
            dtype=getattr(torch, dtype),
            experts_implementation="eager",
            output_loading_info=True,
        )
        if missing := loading["missing_keys"]:
            raise ConfigError(f"transformers finds no {min(missing)} in {folder}, and would make it up")
        self.image_embeddings: Tensor | None = None  # of the latest forward pass
        if has_images:
            self._record_image_embeddings(self.model.model)

    @classmethod
    def widened(cls, spec: ModelSpec, settings: Any, dtype: str) -> tuple["ReferenceModel", list[str]]:
        """With a quantized checkpoint's weights as floats. Also returns what the report should say of them."""
        for part in (settings, settings.get_text_config()):
            vars(part).pop("quantization_config", None)
        if not spec.quantization.method:
            return cls(spec.folder, settings, dtype), []
        tensors, notes = {name: file.get_tensor(name) for file, name in _stored(spec)}, list[str]()
        if any(scheme.format != "fp8" for scheme in spec.quantization.schemes):
            tensors, notes = unpacked(spec, tensors, getattr(torch, dtype))
        return cls(spec.folder, settings, dtype, _without_fp8(spec, tensors, getattr(torch, dtype))), notes

    @torch.no_grad()
    def forward(self, token_ids: list[int], image_arguments: dict[str, Any], **options: Any) -> Any:
        """transformers' output for one sequence."""
        ids, self.image_embeddings = torch.tensor([token_ids]), None
        if hasattr(self.model.model, "rope_deltas"):  # M-RoPE's state, which would outlive its prompt
            self.model.model.rope_deltas = None
            config = self.model.config
            # A reply may hold the token of a kind that the prompt lacks, and it is then text.
            images = (ids == config.image_token_id) & ("image_grid_thw" in image_arguments)
            videos = (ids == config.video_token_id) & ("video_grid_thw" in image_arguments)
            kinds = images.int() + 2 * videos.int()
            image_arguments = image_arguments | {"mm_token_type_ids": kinds}
        if family := VISION_FAMILIES.get(self.model.config.model_type):
            image_arguments = image_arguments | family.reference_masking(self.model, ids)
        return self.model(input_ids=ids, **image_arguments, **options)

    def logprobs_at(self, answer: Answer, image_arguments: dict[str, Any]) -> Tensor:
        """At the answer's positions, given the engine's own reply."""
        positions = torch.tensor([*answer.logprobs])
        output = self.forward(answer.token_ids, image_arguments, use_cache=False, logits_to_keep=positions)
        return output.logits[0].float().log_softmax(1)

    def _record_image_embeddings(self, body: Any) -> None:
        """Keep what the forward pass itself uses, so that the tower runs once."""

        def recording(encode: Any, *arguments: Any, **options: Any) -> Any:
            output = encode(*arguments, **options)
            levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
            # transformers 5.17 does not split the deep-stack features by image.
            joined = [level if torch.is_tensor(level) and level.ndim == 2 else torch.cat([*level]) for level in levels]
            self.image_embeddings = torch.cat(joined, 1).float()
            return output

        for name in ("get_image_features", "get_video_features"):
            if hasattr(body, name):
                setattr(body, name, partial(recording, getattr(body, name)))


def reference_settings(folder: str) -> Any:
    """transformers' config, of the class that the checkpoint's makers tell their users to name."""
    stored = read_json(Path(folder, "config.json"))
    if (kind := model_type_of(stored)) == stored.get("model_type"):
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return transformers.CONFIG_MAPPING[kind].from_dict(stored | {"model_type": kind})


def reference_dtype(spec: ModelSpec) -> str:
    count, available = _parameter_count(spec), available_memory()
    if 4 * count <= _MEMORY_SHARE * available:
        return "float32"
    if 2 * count > available:
        raise ConfigError(
            f"transformers needs {2 * count / 2**30:.1f} GiB of main memory for this model's weights, "
            f"and {available / 2**30:.1f} GiB are available"
        )
    return "float16" if spec.dtype == "float16" else "bfloat16"


def pin_longrope(settings: Any, max_model_len: int | None) -> str | None:
    """Make transformers keep the factors that the engine chooses once, and say which, if the model has any."""
    text = settings.get_text_config()
    rope = text.rope_parameters
    if rope.get("rope_type") != "longrope":
        return None
    kept = (
        "long"
        if (max_model_len or text.max_position_embeddings) > rope["original_max_position_embeddings"]
        else "short"
    )
    rope["short_factor"] = rope["long_factor"] = rope[f"{kept}_factor"]
    return kept


def _parameter_count(spec: ModelSpec) -> int:
    stored = (file.get_slice(name) for file, name in _stored(spec))
    return sum(math.prod(each.get_shape()) * _CODES_PER_ELEMENT.get(each.get_dtype(), 1) for each in stored)


def _without_fp8(spec: ModelSpec, tensors: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """transformers' own FP8 paths need more packages, and round activations too."""
    weights = {}
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        if (
            leaf in WEIGHT_SCALES
            or leaf in OPTIONAL_SCALES
            or leaf.endswith(tuple(f"_proj{e}" for e in _SCALE_ENDINGS))
        ):
            continue
        if tensor.dtype == FP8:
            keys = [*(f"{module}.{kind}" for kind in WEIGHT_SCALES), *(name + ending for ending in _SCALE_ENDINGS)]
            scales = next((tensors[key] for key in keys if key in tensors), None)
            if scales is None:
                raise ConfigError(f"the reference has no scale for its FP8 tensor {name}")
            if tensor.ndim == 3:  # stacked experts, which may be transposed
                blocks = [*spec.scale_blocks, *(block[::-1] for block in spec.scale_blocks), (tensor.shape[1], 1)]
                spread = torch.stack([_spread(each, tensor.shape[1:], blocks) for each in scales.float()])
            else:
                spread = _spread(scales.float(), tensor.shape, spec.scale_blocks)
            tensor = tensor.float() * spread
        weights[name] = tensor.to(dtype)
    return weights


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
