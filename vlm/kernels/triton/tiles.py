"""How matrices are cut into programs. Row counts fall into three classes at most, so there are few variants."""

from dataclasses import dataclass

from vlm.kernels.interface import Weight
from vlm.kernels.triton.target import Target

FEWEST_ROWS = 16
FEW_ROWS = 64  # up to here a product is bound by reading its weights
_LEAST_ELEMENTS = 1024
_LEAST_STEPS = 4  # in a split, or its pipeline of loads would never fill


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def row_tile(target: Target, width: int, widest: int | None = None) -> tuple[int, int, int]:
    """Rows, columns and warps of a program that passes once over its rows. Narrow rows share a program."""
    columns = 1 << (min(width, widest or width) - 1).bit_length()
    rows = max(1, _LEAST_ELEMENTS // columns)
    return rows, columns, min(16, max(4, columns // (16 * target.warp_size)))


def choose_tile(target: Target, rows: int, item_bytes: int, weight: Weight) -> Tile:
    """`item_bytes` is the width of an activation as it is multiplied."""
    if rows <= FEWEST_ROWS:
        height, columns, depth, warps = FEWEST_ROWS, 64, 256 // item_bytes, 4
    elif rows <= FEW_ROWS or item_bytes == 4:  # exact float32 has no tensor cores, and needs more registers
        height, columns, depth, warps = FEW_ROWS, 64, 128 // item_bytes, 4
    else:
        height, columns, depth, warps = 128, 128, 128 // item_bytes, 8
    # Unaligned elements are loaded one by one, each through an address of its own.
    if item_bytes == 4 or weight.in_features % 16 or weight.group_offset % 16:
        depth = 32
    while depth > 32 and weight.group_size % depth:  # a step has one scale for each column
        depth //= 2
    stage_bytes = depth * (height * item_bytes + columns * weight.data.itemsize)
    most = 4 if target.backend == "cuda" else 2  # deeper pipelines need asynchronous copies
    return Tile(height, columns, depth, warps, max(1, min(most, target.shared_bytes // stage_bytes)))


def count_splits(target: Target, rows: int, programs: int, steps: int) -> int:
    """Into how many parts to cut the inner dimension, so that every processor has loads in flight."""
    if rows > FEW_ROWS:
        return 1
    return max(1, min(-(-2 * target.processors // programs), steps // _LEAST_STEPS))
