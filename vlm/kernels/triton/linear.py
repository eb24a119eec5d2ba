# mypy: allow-untyped-defs
"""Linear layers: by cuBLAS where it can, and otherwise by a kernel for quantized weights and grouped experts."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from vlm.architecture import Activation
from vlm.kernels.interface import Weight
from vlm.kernels.triton import scaled_mm
from vlm.kernels.triton.epilogue import activate, epilogue, epilogue_to_fp8
from vlm.kernels.triton.four_bit import level_table, reordered, unpack
from vlm.kernels.triton.fp8 import Rounded, from_fp8, quantize_per_token
from vlm.kernels.triton.routing import Routes, find_tile
from vlm.kernels.triton.target import Target
from vlm.kernels.triton.weights import BLOCK_COLUMNS, FORMATS, TABLE_FIELDS

# Row counts fall into three classes, each with one tile shape, so that few variants are compiled.
_SMALL_BATCH = 16
_MEDIUM_BATCH = 64  # up to here a product is bound by reading its weights
_MIN_SPLIT_STEPS = 4  # in a split, or its pipeline of loads would never fill
_BAND = tl.constexpr(8)  # tiles of rows that run side by side, so that they share weights in the L2 cache
_FIELDS = tl.constexpr(len(TABLE_FIELDS))
_BLOCK = tl.constexpr(BLOCK_COLUMNS)


def linear(
    target: Target,
    x: Tensor,
    weight: Weight,
    fp8_activations: bool,
    activation: Activation | None = None,
    residual: Tensor | None = None,
    fast_accumulation: bool = False,
) -> Tensor:
    """As `Kernels.linear`: picks cuBLAS or `matmul`, and fuses the epilogue as far as that allows."""
    x, stored = x.contiguous(), FORMATS[weight.format]
    residual = None if residual is None else residual.contiguous()
    if not (x.numel() and weight.out_features):
        y = x.new_zeros(len(x), _weight_rows(weight))
        y = y if weight.bias is None else y.add_(weight.bias)
    elif not stored.quantized:
        y = functional.linear(x, weight.data, weight.bias)
    elif stored.fp8_inputs and fp8_activations:
        return _fp8_linear(
            target, quantize_per_token(target, x, weight), weight, activation, residual, fast_accumulation
        )
    else:
        return matmul(target, x, weight, False, activation, residual)
    return _finish(target, y, weight, activation, residual)


def fp8_mlp(
    target: Target,
    x: Tensor,
    up: Weight,
    down: Weight,
    activation: Activation,
    fast_accumulation: bool,
) -> Tensor:
    """As `Kernels.mlp`, for two FP8 matrices whose inputs are rounded. No size is zero."""
    inputs = quantize_per_token(target, x.contiguous(), up)
    if scaled_mm.suits(target, inputs, up):
        parts = scaled_mm.multiply(inputs, up, fast_accumulation)[None]
        inner = epilogue_to_fp8(target, parts, x.dtype, activation, up.gated, down)
    else:
        inner = matmul_to_fp8(target, inputs, up, activation, reader=down)
    return _fp8_linear(target, inner, down, None, None, fast_accumulation)


def _fp8_linear(
    target: Target, x: Rounded, weight: Weight, activation: Activation | None, residual: Tensor | None, fast: bool
) -> Tensor:
    if scaled_mm.suits(target, x, weight):
        return _finish(target, scaled_mm.multiply(x, weight, fast), weight, activation, residual)
    return matmul(target, x, weight, True, activation, residual)


def _finish(
    target: Target, y: Tensor, weight: Weight, activation: Activation | None, residual: Tensor | None
) -> Tensor:
    if activation is None and not weight.gated and residual is None:
        return y
    return epilogue(target, y[None], y.dtype, activation, weight.gated, residual)


def _weight_rows(weight: Weight) -> int:
    return weight.out_features * (2 if weight.gated else 1)


def matmul(
    target: Target,
    x: Tensor | Rounded,
    weight: Weight,
    fp8_activations: bool,
    activation: Activation | None = None,
    residual: Tensor | None = None,
    routes: Routes | None = None,
    table: Tensor | None = None,
) -> Tensor:
    """As `Kernels.linear`, in one Triton kernel, for sizes that are not zero.

    With `routes` it is a grouped product: each (token, choice) pair is multiplied by its own expert, whose matrix is
    in `table` and is stored as `weight` is. The result has a row for each pair, and `x` one for each pair or token.
    """
    if isinstance(x, Tensor) and fp8_activations and FORMATS[weight.format].fp8_inputs:
        x = quantize_per_token(target, x)
    out = _launch(target, x, weight, activation, residual, routes, table)
    # Splits are summed in a second pass, as atomic additions would round in an order that varies.
    return out if out.dim() == 2 else epilogue(target, out, x.dtype, activation, weight.gated, residual)


def matmul_to_fp8(
    target: Target,
    x: Rounded,
    weight: Weight,
    activation: Activation,
    routes: Routes | None = None,
    table: Tensor | None = None,
    reader: Weight | None = None,
) -> Rounded:
    """As `matmul` and then `quantize_per_token`. One pass follows the product, whether or not that is split."""
    out = _launch(target, x, weight, activation, None, routes, table)
    if out.dim() == 2:  # the product has applied the gate itself, but none of its programs sees a whole row
        return quantize_per_token(target, out, reader)
    return epilogue_to_fp8(target, out, x.dtype, activation, weight.gated, reader)


def _launch(
    target: Target,
    x: Tensor | Rounded,
    weight: Weight,
    activation: Activation | None,
    residual: Tensor | None = None,
    routes: Routes | None = None,
    table: Tensor | None = None,
) -> Tensor:
    """The result of `matmul`, or if the product is split, the parts that `epilogue` takes."""
    dtype, x_scales, data, stored = x.dtype, None, weight.data, FORMATS[weight.format]
    if isinstance(x, Rounded):
        x_scales, x = x.copies, x.values
    elif stored.raw_dtype:
        data = data.view(stored.raw_dtype)
    elif weight.order is not None:
        x = reordered(x, weight, routes, table)
    experts, tokens = (1, len(x)) if routes is None else routes.pairs.shape
    rows = tokens if routes is None else routes.choices.numel()
    rows_per_expert = triton.cdiv(rows, experts)
    tile = _choose_tile(target, rows_per_expert, x.itemsize, weight)
    # The most that any routing needs: each expert in use may end with a tile that is not full.
    used = min(experts, rows)
    row_tiles = min(used + (rows - used) // tile.rows, experts * triton.cdiv(tokens, tile.rows))
    column_tiles = triton.cdiv(_weight_rows(weight), tile.columns)
    if stored.four_bit:
        steps = len(data) * BLOCK_COLUMNS // tile.depth
    elif weight.group_size:
        groups = triton.cdiv(weight.in_features + weight.group_offset, weight.group_size)
        steps = groups * triton.cdiv(weight.group_size, tile.depth)
    else:
        steps = triton.cdiv(weight.in_features, tile.depth)
    # Estimated from the batch's class, not its exact size, so that each class compiles one variant.
    busy_experts = rows // tokens if rows_per_expert <= _SMALL_BATCH else experts
    splits = _count_splits(target, rows_per_expert, busy_experts * column_tiles, steps)
    unsplit = splits == 1
    if unsplit:
        out = x.new_empty(rows, weight.out_features, dtype=dtype)
    else:
        out = x.new_empty(splits, rows, _weight_rows(weight), dtype=torch.float32)
    levels, gain = level_table(weight.format)
    # Left to choose for Blackwell, Triton 3.6's assembler spills a few registers to fit one more program.
    roomy = stored.four_bit and tile.warps == 8 and isinstance(target.arch, int) and target.arch >= 100
    _matmul[(row_tiles * column_tiles, splits)](
        x,
        x_scales,
        data,
        weight.scales,
        weight.zeros,
        weight.factors,
        weight.bias,
        residual if unsplit else None,
        out,
        table,
        routes and routes.pairs,
        routes and routes.counts,
        len(x),
        rows,
        tokens,
        row_tiles,
        steps,
        out.shape[-1],
        x.shape[1],
        weight.group_offset,
        data.shape[1] if stored.four_bit else None,
        FORMAT=weight.format,
        GROUP=weight.group_size,
        LEVELS=levels,
        GAIN=gain,
        ACTIVATION=activation if unsplit else None,
        GATED=weight.gated and unsplit,
        NVIDIA=target.backend == "cuda",
        HAS_FP8=target.has_fp8,
        EXPERTS=experts,
        EXPERTS_TILE=triton.next_power_of_2(experts),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **({"maxnreg": 128 if target.has_async_products else 255} if roomy else {}),
    )
    return out


@dataclass(frozen=True)
class _Tile:
    rows: int
    columns: int
    depth: int  # input features in one step
    warps: int
    stages: int


def _choose_tile(target: Target, rows: int, item_bytes: int, weight: Weight) -> _Tile:
    """`item_bytes` is the width of an activation as it is multiplied."""
    if rows <= _SMALL_BATCH:
        height, columns, depth, warps = _SMALL_BATCH, 64, 256 // item_bytes, 4
    elif rows <= _MEDIUM_BATCH or item_bytes == 4:  # exact float32 has no tensor cores, and needs more registers
        height, columns, depth, warps = _MEDIUM_BATCH, 64, 128 // item_bytes, 4
    else:
        height, columns, depth, warps = 128, 128, 128 // item_bytes, 8
        if target.arch == 89 and item_bytes == 1:  # under Triton 3.8, a wider tile of FP8 spills
            columns = 64
    if FORMATS[weight.format].four_bit:
        depth = BLOCK_COLUMNS // (4 if item_bytes == 4 else 1)  # a plane, or a block
        if rows > _SMALL_BATCH and item_bytes == 2:
            # Only on Hopper does a warp unpack just its own weights. Elsewhere a taller tile would spill.
            height, columns, warps = height if target.arch == 90 else _MEDIUM_BATCH, 128, 8
        row_bytes = BLOCK_COLUMNS  # its codes, and at most as much again for its groups
    else:
        # Unaligned elements are loaded one by one, each through an address of its own.
        if item_bytes == 4 or weight.in_features % 16 or weight.group_offset % 16:
            depth = 32
        while depth > 32 and weight.group_size % depth:  # a step has one scale for each column
            depth //= 2
        row_bytes = depth * weight.data.itemsize
    if target.cautious:  # under 64 columns, which asynchronous products need
        return _Tile(min(height, 32), 32, depth, 4, 1)
    stage_bytes = depth * height * item_bytes + columns * row_bytes
    most = 4 if target.backend == "cuda" else 2  # deeper pipelines need asynchronous copies
    return _Tile(height, columns, depth, warps, max(1, min(most, target.shared_bytes // stage_bytes)))


def _count_splits(target: Target, rows: int, programs: int, steps: int) -> int:
    """Split-K: into how many parts to cut the inner dimension, so that every processor has loads in flight."""
    if rows > _MEDIUM_BATCH:
        return 1
    return max(1, min(-(-2 * target.processors // programs), steps // _MIN_SPLIT_STEPS))


@triton.jit(do_not_specialize=["x_rows", "rows", "tokens", "row_tiles", "steps"])
def _matmul(
    x,
    x_scales,
    matrix,
    scales,
    zeros,
    factors,
    bias,
    residual,
    out,
    table,
    pairs,
    counts,
    x_rows,
    rows,
    tokens,
    row_tiles,
    steps,
    width,
    inner,
    offset,
    block_rows,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    LEVELS: tl.constexpr,
    GAIN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    NVIDIA: tl.constexpr,
    HAS_FP8: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    OUTPUTS: tl.constexpr = COLUMNS // 2 if GATED else COLUMNS
    in_band = _BAND * tl.cdiv(width, OUTPUTS)
    band, place, split = tl.program_id(0) // in_band, tl.program_id(0) % in_band, tl.program_id(1)
    height = tl.minimum(row_tiles - band * _BAND, _BAND)
    row_tile, first_output = band * _BAND + place % height, place // height * OUTPUTS
    if table is None:
        row = row_tile * ROWS + tl.arange(0, ROWS)
        valid = row < rows
        source = row
    else:
        expert, row, valid = find_tile(row_tile, pairs, counts, tokens, EXPERTS, EXPERTS_TILE, ROWS)
        if expert >= EXPERTS:
            return
        source = row % x_rows
        entry = table + _FIELDS * expert
        matrix = _address(entry, matrix)
        if scales is not None:
            scales = _address(entry + 1, scales)
        if bias is not None:
            bias = _address(entry + 2, bias)
        if zeros is not None:
            zeros = _address(entry + 3, zeros)
        if factors is not None:
            factors = _address(entry + 4, factors)
        if block_rows is not None:
            steps = tl.load(entry + _FIELDS - 1).to(tl.int32) * (_BLOCK // DEPTH)

    # Past the matrix's end its last row is repeated, which saves a mask. Gate and up rows alternate.
    lane = tl.arange(0, COLUMNS)
    if GATED:
        weight_row = tl.minimum(first_output + lane // 2, width - 1) + lane % 2 * width
    else:
        weight_row = tl.minimum(first_output + lane, width - 1)
    each = tl.cdiv(steps, tl.num_programs(1))
    start, stop = split * each, tl.minimum(split * each + each, steps)
    x += source.to(tl.int64) * inner
    if block_rows is None:
        y = _accumulate(x, valid, matrix, scales, weight_row, start, stop, inner, offset, FORMAT, GROUP, HAS_FP8, DEPTH)
    else:
        y = _accumulate_four_bit(
            x, valid, matrix, scales, zeros, weight_row, block_rows, start, stop, inner,
            GROUP, LEVELS, GAIN, NVIDIA, HAS_FP8, DEPTH,
        )  # fmt: skip

    if factors is not None:
        y *= tl.load(factors + weight_row)[:, None]
    if x_scales is not None:
        y *= tl.load(x_scales + source, valid, 0.0)[None, :]
    if bias is not None:
        y += tl.where(split == 0, tl.load(bias + weight_row).to(tl.float32), 0.0)[:, None]
    y = tl.trans(y)
    if GATED:
        gate, up = tl.split(tl.reshape(y, [ROWS, OUTPUTS, 2]))
        y = activate(gate, ACTIVATION) * up
    else:
        y = activate(y, ACTIVATION)
    column = first_output + tl.arange(0, OUTPUTS)
    at = (split * rows + row).to(tl.int64)[:, None] * width + column[None, :]
    inside = valid[:, None] & (column < width)[None, :]
    if residual is not None:
        y += tl.load(residual + at, inside, 0.0).to(tl.float32)
    tl.store(out + at, y, inside)


@triton.jit
def _address(field, like):
    return tl.multiple_of(tl.load(field).to(like.dtype), 16)


@triton.jit
def _accumulate(
    x,
    valid,
    matrix,
    scales,
    weight_row,
    start,
    stop,
    inner,
    offset,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_FP8: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Float32 [weight rows, input rows]. Weights are the left operand, which tensor cores can take from registers."""
    matrix += weight_row.to(tl.int64) * inner
    if GROUP:
        scales += weight_row.to(tl.int64) * tl.cdiv(inner + offset, GROUP)
    y = tl.zeros([weight_row.shape[0], x.shape[0]], tl.float32)
    for step in range(start, stop):
        if GROUP:
            # Steps begin on the edges of groups, the first of which may lie before this rank's columns.
            group = step // ((GROUP + DEPTH - 1) // DEPTH)
            within = step % ((GROUP + DEPTH - 1) // DEPTH) * DEPTH + tl.arange(0, DEPTH)
            k = group * GROUP - offset + within
            inside = (k >= 0) & (k < inner) & (within < GROUP)
        else:
            k = step * DEPTH + tl.arange(0, DEPTH)
            inside = k < inner
        left = tl.load(matrix[:, None] + k[None, :], inside[None, :], 0.0)
        right = tl.load(x[None, :] + k[:, None], inside[:, None] & valid[None, :], 0.0)
        if FORMAT == "fp8" and not right.dtype.is_fp8():
            left = from_fp8(left, right.dtype, HAS_FP8)
        else:
            left = left.to(right.dtype)
        if GROUP:
            y += tl.dot(left, right, input_precision="ieee") * tl.load(scales + group)[:, None]
        elif right.dtype.is_fp8():
            y = tl.dot(left, right, y, max_num_imprecise_acc=DEPTH)  # Hopper's own FP8 sums drop low bits
        else:
            y = tl.dot(left, right, y, input_precision="ieee")
            if matrix.dtype != x.dtype:
                # Reading the sum makes the step wait for it. Left in flight on Hopper, the product would read
                # its converted weights from registers that ptxas before 13.3 has already given to the next step.
                y += 0.0
    if scales is not None and not GROUP:
        y *= tl.load(scales + weight_row)[:, None]
    return y


@triton.jit
def _accumulate_four_bit(
    x, valid, matrix, scales, zeros, weight_row, block_rows, start, stop, inner,
    GROUP: tl.constexpr, LEVELS: tl.constexpr, GAIN: tl.constexpr, NVIDIA: tl.constexpr, HAS_FP8: tl.constexpr,
    DEPTH: tl.constexpr,
):  # fmt: skip
    """As `_accumulate`. Scales multiply the weights, not the sums, so that small groups cost no more products."""
    y = tl.zeros([weight_row.shape[0], x.shape[0]], tl.float32)
    for step in range(start, stop):
        k = step * DEPTH + tl.arange(0, DEPTH)
        right = tl.load(x[None, :] + k[:, None], (k < inner)[:, None] & valid[None, :], 0.0)
        left = unpack(
            matrix, scales, zeros, weight_row, block_rows, step, right.dtype,
            GROUP, LEVELS, GAIN, NVIDIA, HAS_FP8, DEPTH,
        )  # fmt: skip
        y = tl.dot(left, right, y, input_precision="ieee")
        y += 0.0  # waits for the sum, as in `_accumulate`
    return y
