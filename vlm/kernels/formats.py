"""Weight formats by name, and the quantized matrix that carries one from a checkpoint to a back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_LARGEST = 448.0


@dataclass(frozen=True)
class QuantizedMatrix:
    """Element `[row, k]` stands for `values[row, k] * scales[row, (k + group_offset) // group_size]`.

    Scales of a whole tensor or of blocks are repeated for each row, so that rows can be cut and joined freely.
    """

    format: str  # a key of `ENCODINGS`
    values: Tensor  # [out, in], of any stride
    scales: Tensor  # float32 [out, groups]
    group_size: int = 0  # columns that share a scale; 0 if the whole row does
    group_offset: int = 0  # columns of the first group that belong to another rank
    # If set, `values` are still the original floats. A back end may round them its own way as it packs.
    unrounded: bool = False

    @classmethod
    def from_floats(cls, format: str, matrix: Tensor, scales: Tensor | None = None) -> "QuantizedMatrix":
        """Quantize with a scale for each row, by default `row_scales`. The rounding is left until it is needed."""
        scales = row_scales(matrix, format) if scales is None else scales
        return cls(format, matrix, scales[:, None], unrounded=True)

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def __getitem__(self, rows: Tensor) -> "QuantizedMatrix":
        values = _indexable(self.values)[rows].view(self.values.dtype)
        return replace(self, values=values, scales=self.scales[rows])

    def rounded(self, device: torch.device | None = None) -> "QuantizedMatrix":
        """The same matrix with `values` in its format's type. Any rounding still to do is done on `device`."""
        if not self.unrounded:
            return self
        encoding, floats = ENCODINGS[self.format], self.values.to(device)
        values, scales = torch.empty_like(floats, dtype=encoding.dtype), self.scales.to(floats.device)
        if not floats.is_meta:
            # In pieces, so that the float32 copy stays in a CPU's cache, and small beside a GPU's weights.
            rows = max(1, (2**18 if floats.is_cpu else 2**22) // max(1, floats.shape[1]))
            for out, part, scale in zip(values.split(rows), floats.split(rows), scales.split(rows), strict=True):
                out.copy_(encoding.encode(part, scale).clamp_(-encoding.largest, encoding.largest))
        return QuantizedMatrix(self.format, values, scales)

    def dequantize(self) -> Tensor:
        """The float32 matrix that this stands for."""
        values = self.rounded().values.float()
        scales = self.scales.to(values.device)
        if self.group_size:
            columns = torch.arange(self.shape[1], device=scales.device)
            scales = scales[:, (columns + self.group_offset) // self.group_size]
        return values.mul_(scales)


Matrix = Tensor | QuantizedMatrix


@dataclass(frozen=True)
class Encoding:
    """What a quantized format's values are, whichever back end stores them."""

    dtype: torch.dtype
    largest: float  # magnitude
    encode: Callable[[Tensor, Tensor], Tensor]  # floats and their scales, to what is clamped and cast to `dtype`


ENCODINGS = {
    "int8": Encoding(torch.int8, 127, lambda floats, scales: floats.float().div(scales).round_()),
    "fp8": Encoding(FP8, FP8_LARGEST, torch.div),
}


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
    """The size of a matrix whose elements are stored as `dtype`, with any scales."""
    scales = matrix.scales.nbytes if isinstance(matrix, QuantizedMatrix) else 0
    return matrix.shape.numel() * dtype.itemsize + scales


def as_floats(matrix: Matrix) -> Tensor:
    return matrix.dequantize() if isinstance(matrix, QuantizedMatrix) else matrix


def join_rows(parts: Sequence[Matrix]) -> Matrix:
    """Stack matrices. The result is quantized only if all of them are, in one format and with the same groups."""
    if len(parts) == 1:
        return parts[0]
    quantized = [part.rounded() for part in parts if isinstance(part, QuantizedMatrix)]
    schemes = {(part.format, part.group_size, part.group_offset) for part in quantized}
    if len(quantized) < len(parts) or len(schemes) > 1:
        return _cat_rows([as_floats(part) for part in parts])
    values = _cat_rows([_indexable(part.values) for part in quantized]).view(quantized[0].values.dtype)
    return replace(quantized[0], values=values, scales=_cat_rows([part.scales for part in quantized]))


def _cat_rows(parts: list[Tensor]) -> Tensor:
    if not parts[0].is_meta:
        return torch.cat(parts)
    # On the meta device, torch.cat imports torch._dynamo and runs in Python, which would slow `vlm plan` down.
    dtype = reduce(torch.promote_types, (part.dtype for part in parts))
    return parts[0].new_empty(sum(map(len, parts)), *parts[0].shape[1:], dtype=dtype)


def _indexable(values: Tensor) -> Tensor:
    """torch cannot index or concatenate FP8 on every device, so it goes as bytes."""
    return values.view(torch.uint8) if values.dtype == FP8 else values
