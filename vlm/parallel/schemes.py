"""How a checkpoint's config says that its matrices are quantized. Plain data, which needs no torch."""

from typing import Literal

import msgspec

Block = tuple[int, int]  # rows and columns


class Scheme(msgspec.Struct, frozen=True):
    """One of a checkpoint's ways to store a matrix."""

    format: Literal["fp8", "int8", "int4", "fp4"]
    block: Block | None = None  # what shares a scale, unless that is a row or the whole matrix
    symmetric: bool = True
    act_order: bool = False  # whether a stored index names the group of each column
    targets: tuple[str, ...] = ("",)  # patterns that match the start of its modules' names


class Quantization(msgspec.Struct, frozen=True):
    """A module's tensors decide which scheme it has, if any. Only dummy weights go by `targets` and `ignore`."""

    method: str = ""
    schemes: tuple[Scheme, ...] = ()
    ignore: tuple[str, ...] = ()  # patterns, as in `targets`
    zeros_less_one: bool = False  # as in GPTQ's first version

    def of_format(self, format: str) -> list[Scheme]:
        return [scheme for scheme in self.schemes if scheme.format == format]
