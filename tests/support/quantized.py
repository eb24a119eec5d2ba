"""4-bit and int8 checkpoints in the published formats, each with a dequantized copy for transformers.

compressed-tensors rounds every matrix, and writes and reads its own formats. It also reads AWQ and ModelOpt, so those
copies come from its converters. GPTQ is written here as gptqmodel does.
"""

import re
import zlib
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from tests.support.fp8 import edited

DECODER = r"^(?!.*vis).*layers\.\d+\..*(proj|\.w\d|in_proj_(qkv|z))$"
EVERYTHING = r"^(?!.*(\.gate|_gate|router\.proj)$)"  # but for routers
_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
_NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}


class Format(NamedTuple):
    weights: dict  # compressed-tensors' QuantizationArgs
    layout: str = "pack-quantized"
    config: dict | None = None  # of another quantizer
    act_order: bool = False


FORMATS = {
    "w4a16": Format(_INT4),
    "w4a16 asymmetric": Format(_INT4 | {"symmetric": False}),
    "w4a16 channel": Format(_INT4 | {"strategy": "channel", "group_size": None, "symmetric": False}),
    "w4a16 tensor": Format(_INT4 | {"strategy": "tensor", "group_size": None, "symmetric": False}),
    "w4a16 actorder": Format(_INT4, act_order=True),
    "nvfp4": Format(_NVFP4, "nvfp4-pack-quantized"),
    "w8a8": Format({"num_bits": 8, "type": "int", "strategy": "channel"}, "int-quantized"),
    "fp8": Format({"num_bits": 8, "type": "float", "strategy": "channel"}, "float-quantized"),
    "awq": Format(_INT4 | {"symmetric": False}, config=_AWQ),
    "gptq": Format(_INT4, config=_GPTQ),
    "gptq desc_act": Format(
        _INT4 | {"symmetric": False}, config=_GPTQ | {"sym": False, "desc_act": True}, act_order=True
    ),
    "gptq v2 channel": Format(
        _INT4 | {"strategy": "channel", "group_size": None, "symmetric": False},
        config=_GPTQ | {"sym": False, "group_size": -1, "checkpoint_format": "gptq_v2"},
    ),
    "modelopt": Format(_NVFP4, "nvfp4-pack-quantized", {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
}


def save_quantized(source, folder, format, modules=DECODER):
    """Quantize the matrices of the `modules` that match. Returns the checkpoint and its dequantized copy.

    Stacked experts become a module each, as quantizers leave them.
    """
    tensors = load_file(Path(source) / "model.safetensors")
    packed, wide, config = quantize(tensors, format, modules)

    def replaced(by):
        return lambda stored: (stored.clear(), stored.update(by))

    checkpoint = edited(source, Path(folder) / "quantized", replaced(packed), quantization_config=config)
    return str(checkpoint), str(edited(source, Path(folder) / "dequantized", replaced(wide)))


def quantize(tensors, format, modules=DECODER):
    """The stored tensors, those that they stand for, and the quantization_config."""
    chosen, packed, wide, ignore = FORMATS[format], {}, {}, []
    for name, tensor in tensors.items():
        parts, results = _expert_modules(name, tensor), []
        for module, matrix in parts.items() or [(name.removesuffix(".weight"), tensor)]:
            is_matrix = matrix.dim() == 2 and (bool(parts) or name.endswith(".weight"))
            if is_matrix and re.search(modules, module):
                stored, matrix = _quantize_matrix(matrix, chosen, zlib.crc32(module.rpartition(".")[0].encode()))
                packed |= {f"{module}.{leaf}": each.contiguous() for leaf, each in stored.items()}
            else:
                packed[f"{module}.weight" if parts else name] = matrix.clone()
                ignore += [module] * is_matrix
            results.append(matrix)
        wide[name] = (torch.cat(results).view_as(tensor) if parts else results[0]).to(tensor.dtype).contiguous()
    if chosen.config:
        return packed, wide, chosen.config
    weights = chosen.weights | ({"actorder": "group"} if chosen.act_order else {})
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None}
    if chosen.weights["num_bits"] == 8:
        group["input_activations"] = chosen.weights | {"strategy": "token", "dynamic": True}
    config = {"quant_method": "compressed-tensors", "format": chosen.layout, "quantization_status": "compressed"}
    return packed, wide, config | {"config_groups": {"group_0": group}, "ignore": ignore}


def _expert_modules(name, stack):
    """Empty unless this is a stack of [experts, out, in]."""
    experts, _, leaf = name.rpartition(".")
    names = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.get(leaf, ())
    return {
        f"{experts}.{index}.{own}": part
        for index, matrix in enumerate(stack if names else ())
        for own, part in zip(names, matrix.chunk(len(names)), strict=True)
    }


def _quantize_matrix(matrix, chosen, seed):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    args, (rows, width) = QuantizationArgs(**chosen.weights), matrix.shape
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    library = BaseCompressor.get_value_from_registry(chosen.layout)
    # Siblings that read one input have one order. The library has dropped activation order, so it gets sorted columns.
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(width, generator=generator) if chosen.act_order else torch.arange(width)
    # It also wants whole groups.
    padded = torch.nn.functional.pad(matrix.float()[:, order], (0, -width % (args.group_size or 1)))
    stored = library.compress({"weight": padded, **_parameters(padded, args)}, scheme)
    places, method = order.argsort(), (chosen.config or {}).get("quant_method")
    groups = (places // (args.group_size or width)).int()
    if method == "modelopt":
        stored = _through_modelopt(stored, width)
    if args.type == "float" and args.num_bits == 4:
        wide = _decompress_nvfp4(stored, args)[:, :width]
        stored["weight_packed"] = stored["weight_packed"][:, : width // 2]
        return stored.pop("original", stored), wide
    wide = _decompress(library, stored, scheme)[:, places]
    if args.num_bits == 8:
        return stored, wide
    levels = unpack_from_int32(stored["weight_packed"], 4, padded.shape)[:, places]
    if method is None:
        stored |= {"weight_packed": pack_to_int32(levels, 4), "weight_shape": torch.tensor([rows, width])}
        return stored | ({"weight_g_idx": groups} if chosen.act_order else {}), wide
    scales = stored["weight_scale"]
    zeros = torch.zeros_like(scales, dtype=torch.int8)
    if not args.symmetric:
        zeros = unpack_from_int32(stored["weight_zero_point"], 4, scales.shape, packed_dim=0)
    if method == "awq":
        return _through_awq(levels, scales, zeros, args, library, scheme)
    less = 0 if chosen.config.get("checkpoint_format") == "gptq_v2" else 0x11111111
    qweight, qzeros = pack_to_int32(levels, 4).T, pack_to_int32(zeros.T, 4) - less
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T, "g_idx": groups}, wide


def _parameters(matrix, args):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    groups = (
        matrix.view(1, 1, -1)
        if args.strategy == "tensor"
        else matrix.unflatten(1, (-1, args.group_size or matrix.shape[1]))
    )
    low, high = groups.amin(2), groups.amax(2)
    if args.strategy == "tensor_group":
        whole = generate_gparam(matrix.min(), matrix.max())
        return {"weight_scale": calculate_qparams(low, high, args, whole)[0], "weight_global_scale": whole}
    scales, zeros = calculate_qparams(low, high, args)
    if not args.symmetric and args.strategy != "tensor":
        zeros[::5], zeros[1::7] = -8, 7  # the ends of the range, where GPTQ's first version borrows
    if args.strategy == "tensor":
        scales, zeros = scales.view(1), zeros.view(1)
    return {"weight_scale": scales.half(), "weight_zero_point": zeros}


def _decompress(library, stored, scheme):
    """In float32: the library would round the product to the type of the scales."""
    return library.decompress(stored | {"weight_scale": stored["weight_scale"].float()}, scheme)["weight"].float()


def _decompress_nvfp4(stored, args):
    """The library's steps, in float32."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    rows, pairs = stored["weight_packed"].shape
    values = unpack_fp4_from_uint8(stored["weight_packed"], rows, 2 * pairs, torch.float32)
    scales, whole = stored["weight_scale"].float(), stored["weight_global_scale"]
    return dequantize(x_q=values, scale=scales, args=args, global_scale=whole, dtype=torch.float32)


def _converted(converter, tensors):
    converted = converter.process({f"proj.{leaf}": tensor for leaf, tensor in tensors.items()})
    return {name.removeprefix("proj."): tensor for name, tensor in converted.items()}


def _through_modelopt(stored, width):
    """What the library reads from ModelOpt's tensors, which are under "original"."""
    from compressed_tensors.entrypoints.convert.converters import ModelOptConverter

    original = {"weight": stored["weight_packed"], "weight_scale": stored["weight_scale"]}
    original |= {"weight_scale_2": 1 / stored["weight_global_scale"].view(()), "input_scale": torch.tensor(0.01)}
    read = _converted(ModelOptConverter(quant_algo="NVFP4"), original)
    return read | {"original": original | {"weight": original["weight"][:, : width // 2]}}


def _through_awq(levels, scales, zeros, args, library, scheme):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
    from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter

    def packed(codes):
        codes = torch.nn.functional.pad(codes.T, (0, -len(codes) % 8))
        return pack_to_int32(codes.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    rows, width = levels.shape
    stored = {"qweight": packed(levels), "qzeros": packed(zeros), "scales": scales.T}
    whole = {"qweight": torch.nn.functional.pad(stored["qweight"], (0, 0, 0, -width % args.group_size))}
    whole["scales"] = torch.nn.functional.pad(scales.T, (0, -rows % 8))
    read = _converted(AutoAWQConverter(group_size=args.group_size), stored | whole)
    return stored, _decompress(library, read, scheme)[:rows, :width]
