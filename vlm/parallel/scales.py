"""The scales of FP8 checkpoints: their many names, and the part of them that one rank needs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vlm.errors import ConfigError
from vlm.kernels import QuantizedMatrix

# Values are multiplied by each of these, even by `weight_scale_inv`.
WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "qscale_weight")
# The names of the keys' scale, then of the values'.
KV_SCALES = [
    (f"{part}_scale", f"{part}_proj.output_scale", f"{part}_fake_quantizer.qscale_act", "kv_scale") for part in "kv"
]
# These may go unread: activations never use a stored scale, and the KV cache does only if it is FP8.
OPTIONAL_SCALES = (
    *("input_scale", "activation_scale", "qscale_act", "output_scale"),
    *("q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale"),
    # llm-compressor may save these for symmetric schemes too, where they are zero.
    *("input_zero_point", "q_zero_point", "k_zero_point", "v_zero_point"),
)

Block = tuple[int, int]  # rows and columns


def fp8_slice(
    name: str, values: Tensor, scales: Tensor, shape: Block, rows: range, columns: range, blocks: Sequence[Block]
) -> QuantizedMatrix:
    """One rank's `rows` and `columns` of an FP8 matrix of `shape`, with the scales that apply to them.

    `values` are already sliced. `scales` is the whole of the tensor `name`: one for the matrix, each row or each block.
    """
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
    own = table[torch.arange(rows.start, rows.stop, device=table.device) // height, first:end]
    if end - first == 1:
        return QuantizedMatrix("fp8", values, own)
    return QuantizedMatrix("fp8", values, own, group_size=width, group_offset=columns.start % width)
