"""The scales of FP8 checkpoints: their many names, and the part of them that one rank needs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vlm.errors import ConfigError
from vlm.kernels import Fp8Matrix

# Each multiplies, whatever its name says.
WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "qscale_weight")
KV_SCALES = [
    (f"{part}_scale", f"{part}_proj.output_scale", f"{part}_fake_quantizer.qscale_act", "kv_scale") for part in "kv"
]
# Activations are never rounded to a stored scale, and the KV cache only on request.
OPTIONAL_SCALES = (
    *("input_scale", "activation_scale", "qscale_act", "output_scale"),
    *("q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale"),
    # llm-compressor may save these for symmetric schemes too, where they are zero.
    *("input_zero_point", "q_zero_point", "k_zero_point", "v_zero_point"),
)

Block = tuple[int, int]


def scaled_part(
    name: str, values: Tensor, scales: Tensor, shape: Block, rows: range, columns: range, blocks: Sequence[Block]
) -> Fp8Matrix:
    """`values` are some rows and columns of a matrix of `shape`, and `scales`, called `name`, are all of its scales."""
    stored = tuple(scales.shape)
    table = scales.float().reshape(-1, 1) if scales.dim() < 2 else scales.float()
    for height, width in (shape, (1, shape[1]), *blocks):
        if table.shape == (-(-shape[0] // height), -(-shape[1] // width)):
            break
    else:
        raise ConfigError(
            f"the tensor {name} has shape {list(stored)}, which is no scale for the tensor, the rows "
            f"or the config's blocks of a {shape[0]} x {shape[1]} matrix"
        )
    if not table.is_meta and not table.isfinite().all():
        raise ConfigError(f"the tensor {name} holds a scale that is not finite")
    first = min(columns.start // width, table.shape[1] - 1)
    end = max(first + 1, -(-columns.stop // width))
    mine = table[torch.arange(rows.start, rows.stop, device=table.device) // height, first:end]
    return Fp8Matrix(values, mine) if end - first == 1 else Fp8Matrix(values, mine, width, columns.start % width)
