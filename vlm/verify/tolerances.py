"""What a number format alone may change. docs/cli.md has the measurements behind each bound."""

from typing import NamedTuple

from vlm.config import EngineConfig
from vlm.models.spec import ModelSpec

PIXELS = 1e-4  # one level of 255 is at least 0.004
MISTRAL_PIXELS = 0.008  # half a level, since mistral-common resizes floats and the engine keeps bytes
REROUTED_SHARE = 0.25  # of positions, in a mixture of experts that is not all float32


class Tolerance(NamedTuple):
    embeddings: float
    logits: float


_BY_FORMAT = {
    "float32": Tolerance(1e-4, 5e-4),
    # The reference has the same rounded weights. What is left is the rounding of the products' inputs.
    "int8 weights": Tolerance(5e-3, 5e-3),
    "FP8 weights": Tolerance(1e-4, 5e-3),
    "float16": Tolerance(0.01, 0.05),
    "bfloat16": Tolerance(0.08, 0.3),
    "FP8 KV cache": Tolerance(0, 0.6),
}


def formats_in_play(config: EngineConfig, spec: ModelSpec, reference_dtype: str) -> list[str]:
    formats = [spec.dtype, reference_dtype]
    if spec.rounding:
        formats.append("int8 weights" if spec.rounding == "int8" else "FP8 weights")
    if config.kv_cache_dtype != "auto":
        formats.append("FP8 KV cache")
    return list(dict.fromkeys(formats))


def tolerance_of(formats: list[str]) -> Tolerance:
    return Tolerance(*map(max, zip(*(_BY_FORMAT[name] for name in formats), strict=True)))
