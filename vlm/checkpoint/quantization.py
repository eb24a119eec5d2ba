"""What a config's `quantization_config` and the `quantization` option ask of the loader."""

from typing import Any, Literal

from vlm.config import EngineConfig
from vlm.errors import ConfigError

_METHODS = ("fp8", "compressed-tensors")


def scale_blocks(quantization: dict[str, Any] | None) -> list[tuple[int, int]]:
    """The rows and columns that may share a scale. Whatever is not FP8 is refused."""
    if not quantization:
        return []
    try:
        if (method := quantization.get("quant_method")) not in _METHODS:
            raise ConfigError(f"the quantization {method!r} is not supported; these are: {', '.join(_METHODS)}")
        blocks = [quantization.get("weight_block_size")] if method == "fp8" else _compressed_blocks(quantization)
        sizes = [(int(rows), int(columns)) for rows, columns in filter(None, blocks)]
    except ConfigError:
        raise
    except (AttributeError, TypeError, ValueError) as error:
        raise ConfigError(f"the quantization_config is not valid: {error}") from None
    if any(min(size) < 1 for size in sizes):
        raise ConfigError(f"the quantization_config has the block sizes {sizes}, which must be positive")
    return sizes


def check_modelopt(settings: dict[str, Any]) -> None:
    """Older ModelOpt checkpoints name their format only in hf_quant_config.json. FP8 is told by its tensors' type."""
    stated = settings.get("quantization")
    if isinstance(stated, dict) and (algorithm := stated.get("quant_algo")) and not str(algorithm).startswith("FP8"):
        raise ConfigError(f"the quantization {algorithm!r} in hf_quant_config.json is not supported; FP8 is")


def _compressed_blocks(quantization: dict[str, Any]) -> list[Any]:
    if quantization.get("transform_config"):
        raise ConfigError("compressed-tensors with a transform_config is not supported")
    if (sparsity := (quantization.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise ConfigError(f"compressed-tensors in the sparse format {sparsity!r} is not supported")
    blocks = []
    for group in (quantization.get("config_groups") or {}).values():
        if weights := group.get("weights"):
            kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
            if kind != "float8" or not weights.get("symmetric", True):
                kind = kind if weights.get("symmetric", True) else f"asymmetric {kind}"
                raise ConfigError(f"compressed-tensors with {kind} weights is not supported; symmetric float8 is")
            if "e8m0" in str(weights.get("scale_dtype")) or "uint8" in str(weights.get("scale_dtype")):
                raise ConfigError("compressed-tensors with MXFP8 weights is not supported; symmetric float8 is")
            block, columns = weights.get("block_structure"), weights.get("group_size") or 0
            blocks += [block.split("x") if isinstance(block, str) else block, (1, columns) if columns > 0 else None]
    return blocks


def rounding(config: EngineConfig, quantization: dict[str, Any] | None) -> Literal["int8", "fp8", "int4"] | None:
    """The format that weights are rounded to as they load."""
    asked = config.quantization
    if not quantization:
        if asked not in (None, "int8", "fp8", "int4"):
            raise ConfigError(f"quantization is {asked}, but {config.model} is not quantized; fp8 rounds it at load")
        return asked
    if asked in ("int8", "int4"):
        raise ConfigError(f"quantization is {asked}, but {config.model} is already in FP8")
    # What the checkpoint's makers left wide stays wide.
    return "fp8" if config.load_format == "dummy" else None
