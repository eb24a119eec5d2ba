"""What a checkpoint's `quantization_config` and the `quantization` option ask of the loader."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

from vlm.checkpoint.files import has_weights, read_json, weight_files
from vlm.checkpoint.headers import file_entries
from vlm.checkpoint.spec import CheckpointFormat
from vlm.config import EngineConfig
from vlm.errors import ConfigError
from vlm.parallel.schemes import Block, Quantization, Scheme

Json = dict[str, Any]
_PACKERS_FILES = ("quantize_config.json", "quant_config.json")  # GPTQ's and AWQ's
_SIDE_FILES = (*_PACKERS_FILES, "hf_quant_config.json")
_MODELOPT: dict[str, Literal["fp8", "fp4"]] = {
    "FP8": "fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8",
    "NVFP4": "fp4",
    "W4A16_NVFP4": "fp4",
}
# The values of compressed-tensors' `format` that are read for each kind of weight. FP8 is told by its tensors' type.
_COMPRESSED = {
    "int8": ("int-quantized", "naive-quantized"),
    "int4": ("pack-quantized",),
    "float4": ("nvfp4-pack-quantized",),
}
_NVFP4_BLOCK = 1, 16


def own_quantization(settings: Json) -> Any:
    """The `quantization_config` of the whole model or of its decoder, as it is stored."""
    return settings.get("quantization_config") or (settings.get("text_config") or {}).get("quantization_config")


def stated_quantization(settings: Json, folder: Path, weights_format: CheckpointFormat) -> Json | None:
    """The config's `quantization_config`, with its `quant_method`. Older quantizers keep it in a file of their own."""
    stated: Any = own_quantization(settings) or settings.get("compression_config") or {}
    if not isinstance(stated, dict):
        raise ConfigError(f"the quantization_config must be an object, not {stated!r}")
    if stated and not (stated := _with_method(stated, "")):
        raise ConfigError(f"the quantization_config has no quant_method; these are: {', '.join(_METHODS)}")
    for name in _SIDE_FILES:
        # A folder of merged or dequantized weights often keeps the files of the one that it was made from.
        if not (folder / name).is_file() or (name in _PACKERS_FILES and _has_only_floats(folder, weights_format)):
            continue
        beside = _with_method(read_json(folder / name), name)
        if beside and (not stated or stated["quant_method"] == beside["quant_method"]):
            return beside | stated
    return stated or None


def _has_only_floats(folder: Path, weights_format: CheckpointFormat) -> bool:
    """False until the weights are here."""
    entries = (entry for file in weight_files(folder, weights_format) for entry in file_entries(folder, file))
    return has_weights(folder, weights_format) and all(entry.kind.startswith(("F", "BF")) for entry in entries)


def _with_method(stated: Json, file: str) -> Json | None:
    """None if nothing tells the method. Packed tensors are then refused by their names."""
    if isinstance(inner := stated.get("quantization"), dict):  # ModelOpt's own layout
        stated = {"quant_method": "modelopt"} | stated | inner
    marks = {"quant_algo": "modelopt", "config_groups": "compressed-tensors", "w_bit": "awq", "desc_act": "gptq"}
    marks["sparsity_config"] = "compressed-tensors"
    guesses = [method for key, method in marks.items() if key in stated] + ["gptq"] * (file == "quantize_config.json")
    if not stated or not (method := stated.get("quant_method") or next(iter(guesses), None)):
        return None
    method = str(method).lower()
    spellings = {"compressed_tensors": "compressed-tensors", "modelopt_fp4": "modelopt"}
    return stated | {"quant_method": spellings.get(method, method)}


def read_quantization(stated: Json | None) -> Quantization:
    """From `stated_quantization`. Whatever the loader cannot convert is refused."""
    if not stated:
        return Quantization()
    if (method := stated["quant_method"]) not in _METHODS:
        raise ConfigError(f"the quantization {method!r} is not supported; these are: {', '.join(_METHODS)}")
    try:
        return _METHODS[method](stated)
    except ConfigError:
        raise
    except (AttributeError, TypeError, ValueError) as error:
        raise ConfigError(f"the quantization_config is not valid: {error}") from None


def _fp8(stated: Json) -> Quantization:
    ignore = _given(stated, "modules_to_not_convert", "ignored_layers") or ()
    return Quantization("fp8", (Scheme("fp8", _block(stated.get("weight_block_size"))),), _containing(ignore))


def _compressed_tensors(stated: Json) -> Quantization:
    if stated.get("transform_config"):
        raise ConfigError("compressed-tensors with a transform_config is not supported")
    if (sparsity := (stated.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise ConfigError(f"compressed-tensors in the sparse format {sparsity!r} is not supported")
    groups = [group for group in (stated.get("config_groups") or {}).values() if group.get("weights")]
    schemes = tuple(_compressed_scheme(group, group.get("format") or stated.get("format")) for group in groups)
    return Quantization("compressed-tensors", schemes, _compressed_patterns(stated.get("ignore") or ()))


def _compressed_scheme(group: Json, layout: str | None) -> Scheme:
    weights, targets = group["weights"], _compressed_patterns(group.get("targets") or ["Linear"])
    kind, symmetric = (
        f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}".lower(),
        weights.get("symmetric", True),
    )
    block = _block(weights.get("block_structure")) or _group_block(weights.get("group_size"))

    def refuse(what: str) -> ConfigError:
        supported = "int4, NVFP4, symmetric float8, and symmetric int8 by row (W8A8)"
        return ConfigError(f"compressed-tensors with {what} is not supported; these are: {supported}")

    in_powers_of_two = re.search("e8m0|uint8", str(weights.get("scale_dtype"))) or str(layout).startswith("mx")
    if kind.startswith("float") and (in_powers_of_two or (kind == "float4" and block == (1, 32))):
        raise refuse(f"MXFP{kind.removeprefix('float')} weights")
    if kind not in ("float8", *_COMPRESSED) or not (symmetric or kind == "int4"):
        raise refuse(f"{'' if symmetric else 'asymmetric '}{kind} weights")
    if kind == "float8":
        return Scheme("fp8", block, targets=targets)
    if layout in (None, "mixed-precision") and kind == "int8" and not group.get("input_activations"):
        layout = "pack-quantized"  # as the library infers
    if layout not in (None, "mixed-precision", *_COMPRESSED[kind]):
        raise refuse(f"{kind} weights in the format {layout!r}")
    if {"int8": block, "int4": block and block[0] > 1, "float4": block != _NVFP4_BLOCK}[kind]:
        raise refuse(f"{kind} weights and a scale for " + (f"each {block[0]} x {block[1]}" if block else "whole rows"))
    if kind == "int4":
        act_order = str(weights.get("actorder")).lower() in ("true", "group", "dynamic")  # "weight" moves no group
        return Scheme("int4", block, bool(symmetric), act_order, targets)
    return Scheme("int8" if kind == "int8" else "fp4", block, targets=targets)


def _compressed_patterns(entries: Iterable[str]) -> tuple[str, ...]:
    return tuple(
        "" if entry == "Linear" else entry[3:] if entry.startswith("re:") else re.escape(entry) + r"(\.|$)"
        for entry in entries
    )


def _awq(stated: Json) -> Quantization:
    _require("AWQ", "version", _given(stated, "version", "checkpoint_format", "format"), "gemm")
    if stated.get("backend") == "llm-awq":
        raise ConfigError("AWQ with backend 'llm-awq' is not supported; AutoAWQ's gemm layout is")
    zero_point = _given(stated, "zero_point")
    symmetric = stated.get("sym", False) if zero_point is None else not zero_point
    return _by_module("awq", stated | {"sym": symmetric, "desc_act": False}, zeros_less_one=False)


def _gptq(stated: Json) -> Quantization:
    layout = "marlin" if stated.get("is_marlin_format") else _given(stated, "checkpoint_format", "format")
    _require("GPTQ", "checkpoint_format", layout, "gptq", "gptq_v2")
    return _by_module("gptq", stated, zeros_less_one=str(layout).lower() != "gptq_v2")


def _by_module(method: str, stated: Json, zeros_less_one: bool) -> Quantization:
    """AWQ and GPTQ. gptqmodel's `dynamic` gives some modules other settings, or after "-:" leaves them out."""
    name, dynamic = method.upper(), stated.get("dynamic") or {}
    _require(name, "pack_dtype", stated.get("pack_dtype"), "int32")
    for setting in ("rotation", "adapter"):
        if stated.get(setting):
            raise ConfigError(f"{name} with the setting {setting!r} is not supported")

    def scheme(settings: Json, target: str) -> Scheme:
        _require(name, "bits", _given(settings, "bits", "w_bit", "wbits"), "4")
        size = _given(settings, "group_size", "q_group_size")
        block = _group_block(128 if size is None else size)
        act_order = bool(settings.get("desc_act")) and not settings.get("static_groups")
        return Scheme("int4", block, bool(settings.get("sym", True)), act_order, (target,))

    others = [scheme(stated | own, key.removeprefix("+:")) for key, own in dynamic.items() if not key.startswith("-:")]
    ignore = [key[2:] for key in dynamic if key.startswith("-:")]
    ignore += _containing(stated.get("modules_to_not_convert") or ())
    return Quantization(method, (*others, scheme(stated, "")), tuple(ignore), zeros_less_one)


def _modelopt(stated: Json) -> Quantization:
    algorithm, targets = stated.get("quant_algo"), defaultdict[str, list[str]](list)
    layers = {"": stated} if algorithm else {}  # it may have quantized only the KV cache
    if str(algorithm).upper() == "MIXED_PRECISION":
        if not (listed := stated.get("quantized_layers")):
            raise ValueError("MIXED_PRECISION needs quantized_layers")
        layers = {re.escape(name) + r"(\.|$)": own for name, own in listed.items()}
    for target, own in layers.items():
        algorithm = own if isinstance(own, str) else str(own.get("quant_algo"))
        _require("ModelOpt", "quant_algo", algorithm, *_MODELOPT)
        if _MODELOPT[algorithm.upper()] == "fp4" and not isinstance(own, str):
            _require("NVFP4", "group_size", own.get("group_size"), "16")
        targets[algorithm.upper()].append(target)
    schemes = [
        Scheme(_MODELOPT[name], _NVFP4_BLOCK if _MODELOPT[name] == "fp4" else None, targets=tuple(own))
        for name, own in targets.items()
    ]
    ignore = map(fnmatch.translate, _given(stated, "ignore", "exclude_modules") or ())
    return Quantization("modelopt", tuple(schemes), tuple(ignore))


_METHODS: dict[str, Callable[[Json], Quantization]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
    "modelopt": _modelopt,
}


def _given(stated: Json, *names: str) -> Any:
    return next((stated[name] for name in names if stated.get(name) is not None), None)


def _require(method: str, name: str, value: Any, *supported: str) -> None:
    if value is not None and str(value).lower() not in map(str.lower, supported):
        raise ConfigError(f"{method} with {name} {value!r} is not supported; it must be {' or '.join(supported)}")


def _containing(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(rf"(.*\.)?{re.escape(name.rstrip('.'))}(\.|$)" for name in names)


def _block(sizes: Any) -> Block | None:
    if not sizes:
        return None
    rows, columns = map(int, sizes.split("x") if isinstance(sizes, str) else sizes)
    if min(rows, columns) < 1:
        raise ConfigError(f"the quantization_config has blocks of {rows} x {columns}, which must be positive")
    return rows, columns


def _group_block(size: Any) -> Block | None:
    """-1 stands for a whole row."""
    return None if size in (None, 0, -1) else _block((1, size))


def rounding(
    config: EngineConfig, quantization: Quantization, *, in_config: bool
) -> Literal["int8", "fp8", "int4"] | None:
    """The format that weights are rounded to as they load. In a quantized checkpoint, what was left wide stays wide.

    The exceptions are int8 and fp8 on an older FP8 checkpoint, one with no `quantization_config` `in_config`.
    """
    asked, method = config.quantization, quantization.method
    formats = {scheme.format for scheme in quantization.schemes}
    if asked is None:
        return None
    if not formats and (asked == "int8" or asked == "fp8" or asked == "int4"):
        return asked
    if (asked == "int8" or asked == "fp8") and formats == {"fp8"} and not in_config:
        return asked
    if not method:
        raise ConfigError(
            f"quantization is {asked}, but {config.model} is not quantized; int4, int8 and fp8 round it at load"
        )
    names = {method, f"{method}_marlin", *formats}
    names |= {"int4", f"{method}_fp4"} if "fp4" in formats else {"compressed-tensors"} if method == "fp8" else set()
    if asked not in names:
        stored = " and ".join(sorted(formats)).upper().replace("FP4", "NVFP4") or "floats"
        raise ConfigError(f"quantization is {asked}, but {config.model} is already in {stored}, from {method}")
    return None
