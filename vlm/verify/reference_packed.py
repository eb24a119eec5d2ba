"""A checkpoint's 4-bit and int8 matrices as floats, read by compressed-tensors wherever it can.

The engine's own reader supplies the rest. A fault in that reader would then be on both sides, and the report says so.
"""

from collections import Counter
from collections.abc import Iterator
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from vlm.checkpoint.dequantize import dequantized_tensors
from vlm.checkpoint.spec import ModelSpec

Parts = dict[str, Tensor]  # a module's tensors, by their last names
_NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_PACKED_TYPES = (torch.int32, torch.uint8, torch.int8)


class _UnreadableError(Exception):
    pass


def unpacked(spec: ModelSpec, stored: dict[str, Tensor], dtype: torch.dtype) -> tuple[dict[str, Tensor], list[str]]:
    """All of the `stored` tensors, with each packed module as one `weight`, and what the report should say."""
    tensors, read, causes = dequantized_tensors(spec, dtype), 0, Counter[str]()
    for module, parts in _packed_modules(stored):
        try:
            tensors[f"{module}.weight"] = _by_library(parts, spec.config["quantization_config"]).to(dtype)
            read += 1
        except _UnreadableError as error:
            causes[str(error)] += 1
    notes = (
        [f"The reference has {read} matrices as compressed-tensors {version('compressed-tensors')} unpacks them."]
        if read
        else []
    )
    if causes:
        notes.append(
            f"Not checked: the unpacking of {causes.total()} tensors, which the reference gets from this engine's own "
            f"reader, since {causes.most_common(1)[0][0]}. The layers and kernels that use them are checked. "
            "A dequantized copy in --reference would check the reader too."
        )
    return tensors, notes


def _packed_modules(stored: dict[str, Tensor]) -> Iterator[tuple[str, Parts]]:
    modules: dict[str, Parts] = {}
    for name, tensor in stored.items():
        module, _, leaf = name.rpartition(".")
        modules.setdefault(module, {})[leaf] = tensor
    for module, parts in modules.items():
        for leaf, tensor in parts.items():
            is_matrix = leaf in ("weight", "weight_packed", "qweight") or leaf.endswith("_proj")
            if is_matrix and tensor.dtype in _PACKED_TYPES:
                yield module, parts


def _by_library(parts: Parts, stated: dict[str, Any]) -> Tensor:
    if stated["quant_method"] == "gptq":
        raise _UnreadableError("compressed-tensors does not read GPTQ")
    if any(tensor.dim() > 2 for tensor in parts.values()):
        raise _UnreadableError("compressed-tensors does not read stacked experts")
    if not find_spec("compressed_tensors"):
        raise _UnreadableError("compressed-tensors is not installed (pip install compressed-tensors)")
    try:
        if stated["quant_method"] == "compressed-tensors":
            return _decompressed(parts, [group.get("weights") for group in stated["config_groups"].values()])
        return _decompressed(*_converted(parts, stated))
    except _UnreadableError:
        raise
    except Exception as error:  # the library's errors share no base class
        raise _UnreadableError(f"compressed-tensors failed ({type(error).__name__}: {str(error)[:200]})") from error


def _converted(parts: Parts, stated: dict[str, Any]) -> tuple[Parts, list[dict[str, Any]]]:
    """AWQ's or ModelOpt's tensors in the library's own layout, and their scheme."""
    from compressed_tensors.entrypoints.convert import converters

    converter: Any
    if stated["quant_method"] == "awq":
        size, zeros = stated.get("group_size", stated.get("q_group_size", 128)), "qzeros" in parts
        converter = converters.AutoAWQConverter(group_size=size, zero_point=zeros)
        scheme = {"num_bits": 4, "group_size": size, "symmetric": not zeros}
    else:
        converter, scheme = converters.ModelOptConverter(quant_algo="NVFP4"), _NVFP4
    converted = converter.process({f"proj.{leaf}": tensor for leaf, tensor in parts.items()})
    return {name.removeprefix("proj."): tensor for name, tensor in converted.items()}, [scheme]


def _decompressed(parts: Parts, schemes: list[dict[str, Any]]) -> Tensor:
    """By the library's steps. Its `decompress` rounds to 16 bits, and no longer knows activation order."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    values = parts["weight_packed" if "weight_packed" in parts else "weight"]
    scales, zeros = parts["weight_scale"].float(), parts.get("weight_zero_point")
    kind = {torch.int32: ("int", 4), torch.uint8: ("float", 4), torch.int8: ("int", 8)}[values.dtype]
    if values.dtype == torch.int32:
        values = unpack_from_int32(values, 4, torch.Size(parts["weight_shape"].tolist()))
    elif values.dtype == torch.uint8:
        values = unpack_fp4_from_uint8(values, len(values), 2 * values.shape[1], torch.float32)
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = unpack_from_int32(zeros, 4, scales.shape, packed_dim=0)

    width, groups = values.shape[1], scales.shape[-1] if scales.dim() == 2 else 1
    for scheme in filter(None, schemes):
        args = QuantizationArgs(**scheme | {"actorder": None})
        size = args.group_size if args.group_size and args.group_size > 0 else width
        if (args.type, args.num_bits) == kind and -(-width // size) == groups:
            break
    else:
        raise _UnreadableError("no scheme in the config fits their scales")
    # The library takes whole groups, in order.
    in_order = torch.arange(width) // size
    index = parts.get("weight_g_idx", in_order)
    ordered, order = (in_order if (index == -1).all() else index.long()).sort(stable=True)
    if not torch.equal(ordered, in_order):
        raise _UnreadableError("compressed-tensors does not read groups of unequal sizes")
    padded = torch.nn.functional.pad(values[:, order], (0, -width % size))
    floats: Tensor = dequantize(padded, scales, zeros, args, torch.float32, parts.get("weight_global_scale"))
    return floats[:, order.argsort()]
