# mypy: allow-untyped-defs
"""The gated delta rule. The convolution and the norm take all tokens at once; the recurrence takes them in turn.

A value head's matrix is stored with a row for each element of a value. Rows do not affect each other, so a program
keeps a few of them in registers while a sequence's tokens pass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.kernels.interface import DeltaRule, StateBatch
from vlm.kernels.triton.epilogue import activate
from vlm.kernels.triton.paged_attention import find_sequence

_HEAD_ELEMENTS = 512  # that one program of the convolution or the norm takes
_MATRIX_ELEMENTS = 2048  # that one program of the recurrence holds


def delta_rule(x: Tensor, steps: Tensor, rule: DeltaRule, states: Tensor, batch: StateBatch) -> Tensor:
    heads, tokens, sequences = rule.heads, len(x), len(batch.read_slots)
    out = x.new_empty(tokens, heads.widths[2])
    if not out.numel():
        return out
    x, keys = x.contiguous(), heads.widths[0]
    inputs = states[:, heads.value * heads.key_size * heads.value_size :]
    earlier = inputs[batch.read_slots]  # a copy, since one token may replace what the next needs
    mixed, answers = (x.new_empty(tokens, width, dtype=torch.float32) for width in (heads.channels, out.shape[1]))
    row = {"CHANNELS": heads.channels, "WIDTH": x.shape[1]}
    slots = batch.query_starts, batch.read_slots, batch.write_slots

    def by_head(count: int, size: int) -> tuple[tuple[int, int], dict[str, int]]:
        size_tile = triton.next_power_of_2(size)
        tile = min(triton.next_power_of_2(count), max(1, _HEAD_ELEMENTS // size_tile))
        return (tokens, triton.cdiv(count, tile)), {"COUNT": count, "SIZE": size, "TILE": tile, "SIZE_TILE": size_tile}

    for first, count, size in (0, 2 * heads.key, heads.key_size), (2 * keys, heads.value, heads.value_size):
        grid, tiles = by_head(count, size)
        _convolve[grid](
            x, mixed, rule.convolution, earlier, inputs, *slots, sequences,
            FIRST=first, TAPS=heads.taps, STATE=heads.state_size, **row, **tiles,
        )  # fmt: skip
    key_tile = triton.next_power_of_2(heads.key_size)
    strip = min(triton.next_power_of_2(heads.value_size), max(1, _MATRIX_ELEMENTS // key_tile))
    _recur[(sequences, heads.value, triton.cdiv(heads.value_size, strip))](
        steps.contiguous(), mixed, answers, rule.decay_rates, rule.time_bias, states, *slots,
        KEY_HEADS=heads.key, VALUE_HEADS=heads.value, KEY_SIZE=heads.key_size, VALUE_SIZE=heads.value_size,
        STATE=heads.state_size, KEY_TILE=key_tile, STRIP=strip, CHANNELS=heads.channels,
    )  # fmt: skip
    grid, tiles = by_head(heads.value, heads.value_size)
    _norm_and_gate[grid](x, answers, out, rule.norm_scale, rule.norm_eps, **row, **tiles)
    return out


@triton.jit
def _head_columns(COUNT: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, SIZE_TILE: tl.constexpr):
    """The columns of this program's heads, a head to a row, and which of them exist."""
    head, element = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, SIZE_TILE)[None, :]
    return head * SIZE + element, (head < COUNT) & (element < SIZE)


@triton.jit(do_not_specialize=["sequences"], do_not_specialize_on_alignment=["starts", "read_slots", "write_slots"])
def _convolve(
    x, mixed, weights, earlier, inputs, starts, read_slots, write_slots, sequences,
    FIRST: tl.constexpr, TAPS: tl.constexpr, STATE: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
    COUNT: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, SIZE_TILE: tl.constexpr,
):  # fmt: skip
    """The heads from column FIRST on. Those from zero are queries and keys, which are scaled to unit length."""
    token = tl.program_id(0).to(tl.int64)
    column, valid = _head_columns(COUNT, SIZE, TILE, SIZE_TILE)
    column += FIRST
    sequence = find_sequence(token, starts, sequences, 1, 1, 0).to(tl.int64)
    start, has_past = tl.load(starts + sequence), tl.load(read_slots + sequence) >= 0
    slot = tl.load(write_slots + token).to(tl.int64)
    total = tl.zeros([TILE, SIZE_TILE], tl.float32)
    for tap in tl.static_range(TAPS):
        source = token - (TAPS - 1) + tap
        value = tl.load(x + source * WIDTH + column, valid & (source >= start), 0.0).to(tl.float32)
        if tap < TAPS - 1:
            at = earlier + ((sequence + 1) * (TAPS - 1) + source - start) * CHANNELS + column
            value += tl.load(at, valid & (source < start) & has_past, 0.0)
        if tap > 0:
            tl.store(inputs + slot * STATE + (tap - 1) * CHANNELS + column, value, valid & (slot >= 0))
        total += value * tl.load(weights + tap * CHANNELS + column, valid, 0.0)
    total = activate(total, "silu")
    if FIRST == 0:
        total *= tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) + 1e-6)
    tl.store(mixed + token * CHANNELS + column, total, valid)


@triton.jit
def _softplus(x):
    """A series keeps the digits of a small result, on which a long memory depends."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit(do_not_specialize_on_alignment=["starts", "read_slots", "write_slots"])
def _recur(
    steps, mixed, answers, decay_rates, time_bias, states, starts, read_slots, write_slots,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    STATE: tl.constexpr, KEY_TILE: tl.constexpr, STRIP: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    sequence, head = tl.program_id(0), tl.program_id(1)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if start == end:
        return
    row, column = tl.program_id(2) * STRIP + tl.arange(0, STRIP)[:, None], tl.arange(0, KEY_TILE)[None, :]
    in_value, in_key = row < VALUE_SIZE, column < KEY_SIZE
    output_at, query_at = head * VALUE_SIZE + row, head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE + column
    stored = states + output_at * KEY_SIZE + column
    slot = tl.load(read_slots + sequence).to(tl.int64)
    matrix = tl.load(stored + slot * STATE, in_value & in_key & (slot >= 0), 0.0)
    rate, bias = tl.load(decay_rates + head), tl.load(time_bias + head)
    for index in range(end - start):
        token = start.to(tl.int64) + index
        own = mixed + token * CHANNELS
        query, key = tl.load(own + query_at, in_key, 0.0), tl.load(own + KEYS + query_at, in_key, 0.0)
        value = tl.load(own + 2 * KEYS + output_at, in_value, 0.0)
        step = steps + token * (2 * VALUE_HEADS) + head
        strength = tl.sigmoid(tl.load(step).to(tl.float32))
        matrix *= tl.exp(-rate * _softplus(tl.load(step + VALUE_HEADS).to(tl.float32) + bias))
        matrix += (value - tl.sum(matrix * key, 1, keep_dims=True)) * strength * key
        answer = tl.sum(matrix * query, 1, keep_dims=True) * KEY_SIZE**-0.5
        tl.store(answers + token * (VALUE_HEADS * VALUE_SIZE) + output_at, answer, in_value)
        slot = tl.load(write_slots + token).to(tl.int64)
        if slot >= 0:
            tl.store(stored + slot * STATE, matrix, in_value & in_key)


@triton.jit
def _norm_and_gate(
    x, answers, out, scale, eps, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
    COUNT: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, SIZE_TILE: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column, valid = _head_columns(COUNT, SIZE, TILE, SIZE_TILE)
    y = tl.load(answers + token * (COUNT * SIZE) + column, valid, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / SIZE + eps) * tl.load(scale + column % SIZE, valid, 0.0)
    gates = tl.load(x + token * WIDTH + CHANNELS + column, valid, 0.0).to(tl.float32)
    tl.store(out + token * (COUNT * SIZE) + column, y * activate(gates, "silu"), valid)
