"""How far apart the two sides are at each stage, and how far a number format alone may put them."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from vlm.architecture import TowerConfig
from vlm.checkpoint.spec import ModelSpec
from vlm.config import EngineConfig
from vlm.kernels.cpu import choose_isa
from vlm.prompt import Tile
from vlm.verify.cases import Answer
from vlm.verify.report import Gap

# docs/cli.md has the measurements behind each bound.
PIXELS = 1e-4  # one level of 255 is at least 0.004
MISTRAL_PIXELS = 0.008  # half a level, since mistral-common resizes floats and the engine keeps bytes
# The native kernels rotate weights before they round them, and round inputs too. The reference rounds neither.
INT8_PRODUCTS = "int8 weights and inputs"
# The native kernels round the inputs of a checkpoint's own matrices too: by rows for int8, and by groups for four bits.
INT8_BY_ROWS, _INT8_BY_GROUPS = "int8 inputs by row", "int8 inputs by group"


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
    "int4 weights": Tolerance(3e-3, 0.015),
    "stored int8 weights": Tolerance(1e-4, 5e-4, excused_share=0),
    "stored 4-bit weights": Tolerance(1e-4, 5e-4, excused_share=0),
    _INT8_BY_GROUPS: Tolerance(0.1, 0.25),
    INT8_BY_ROWS: Tolerance(0.1, 0.45),
    INT8_PRODUCTS: Tolerance(0.1, 0.35),
    "float16": Tolerance(0.01, 0.03),
    "bfloat16": Tolerance(0.05, 0.2),
    "fp8 KV cache": Tolerance(0, 0.35),
}


def on_native_kernels(config: EngineConfig) -> bool:
    on_cpu = config.device == "cpu" or not torch.cuda.device_count()
    return on_cpu and config.kernels in ("auto", "native") and bool(choose_isa())


def formats_in_play(config: EngineConfig, spec: ModelSpec, reference_dtype: str) -> list[str]:
    formats, native = [spec.dtype, reference_dtype], on_native_kernels(config)
    if spec.rounding and not (spec.rounding == "int8" and native):
        formats.append(f"{spec.rounding} weights")
    if spec.rounding in ("int8", "int4") and native:  # int4 leaves some matrices in int8
        formats.append(INT8_PRODUCTS)
    stored = {scheme.format for scheme in spec.quantization.schemes}
    if "int8" in stored:
        formats += ["stored int8 weights", *[INT8_BY_ROWS] * native]
    if stored & {"int4", "fp4"}:
        formats += ["stored 4-bit weights", *[_INT8_BY_GROUPS] * (native and spec.dtype != "float32")]
    if config.kv_cache_dtype != "auto":
        formats.append("fp8 KV cache")
    return list(dict.fromkeys(formats))


def tolerance_of(formats: list[str]) -> Tolerance:
    return Tolerance(*map(max, zip(*(_BY_FORMAT[name] for name in formats), strict=True)))


def ids_gap(ours: Sequence[int], theirs: Sequence[int]) -> Gap:
    """The number of positions that differ."""
    wrong = [at for at, (a, b) in enumerate(zip_longest(ours, theirs)) if a != b]
    at = min(wrong, default=0)
    shown = f"{list(ours[at : at + 4])} of {len(ours)} ids here, {list(theirs[at : at + 4])} of {len(theirs)} there"
    return Gap(len(wrong), f"from position {at}, {shown}")


def normalised(tile: Tile, tower: TowerConfig) -> Tensor:
    """What the tower sees, as [RGB of each frame, height, width]."""
    pixels = torch.frombuffer(bytearray(tile.pixels), dtype=torch.uint8).view(-1, tile.height, tile.width, 3)
    return ((pixels - torch.tensor(tower.pixel_mean)) / torch.tensor(tower.pixel_std)).permute(0, 3, 1, 2).flatten(0, 1)


def pixels_gap(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> Gap:
    """The largest difference in a normalised value."""
    return _shape_gap(ours, theirs) or _worst_tile([(a - b).abs().max() for a, b in zip(ours, theirs, strict=True)])


def embeddings_gap(ours: Sequence[Tensor], theirs: Tensor) -> Gap:
    """The norm of a tile's error over the norm of its embeddings. `theirs` has the rows of all tiles."""
    if gap := _shape_gap([torch.cat(list(ours))], [theirs]):
        return gap
    pairs = zip(ours, theirs.split([len(rows) for rows in ours]), strict=True)
    return _worst_tile([(a - b).norm() / b.norm().clamp(min=1e-30) for a, b in pairs])


def logits_gap(answer: Answer, theirs: Tensor, excused_share: float) -> Gap:
    """The RMS difference in logprobs, over the prompt or over the reply, so that neither can dilute the other."""
    ours = list(answer.logprobs.values())
    if max(max(row) for row in ours) >= theirs.shape[1]:
        return Gap(math.inf, f"the reference has only {theirs.shape[1]} tokens")
    errors = [torch.tensor([*row.values()]) - wanted[[*row]] for row, wanted in zip(ours, theirs, strict=True)]
    gaps = []
    for name, rows in (("prompt", errors[: -answer.reply_length]), ("reply", errors[-answer.reply_length :])):
        squares = torch.stack([row.square().mean() for row in rows]).sort().values
        kept = squares[: len(rows) - int(excused_share * len(rows))]
        size = _number(kept.mean().sqrt()) if squares.isfinite().all() else math.inf
        gaps.append(Gap(size, f"the {name}, by at most {torch.cat(rows).abs().max():.2g}"))
    return max(gaps, key=lambda gap: gap.size)


def _shape_gap(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> Gap | None:
    if len(ours) != len(theirs):
        return Gap(math.inf, f"{len(ours)} tiles here, {len(theirs)} there")
    for a, b in zip(ours, theirs, strict=True):
        if a.shape != b.shape:
            return Gap(math.inf, f"the shape is {list(a.shape)} here, {list(b.shape)} there")
    return None


def _worst_tile(errors: Sequence[Tensor]) -> Gap:
    sizes = [_number(error) for error in errors]
    return Gap(max(sizes), f"tile {sizes.index(max(sizes)) + 1} of {len(sizes)}")


def _number(value: Tensor) -> float:
    """NaN would lose every comparison, and so be passed over."""
    return float(value) if value.isfinite() else math.inf
