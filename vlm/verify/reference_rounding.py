"""Rounds the reference's weights as `--quantization` rounds the engine's, so that only a fault sets the two apart.

Which matrices are rounded, how MLPs are balanced and where ranks cut is stated again here, as the loader is under test.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vlm.checkpoint.spec import ModelSpec
from vlm.config import EngineConfig
from vlm.engine.worker.load import open_weights
from vlm.errors import VLMError
from vlm.kernels import FP8, FP8_LARGEST, QuantizedMatrix, select_kernels
from vlm.models import family_of
from vlm.parallel.loader import TensorSource
from vlm.parallel.partition import HeadShard, scaled, share
from vlm.verify.measures import on_native_kernels

_NEVER_ROUNDED = re.compile(
    r"position_embedding|pos_embed|\.gate\.weight|\.router\.|input_projection_weight"
    r"|conv1d|in_proj_[ab]\.|shared_expert_gate"
)
_DECODER = r"^model\.((language|text)_model\.)?"
_DECODER_LAYER = re.compile(_DECODER + r"layers\.")
_IN_FOUR_BITS = re.compile(_DECODER + r"(layers\.(?!\d+\.self_attn\.(q|k|v|qkv)_proj)|embed_tokens|per_layer)")
_MLP_CUT = 16  # ranks divide an MLP in multiples of this many columns
_MOST_FOUR_BIT_ERROR = 0.5  # of a matrix's norm. Normal weights lose 0.1, and garbled ones 1 or more.


def round_weights(model: Any, config: EngineConfig, spec: ModelSpec) -> str | None:
    """Returns what the report should say of it."""
    native = on_native_kernels(config)
    if not spec.rounding or (spec.rounding == "int8" and native):
        return None
    four_bits = _FourBits(model, config, spec) if spec.rounding == "int4" else None
    for name, parameter in _matrices(model):
        weight = original = parameter.data
        if four_bits and four_bits.takes(name):
            weight = four_bits.rounded(name, original.flatten(0, -2))
        elif spec.rounding == "fp8" and _DECODER_LAYER.match(name):
            weight = _in_eight_bits(name, original.float(), "fp8")
        elif spec.rounding != "fp8" and not native:
            weight = _in_eight_bits(name, original.float(), "int8")
        if four_bits and (rows := four_bits.output_gates(name)) is not None:
            weight = weight.index_copy(0, rows, four_bits.rounded(name, original[rows]).to(weight.dtype))
        parameter.data = weight.to(parameter.dtype).reshape(parameter.shape)
    if not four_bits:
        return f"The reference's weights are rounded to {spec.rounding} too."
    rest = "are not rounded" if native else "are rounded too"
    return f"The reference's 4-bit weights are rounded by this engine's own search; its 8-bit ones {rest}."


def untie_head(model: Any) -> None:
    """Before a change that is meant for the head or for the embedding alone."""
    head = model.get_output_embeddings()
    head = getattr(head, "base_layer", head)  # under peft's wrapper
    if head.weight is model.get_input_embeddings().weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())


def _matrices(model: Any) -> Iterator[tuple[str, Any]]:
    return (
        (name, each) for name, each in model.named_parameters() if each.ndim > 1 and not _NEVER_ROUNDED.search(name)
    )


class _FourBits:
    """Rounding to four bits moves logits as far as a fault does, so both sides must choose the very same levels."""

    def __init__(self, model: Any, config: EngineConfig, spec: ModelSpec) -> None:
        self._model, self._ranks, family = model, config.tensor_parallel_size, family_of(spec)
        self._heads = family.decoder.heads
        choice = "native" if on_native_kernels(config) else "reference"
        self._kernels = select_kernels(torch.device("cpu"), torch.float32, choice)
        with open_weights(config, spec, show_progress=False) as source:
            self._tied = family.decoder.tied and not any(name in source for name in family.head_names)
            body = next(name for name in family.body_names if name in source)
            for name, module in model.named_modules():
                if _DECODER_LAYER.match(name) and isinstance(getattr(module, "down_proj", None), torch.nn.Linear):
                    _balance(module, source, re.sub(_DECODER, f"{body}.", name))
        if not self._tied:
            untie_head(model)

    def takes(self, name: str) -> bool:
        return bool(_IN_FOUR_BITS.match(name)) and not (self._tied and name.endswith(".embed_tokens.weight"))

    def output_gates(self, name: str) -> Tensor | None:
        """Where each head of queries is stored with a gate, the gates' rows. They are in four bits."""
        if not (_DECODER_LAYER.match(name) and name.endswith(".q_proj.weight")):
            return None
        attention = self._model.get_submodule(name.removesuffix(".q_proj.weight"))
        if (rows := attention.q_proj.out_features) == attention.o_proj.in_features:
            return None
        return torch.arange(rows).view(self._heads.query, 2, -1)[:, 1].flatten()

    def rounded(self, name: str, matrix: Tensor) -> Tensor:
        out, rows = torch.empty_like(matrix), torch.arange(len(matrix))
        for columns in filter(None, self._columns_by_rank(name, matrix.shape[1])):
            own = slice(columns.start, columns.stop)
            weight = self._kernels.pack(QuantizedMatrix.in_four_bits(matrix[:, own], columns.start))
            out[:, own] = self._kernels.lookup(weight, rows)
        # Both sides would share a fault in the rounding itself.
        if (error := float((out - matrix).norm() / matrix.norm())) > _MOST_FOUR_BIT_ERROR:
            raise VLMError(f"rounding to four bits changes {name} by {error:.2g} of its norm")
        return out

    def _columns_by_rank(self, name: str, width: int) -> list[range]:
        """A rank rounds its own part of a group that is cut."""
        parent, _, leaf = name.removesuffix(".weight").rpartition(".")
        if leaf == "down_proj":
            return [share(width, self._ranks, rank, _MLP_CUT) for rank in range(self._ranks)]
        if leaf == "o_proj":
            heads, keys = self._heads.query, getattr(self._model.get_submodule(parent), "k_proj", None)
            key_heads = self._heads.kv if keys is None else keys.out_features * heads // width
        elif leaf == "out_proj":
            delta_net = self._model.get_submodule(parent)
            heads, key_heads = delta_net.num_v_heads, delta_net.num_k_heads
        else:
            return [range(width)]
        shards = (HeadShard.of(heads, key_heads, self._ranks, rank) for rank in range(self._ranks))
        return [scaled(shard.query, width // heads) for shard in shards]


def _balance(mlp: Any, source: TensorSource, prefix: str) -> None:
    """Move each neuron's size from its row of `up` to its column of `down`, in the types that the engine does it in."""

    def as_stored(name: str) -> Tensor:
        weight: Tensor = mlp.get_submodule(name).weight.data
        return weight.to(source.read(f"{prefix}.{name}.weight", None).dtype)

    names = ["gate_up_proj"] if hasattr(mlp, "gate_up_proj") else ["gate_proj", "up_proj"]
    gate, up = torch.cat([as_stored(name) for name in names]).chunk(2)
    sizes = gate.norm(dim=1).float() * up.norm(dim=1).float()
    if 0 < (usual := sizes[:64].median()) < torch.inf:
        scales, last = (sizes / usual).sqrt().clamp(1 / 4, 16).to(up.dtype), mlp.get_submodule(names[-1])
        last.weight.data = torch.cat([last.weight.data[: -len(up)], (up / scales[:, None]).to(last.weight.dtype)])
        if last.bias is not None:
            last.bias.data = torch.cat(
                [last.bias.data[: -len(up)], last.bias.data[-len(up) :] / scales.to(last.bias.dtype)]
            )
        mlp.down_proj.weight.data = (as_stored("down_proj") * scales).to(mlp.down_proj.weight.dtype)


def _in_eight_bits(name: str, weight: Tensor, format: str) -> Tensor:
    if weight.ndim == 5:  # a video's convolution: the engine rounds the frames' sum, and each frame but the first
        later = [_by_rows(frame, format) for frame in weight.unbind(2)[1:]]
        return torch.stack([_by_rows(weight.sum(2), format) - sum(later), *later], 2)
    return _by_rows(weight.flatten(0, 1) if ".experts." in name else weight, format)


def _by_rows(weight: Tensor, format: str) -> Tensor:
    rows = weight.flatten(1)
    steps = rows.abs().amax(1, keepdim=True).clamp(min=1e-30) / (FP8_LARGEST if format == "fp8" else 127)
    levels = (rows / steps).to(FP8).float() if format == "fp8" else (rows / steps).round()
    return (levels * steps).reshape(weight.shape)
