# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""Unpacks 4-bit weights in registers, for products and for lookups. `weights.py` describes how they are stored.

A word of codes becomes four registers of two 16-bit floats each, as tensor cores take them, with no conversion
from integers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.kernels.formats import ENCODINGS
from vlm.kernels.interface import Weight
from vlm.kernels.triton.fp8 import from_fp8
from vlm.kernels.triton.routing import Routes
from vlm.kernels.triton.target import Target
from vlm.kernels.triton.weights import BLOCK_COLUMNS, TABLE_FIELDS

_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)
_BLOCK = tl.constexpr(BLOCK_COLUMNS)
_FIELDS = tl.constexpr(len(TABLE_FIELDS))
_ORDER, _BLOCKS = (tl.constexpr(TABLE_FIELDS.index(name)) for name in ("order", "blocks"))


def level_table(format: str) -> tuple[int, int]:
    """For a format of signs and magnitudes: its eight magnitudes as the bytes of an integer, and their gain.

    The gain is the power of two that fills seven bits. Both are 0 for other formats.
    """
    levels = ENCODINGS[format].levels if format in ENCODINGS else ()
    if not levels or levels[8:] != tuple(-level for level in levels[:8]):
        return 0, 0
    gain = 128 >> max(levels).bit_length()
    return int.from_bytes(bytes(level * gain for level in levels[:8]), "little"), gain


def reordered(x: Tensor, weight: Weight, routes: Routes | None, table: Tensor | None) -> Tensor:
    """Inputs in the order of a matrix's stored columns. With `routes`, a row for each pair, in its expert's order.

    It is a pass of its own, since a product that gathered its inputs could not load them ahead, or in vectors.
    """
    assert weight.order is not None
    out = x.new_empty(len(x) if routes is None else routes.choices.numel(), len(weight.order))
    _reorder[(len(out), triton.cdiv(out.shape[1], 1024))](
        x, weight.order, table, routes and routes.choices, out, len(x), x.shape[1], out.shape[1], BLOCK=1024
    )
    return out


def lookup(target: Target, weight: Weight, rows: Tensor, dtype: torch.dtype) -> Tensor:
    out = weight.data.new_empty(len(rows), weight.in_features, dtype=dtype)
    if out.numel():
        levels, gain = level_table(weight.format)
        _lookup[(triton.cdiv(len(rows), 16), len(weight.data))](
            rows.contiguous(),
            weight.data,
            weight.scales,
            weight.zeros,
            weight.factors,
            weight.order,
            out,
            len(rows),
            weight.data.shape[1],
            weight.in_features,
            GROUP=weight.group_size,
            LEVELS=levels,
            GAIN=gain,
            NVIDIA=target.backend == "cuda",
            HAS_FP8=target.has_fp8,
            ROWS=16,
        )
    return out


@triton.jit(do_not_specialize=["x_rows"])
def _reorder(x, order, table, choices, out, x_rows, inner, width, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    length = width
    if table is not None:
        entry = table + _FIELDS * tl.load(choices + row)
        order = tl.multiple_of(tl.load(entry + _ORDER).to(order.dtype), 16)
        length = tl.load(entry + _BLOCKS).to(tl.int32) * _BLOCK
    source = tl.load(order + column, column < length, -1)
    tl.store(out + row * width + column, tl.load(x + row % x_rows * inner + source, source >= 0, 0.0), column < width)


@triton.jit(do_not_specialize=["count"])
def _lookup(
    rows, matrix, scales, zeros, factors, order, out, count, height, width,
    GROUP: tl.constexpr, LEVELS: tl.constexpr, GAIN: tl.constexpr, NVIDIA: tl.constexpr, HAS_FP8: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    token, block = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    row = tl.load(rows + token, token < count, 0).to(tl.int32)
    y = unpack(matrix, scales, zeros, row, height, block, tl.float32, GROUP, LEVELS, GAIN, NVIDIA, HAS_FP8, _BLOCK)
    if factors is not None:
        y *= tl.load(factors + row)[:, None]
    column = block * _BLOCK + tl.arange(0, _BLOCK)
    if order is not None:
        column = tl.load(order + column)
    inside = (token < count)[:, None] & ((column >= 0) & (column < width))[None, :]
    tl.store(out + token.to(tl.int64)[:, None] * width + column[None, :], y, inside)


@triton.jit
def unpack(
    matrix, scales, zeros, row, height, step, dtype: tl.constexpr,
    GROUP: tl.constexpr, LEVELS: tl.constexpr, GAIN: tl.constexpr, NVIDIA: tl.constexpr, HAS_FP8: tl.constexpr,
    DEPTH: tl.constexpr,
):  # fmt: skip
    """[rows, DEPTH] weights from column `step * DEPTH`, without their rows' factors. DEPTH is a block or a plane."""
    ROWS: tl.constexpr = row.shape[0]
    GROUPS: tl.constexpr = max(2, DEPTH // GROUP)  # with one, Triton sends the weights through shared memory
    BFLOAT: tl.constexpr = dtype == tl.bfloat16
    first_row = tl.cast(step // (_BLOCK // DEPTH), tl.int64) * height
    words = tl.load(matrix + first_row * 16 + (row[:, None] * 16 + tl.arange(0, 16)[None, :]))
    if DEPTH == _BLOCK:
        first_group = 0
        even = tl.join(plane(words, 0, LEVELS, BFLOAT, NVIDIA), plane(words, 2, LEVELS, BFLOAT, NVIDIA))
        odd = tl.join(plane(words, 1, LEVELS, BFLOAT, NVIDIA), plane(words, 3, LEVELS, BFLOAT, NVIDIA))
        pairs = tl.reshape(tl.permute(tl.join(even, odd), 0, 2, 3, 1), [ROWS, DEPTH // 2])
    else:
        first_group = step % 4 * DEPTH // GROUP
        pairs = plane(words, step % 4, LEVELS, BFLOAT, NVIDIA)
    # None of these joins and reshapes moves a value to another thread.
    bits = tl.reshape(_halves(pairs, NVIDIA), [ROWS, DEPTH])
    y = bits.to(tl.bfloat16 if BFLOAT else tl.float16, bitcast=True).to(dtype)

    within = tl.arange(0, GROUPS) if GROUP < DEPTH else tl.arange(0, GROUPS) // GROUPS
    group = row[:, None] * (_BLOCK // GROUP) + first_group + within[None, :]
    scale = _load_narrow(scales + first_row * (_BLOCK // GROUP), group)
    if scale.dtype == tl.uint8:
        scale = from_fp8(scale, dtype, HAS_FP8)
    if LEVELS:
        # A subnormal counts in units of 2**-133 or 2**-24. The scale takes the part of that which one float cannot.
        y *= tl.full([], 2.0**127 if BFLOAT else 2.0**15, tl.float32).to(dtype)
        scale = scale.to(tl.float32) * ((64 if BFLOAT else 512) / GAIN)
    else:
        zero = tl.full([ROWS, GROUPS], (128 if BFLOAT else 1024) + 8, tl.float32)
        if zeros is not None:
            zero += _load_narrow(zeros + first_row * (_BLOCK // GROUP), group).to(tl.float32)
        y -= _spread(zero.to(dtype), DEPTH)
    if scale.dtype != dtype:
        scale = scale.to(tl.float32).to(dtype)
    return y * _spread(scale, DEPTH)


@triton.jit
def plane(words, index, LEVELS: tl.constexpr, BFLOAT: tl.constexpr, NVIDIA: tl.constexpr):
    """Nibble `index` of each half of a word, as the bits of a 16-bit float in that half.

    With a table it is a subnormal, with the level's sign and the table's byte. Otherwise it is the code plus the
    first float that counts in ones: 128 in bfloat16, and 1024 in float16.
    """
    if LEVELS:
        low, high, codes = LEVELS % 2**32, LEVELS // 2**32, words & 0x77777777
        first, second = _pick_bytes(low, high, codes, NVIDIA), _pick_bytes(low, high, codes >> 16, NVIDIA)
        magnitudes = _pick_bytes(first, second, 0x8480 + 0x0101 * index, NVIDIA)
        pairs = _and_or(words << (12 - 4 * index), -0x7FFF8000, magnitudes, NVIDIA)  # 0x80008000
    else:
        pairs = _and_or(words >> (4 * index), 0x000F000F, 0x43004300 if BFLOAT else 0x64006400, NVIDIA)
    return pairs


@triton.jit
def _halves(words, NVIDIA: tl.constexpr):
    """The low and high 16 bits, in a new last dimension. From shifts, LLVM makes two needless swaps."""
    if NVIDIA and _COMPILED:
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], [tl.int16, tl.int16], True, 1
        )
    else:
        low, high = words.to(tl.int16), (words >> 16).to(tl.int16)
    return tl.join(low, high)


@triton.jit
def _and_or(a, b, c, NVIDIA: tl.constexpr):
    """`a & b | c`, in one instruction where the compiler would take two."""
    if NVIDIA and _COMPILED:
        word = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [a, b, c], tl.int32, True, 1)
    else:
        word = a & b | c
    return word


@triton.jit
def _pick_bytes(low, high, picks, NVIDIA: tl.constexpr):
    """PTX's `prmt`, for eight bytes below 128: each of four nibbles picks one of them, or from 8 up gives zero."""
    if NVIDIA and _COMPILED:
        word = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, picks], tl.int32, True, 1)
    else:
        word = 0
        for place in tl.static_range(4):
            pick = picks >> (4 * place)
            byte = (tl.where((pick & 4) == 0, low, high) >> ((pick & 3) * 8)) & 0xFF
            word |= tl.where((pick & 8) == 0, byte, 0) << (8 * place)
    return word


@triton.jit
def _spread(groups, DEPTH: tl.constexpr):
    """[rows, groups] over the groups' columns."""
    ROWS: tl.constexpr = groups.shape[0]
    GROUPS: tl.constexpr = groups.shape[1]
    return tl.reshape(tl.broadcast_to(groups[:, :, None], [ROWS, GROUPS, DEPTH // GROUPS]), [ROWS, DEPTH])


@triton.jit
def _load_narrow(base, index):
    """Triton loads ahead only what is 32 bits wide for each thread, so a row's few scales come as whole words."""
    dtype: tl.constexpr = base.dtype.element_ty
    BITS: tl.constexpr = dtype.primitive_bitwidth
    if BITS == 32 or BITS * index.shape[1] >= 64:
        value = tl.load(base + index)
    else:
        word = tl.load(base.to(tl.pointer_type(tl.int32)) + index // (32 // BITS))
        value = (word >> (index % (32 // BITS) * BITS)).to(tl.int16 if BITS == 16 else tl.int8).to(dtype, bitcast=True)
    return value
