"""What a number format alone may change. docs/cli.md has the measurements behind each bound."""

from typing import NamedTuple

from vlm.checkpoint.spec import ModelSpec
from vlm.config import EngineConfig

PIXELS = 1e-4  # one level of 255 is at least 0.004
MISTRAL_PIXELS = 0.008  # half a level, since mistral-common resizes floats and the engine keeps bytes


class Tolerance(NamedTuple):
    embeddings: float
    logits: float
    # Rounding moves a few positions far, as where it changes a token's experts. A fault moves most of them.
    excused_share: float = 0.25


_BY_FORMAT = {
    "float32": Tolerance(1e-4, 5e-4, excused_share=0),
    # The reference has the same rounded weights. Neither side rounds the products' inputs.
    "fp8 weights": Tolerance(1e-4, 5e-4, excused_share=0),
    "int8 weights": Tolerance(3e-3, 0.015),
    "float16": Tolerance(0.01, 0.03),
    "bfloat16": Tolerance(0.05, 0.2),
    "fp8 KV cache": Tolerance(0, 0.35),
}


def formats_in_play(config: EngineConfig, spec: ModelSpec, reference_dtype: str) -> list[str]:
    formats = [spec.dtype, reference_dtype]
    if spec.rounding:
        formats.append(f"{spec.rounding} weights")
    if config.kv_cache_dtype != "auto":
        formats.append("fp8 KV cache")
    return list(dict.fromkeys(formats))


def tolerance_of(formats: list[str]) -> Tolerance:
    return Tolerance(*map(max, zip(*(_BY_FORMAT[name] for name in formats), strict=True)))
