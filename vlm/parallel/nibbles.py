"""Unpacks 4-bit codes to a byte each. Only the words that hold the wanted rows and columns are read."""

from collections.abc import Sequence

import torch
from torch import Tensor

_PIECE = 2**18  # codes that are unpacked at once, so that the copies between stay in a CPU's cache


def unpack_columns(words: Tensor, rows: range, columns: range) -> Tensor:
    """From integers of any stride that hold adjacent columns, lowest nibble first."""
    if words.is_meta or not (rows and columns):
        return words.new_empty(len(rows), len(columns), dtype=torch.uint8)
    per_word = 2 * words.element_size()
    first, skipped = divmod(columns.start, per_word)
    words = words[rows.start : rows.stop, first : -(-columns.stop // per_word)]
    pairs = words.new_empty(len(rows), words.shape[1] * per_word // 2, dtype=torch.int16)
    step = max(16, _PIECE // len(columns))  # a transposed piece should use whole cache lines
    for out, part in zip(pairs.split(step), words.split(step), strict=True):
        out.copy_(part.clone(memory_format=torch.contiguous_format).view(torch.uint8))
        out.bitwise_or_(out << 4).bitwise_and_(0x0F0F)
    return pairs.view(torch.uint8)[:, skipped : skipped + len(columns)]


def unpack_rows(words: Tensor, rows: range, columns: range, nibbles: Sequence[int] = range(8)) -> Tensor:
    """From int32 of any stride that hold eight adjacent rows. `nibbles` says where each is, from the lowest."""
    if words.is_meta or not (rows and columns):
        return words.new_empty(len(rows), len(columns), dtype=torch.uint8)
    first, skipped = divmod(rows.start, 8)
    words = words[first : -(-rows.stop // 8), columns.start : columns.stop]
    codes = words.new_empty(len(words), 8, len(columns), dtype=torch.uint8)
    shifts = 4 * words.new_tensor(nibbles)[:, None]
    step = max(16, _PIECE // (8 * len(columns)))
    for out, part in zip(codes.split(step), words.split(step), strict=True):
        out.copy_(part.contiguous()[:, None] >> shifts).bitwise_and_(15)
    return codes.flatten(0, 1)[skipped : skipped + len(rows)]
