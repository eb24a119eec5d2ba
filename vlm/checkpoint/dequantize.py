"""A checkpoint's tensors with its 4-bit and int8 weights turned into floats, for a reference model to load."""

from pathlib import Path

import torch
from torch import Tensor

from vlm.checkpoint.spec import ModelSpec
from vlm.checkpoint.tensors import Checkpoint
from vlm.kernels.formats import as_floats
from vlm.parallel.schemes import Quantization
from vlm.parallel.stored import StoredMatrix, TensorSource, unstacked


def dequantized_tensors(spec: ModelSpec, dtype: torch.dtype) -> dict[str, Tensor]:
    """Under transformers' names. Such a module becomes one `weight` of `dtype`; the rest, FP8 too, are as stored."""
    source, tensors = Checkpoint(Path(spec.folder), spec.weights_format, show_progress=False), {}
    for name, entry in source.entries.items():
        module, _, leaf = name.rpartition(".")
        if leaf not in ("weight", "weight_packed", "qweight"):
            module = name if len(entry.shape) == 3 and leaf.endswith("_proj") else ""  # stacked experts
        if not module or entry.kind not in ("I32", "U8", "I8"):
            continue
        if len(entry.shape) == 2:
            tensors[f"{module}.weight"] = _whole(source, module, spec.quantization).to(dtype)
            continue
        scales = source.entries.get(f"{module}_weight_scale")
        transposed = entry.kind == "U8" and scales is not None and scales.shape[1] != entry.shape[1]
        parts = unstacked(source, module, entry.shape[0], transposed)
        tensors[module] = torch.stack([_whole(part, module, spec.quantization).to(dtype) for part in parts])
    for gate in [name for name in tensors if name.endswith("experts.gate_proj")]:
        experts = gate.removesuffix("gate_proj")
        tensors[f"{experts}gate_up_proj"] = torch.cat([tensors.pop(gate), tensors.pop(f"{experts}up_proj")], 1)
    rest = [name for name, entry in source.entries.items() if entry.name in source.unread]
    return tensors | {name: source.read(name, None) for name in rest}


def _whole(source: TensorSource, module: str, quantization: Quantization) -> Tensor:
    def stored(leaf: str) -> Tensor:
        return source.read(f"{module}.{leaf}", None)

    if f"{module}.qweight" in source:
        width = len(stored("qweight")) * (1 if quantization.method == "awq" else 8)
        height, width = stored("scales").shape[-1], len(stored("g_idx")) if f"{module}.g_idx" in source else width
    else:
        values = stored("weight_packed" if f"{module}.weight_packed" in source else "weight")
        height, width = len(values), values.shape[1] * (1 if values.dtype == torch.int8 else 2 * values.element_size())
        width = int(stored("weight_shape")[-1]) if f"{module}.weight_shape" in source else width
    matrix = StoredMatrix(source, f"{module}.", quantization, (height, width), range(height), range(width))
    return as_floats(matrix.read(has_bias=True))
