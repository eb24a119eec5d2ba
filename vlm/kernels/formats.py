"""Weight formats by name, and the quantized matrix that carries one from a checkpoint to a back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

FP8 = torch.float8_e4m3fn
FP8_LARGEST = 448.0
INT4_GROUP = 128  # columns that share a scale under `--quantization int4`


@dataclass(frozen=True)
class QuantizedMatrix:
    """Element `[row, k]` stands for `(level - zeros[row, group]) * scales[row, group] * factors[row]`.

    The level is `values[row, k]`, which in a 4-bit format is an index into the encoding's `levels`. The group is
    `(k + group_offset) // group_size`, unless `column_groups` names it. Scales of a whole tensor or of blocks are
    repeated for each row, so that rows can be cut and joined freely.
    """

    format: str  # a key of `ENCODINGS`
    values: Tensor  # [out, in], of any stride. A 4-bit code has a byte to itself until a back end packs it.
    scales: Tensor  # float32 [out, groups]. A 4-bit format keeps them in any float type, FP8 included.
    group_size: int = 0  # columns that share a scale; 0 if the whole row does
    group_offset: int = 0  # columns of the first group that belong to another rank
    # If set, `values` are still the original floats. A back end may round them its own way as it packs.
    unrounded: bool = False
    # Only 4-bit formats have these.
    zeros: Tensor | None = None  # int8 [out, groups], from -8 to 8; only in int4
    factors: Tensor | None = None  # float32 [out]
    column_groups: Tensor | None = None  # int64 [in], where activation order has scattered the groups. Never meta.

    @classmethod
    def from_floats(cls, format: str, matrix: Tensor, scales: Tensor | None = None) -> "QuantizedMatrix":
        """Quantize with a scale for each row, by default `row_scales`. The rounding is left until it is needed."""
        scales = row_scales(matrix, format) if scales is None else scales
        return cls(format, matrix, scales[:, None], unrounded=True)

    @classmethod
    def in_four_bits(cls, matrix: Tensor, first_column: int = 0) -> "QuantizedMatrix":
        """Quantize to normal4. Groups lie as in the whole matrix, of which this begins at `first_column`."""
        offset = first_column % INT4_GROUP
        shape = len(matrix), -(-(matrix.shape[1] + offset) // INT4_GROUP)
        unknown = matrix.new_ones(1, dtype=torch.bfloat16).expand(shape)  # the rounding chooses them
        return cls("normal4", matrix, unknown, INT4_GROUP, offset, unrounded=True)

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def levels(self) -> tuple[int, ...]:
        return ENCODINGS[self.format].levels

    def __getitem__(self, rows: Tensor) -> "QuantizedMatrix":
        return self._with({name: _picked(part, rows) for name, part in self._row_parts().items()})

    def _with(self, parts: dict[str, Any]) -> "QuantizedMatrix":
        return replace(self, **parts)

    def _row_parts(self) -> dict[str, Tensor]:
        parts = {"values": self.values, "scales": self.scales, "zeros": self.zeros, "factors": self.factors}
        return {name: part for name, part in parts.items() if part is not None}

    def groups(self, device: torch.device | str = "cpu") -> Tensor:
        """The group of each column."""
        if self.column_groups is not None:
            return self.column_groups.to(device)
        columns = torch.arange(self.shape[1], device=device)
        return (columns + self.group_offset) // self.group_size if self.group_size else torch.zeros_like(columns)

    def rounded(self, device: torch.device | None = None) -> "QuantizedMatrix":
        """The same matrix with `values` in its format's type. Any rounding still to do is done on `device`."""
        if not self.unrounded:
            return self
        encoding, floats = ENCODINGS[self.format], self.values.to(device)
        values = torch.empty_like(floats, dtype=encoding.dtype, memory_format=torch.contiguous_format)
        scales = self.scales.to(floats.device, copy=True).contiguous()
        if not floats.is_meta:
            # In pieces, so that the float32 copy stays in a CPU's cache, and small beside a GPU's weights.
            rows = max(1, (2**18 if floats.is_cpu else 2**22) // max(1, floats.shape[1]))
            for out, part, scale in zip(values.split(rows), floats.split(rows), scales.split(rows), strict=True):
                if encoding.encode:
                    out.copy_(encoding.encode(part, scale).clamp_(-encoding.largest, encoding.largest))
                else:
                    out[:], scale[:] = _search_scales(part, self.levels, self.group_size, self.group_offset)
        return replace(self, values=values, scales=scales, unrounded=False)

    def dequantize(self) -> Tensor:
        """The float32 matrix that this stands for."""
        matrix = self.rounded()
        device = matrix.values.device
        if self.levels:
            values = torch.tensor(self.levels, dtype=torch.float32, device=device)[matrix.values.int()]
        else:
            values = matrix.values.float()
        groups = self.groups(device) if self.group_size else slice(None)
        if self.zeros is not None:
            values -= self.zeros.to(device)[:, groups]
        scales = matrix.scales.to(device).float()
        return values.mul_((scales if self.factors is None else scales * self.factors.to(device)[:, None])[:, groups])


Matrix = Tensor | QuantizedMatrix


@dataclass(frozen=True)
class Encoding:
    """What a quantized format's values are, whichever back end stores them."""

    dtype: torch.dtype
    largest: float  # magnitude
    # Floats and their scales, to what is clamped and cast to `dtype`.
    encode: Callable[[Tensor, Tensor], Tensor] | None = None
    levels: tuple[int, ...] = ()  # what each of 16 codes stands for


def _four_bit(*levels: int) -> Encoding:
    return Encoding(torch.uint8, max(map(abs, levels)), levels=levels)


_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12)  # doubled, which makes them integers
_NORMAL = (3, 9, 15, 22, 29, 37, 48, 63)  # the levels with the least squared error for a normal distribution
ENCODINGS = {
    "int8": Encoding(torch.int8, 127, lambda floats, scales: floats.float().div(scales).round_()),
    "fp8": Encoding(FP8, FP8_LARGEST, torch.div),
    "int4": _four_bit(*range(-8, 8)),
    "fp4": _four_bit(*_E2M1, *(-level for level in _E2M1)),
    "normal4": _four_bit(*_NORMAL, *(-level for level in _NORMAL)),
}
_REACHES = (0.78, 0.84, 0.9, 0.96, 1.02, 1.08, 1.16, 1.26)  # of the top level, as a share of a group's largest weight


def _search_scales(floats: Tensor, levels: tuple[int, ...], size: int, offset: int) -> tuple[Tensor, Tensor]:
    """Codes and scales with the least squared error: the best of several roundings, each with its best scale."""
    width = floats.shape[1]
    groups = functional.pad(floats.float(), (offset, -(width + offset) % size)).unflatten(1, (-1, size))
    present = functional.pad(floats.new_ones(width), (offset, -(width + offset) % size)).view(-1, size)
    steps = groups.new_tensor(levels[:8])
    largest = groups.abs().amax(2, keepdim=True)
    sizes = groups.abs() / largest.clamp(min=torch.finfo(torch.float32).tiny) * steps[-1]
    best, codes, scales = torch.full_like(largest, -1), torch.zeros_like(groups, dtype=torch.int64), largest
    for reach in _REACHES:
        nearest = torch.bucketize(sizes, (steps[1:] + steps[:-1]) * (reach / 2))
        chosen = steps[nearest] * present
        overlap = (chosen * sizes).sum(2, keepdim=True)
        scale = overlap / chosen.square().sum(2, keepdim=True)
        better = ~(overlap * scale <= best)  # so that a NaN reaches the scale
        best, codes = (overlap * scale).where(better, best), nearest.where(better, codes)
        scales = (scale * largest / steps[-1]).where(better, scales)
    return (codes + 8 * (groups < 0)).flatten(1)[:, offset : offset + width], scales[..., 0]


def dtype_name(dtype: torch.dtype) -> str:
    """The name of an unquantized format, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def row_scales(matrix: Tensor, format: str) -> Tensor:
    """Float32 divisors that bring each row into the format's range. None is zero; a row with inf or NaN gets inf."""
    if matrix.is_meta:
        return matrix.new_empty(len(matrix), dtype=torch.float32)
    largest = torch.maximum(matrix.amax(1), -matrix.amin(1)) if matrix.shape[1] else matrix.new_zeros(len(matrix))
    scales = largest.float() / ENCODINGS[format].largest
    return scales.nan_to_num(torch.inf, torch.inf).clamp(min=torch.finfo(torch.float32).tiny)


def unpadded_bytes(matrix: Matrix, dtype: torch.dtype) -> int:
    """The size of a matrix whose elements are stored as `dtype`, with any scales. Not for 4-bit formats."""
    scales = matrix.scales.nbytes if isinstance(matrix, QuantizedMatrix) else 0
    return matrix.shape.numel() * dtype.itemsize + scales


def as_floats(matrix: Matrix) -> Tensor:
    return matrix.dequantize() if isinstance(matrix, QuantizedMatrix) else matrix


def join_rows(parts: Sequence[Matrix]) -> Matrix:
    """Stack matrices. The result is quantized only if all of them are, in one format and with the same groups."""
    if len(parts) == 1:
        return parts[0]
    quantized = [part.rounded() for part in parts if isinstance(part, QuantizedMatrix)]
    if len(quantized) < len(parts) or not all(_same_groups(part, quantized[0]) for part in quantized):
        return _cat_rows([as_floats(part) for part in parts])
    by_part = [part._row_parts() for part in quantized]
    return quantized[0]._with({name: _joined([each[name] for each in by_part]) for name in by_part[0]})


def _same_groups(a: QuantizedMatrix, b: QuantizedMatrix) -> bool:
    def scheme(m: QuantizedMatrix) -> tuple[object, ...]:
        return m.format, m.group_size, m.group_offset, m.scales.shape[1], m.scales.dtype, m._row_parts().keys()

    return scheme(a) == scheme(b) and (a.values.is_meta or torch.equal(a.groups(), b.groups()))


def in_whole_groups(matrix: QuantizedMatrix, sizes: Sequence[int]) -> tuple[QuantizedMatrix, Tensor | None]:
    """A 4-bit matrix whose groups are runs of one of `sizes` columns from the first, and the order of its columns.

    Groups are gathered, split and padded as takes the fewest bytes; only the last may be short. The order has, in
    int32, the input feature that each column multiplies, or -1 for padding. It is None if no column has moved.
    """
    if matrix.column_groups is None and not matrix.group_offset and matrix.group_size in sizes:
        return matrix, None
    groups, sources = matrix.groups().sort(stable=True)
    kept, runs, counts = groups.unique_consecutive(return_inverse=True, return_counts=True)
    group_bytes = matrix.scales.dtype.itemsize + (matrix.zeros is not None)
    options = [matrix.group_size] if matrix.unrounded else sizes
    size = min(options, key=lambda size: int((-(-counts // size)).sum()) * (size // 2 + group_bytes))
    pieces = -(-counts // size)
    padding = pieces * size - counts
    places = torch.arange(len(groups), device="cpu") + (padding.cumsum(0) - padding)[runs]
    order = torch.full((int(places[-1]) + 1 if len(places) else 0,), -1, device="cpu")
    order[places] = sources
    kept = torch.from_numpy(kept.numpy().repeat(pieces.numpy()))  # torch would wake its threads for this
    zeros = None if matrix.zeros is None else _picked(matrix.zeros, kept, axis=1)
    scales = _picked(matrix.scales, kept, axis=1)
    matrix = replace(matrix, scales=scales, zeros=zeros, group_size=size, group_offset=0, column_groups=None)
    if torch.equal(order, torch.arange(len(groups), device="cpu")):
        return matrix, None
    values = _picked(matrix.values, order.clamp(min=0), axis=1)
    if matrix.unrounded and not values.is_meta:
        values[:, order < 0] = 0
    return replace(matrix, values=values), order.int()


def _picked(tensor: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    if tensor.is_meta:
        return tensor.new_empty(*tensor.shape[:axis], len(indices), *tensor.shape[axis + 1 :])
    return _indexable(tensor).index_select(axis, indices.to(tensor.device)).view(tensor.dtype)


def _joined(parts: list[Tensor]) -> Tensor:
    return _cat_rows([_indexable(part) for part in parts]).view(parts[0].dtype)


def _cat_rows(parts: list[Tensor]) -> Tensor:
    if not parts[0].is_meta:
        return torch.cat(parts)
    # On the meta device, torch.cat imports torch._dynamo and runs in Python, which would slow `vlm plan` down.
    dtype = reduce(torch.promote_types, (part.dtype for part in parts))
    return parts[0].new_empty(sum(map(len, parts)), *parts[0].shape[1:], dtype=dtype)


def _indexable(values: Tensor) -> Tensor:
    """torch cannot index or concatenate FP8 on every device, so it goes as bytes."""
    return values.view(torch.uint8) if values.dtype == FP8 else values
