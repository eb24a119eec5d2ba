"""Matrices in every stored form, and the back ends that multiply by them."""

from dataclasses import replace

import torch

from vlm.kernels import FP8, FP8_LARGEST, QuantizedMatrix
from vlm.kernels.reference import ReferenceKernels

# Of the largest result. In 16 bits, a few roundings of the result or of what leads to it.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
# Hopper's tensor cores keep about 14 bits of a sum of FP8 products.
FP8_SUM_TOLERANCE = 1e-3
NARROW_DTYPES = [torch.float16, torch.bfloat16] if torch.cuda.is_available() else [torch.float16]
_GROUPS = {"blocks": (128, 0), "cut blocks": (128, 48), "odd blocks": (40, 7)}
# The format, the group's size and offset, the scales' type, and what else the matrix has.
_FOUR_BIT = {
    "int4": ("int4", 128, 0, torch.bfloat16, ""),
    "int4 with zeros": ("int4", 64, 0, torch.float16, "zeros"),
    "int4 in small groups": ("int4", 32, 0, torch.float32, "zeros"),
    "int4 by rows": ("int4", 0, 0, torch.float16, "zeros"),
    "cut int4": ("int4", 128, 48, torch.float16, "zeros"),
    "odd int4": ("int4", 40, 7, torch.bfloat16, ""),
    "scattered int4": ("int4", 32, 0, torch.float16, "zeros scattered"),
    "fp4": ("fp4", 16, 0, FP8, "factors"),
}
FOUR_BIT_FORMS = [*_FOUR_BIT, "normal4", "cut normal4"]


def random_matrix(form, rows, columns, dtype):
    """`form` is float, int8, fp8, FP8 with one of the kinds of blocks in `_GROUPS`, or one of `FOUR_BIT_FORMS`."""
    # Rows of unlike sizes, so that a misplaced scale shows.
    matrix = (torch.randn(rows, columns) * (0.5 + torch.rand(rows, 1)) / max(1, columns) ** 0.5).to(dtype)
    if form == "float":
        return matrix
    if form in ("int8", "fp8"):
        return QuantizedMatrix.from_floats(form, matrix)
    if form.endswith("normal4"):
        return QuantizedMatrix.in_four_bits(matrix, 176 if form.startswith("cut") else 0)
    if form in _FOUR_BIT:
        return _random_codes(rows, columns, *_FOUR_BIT[form])
    rounded, (group, offset) = QuantizedMatrix.from_floats("fp8", matrix).rounded(), _GROUPS[form]
    scales = rounded.scales * (0.5 + torch.rand(rows, -(-(columns + offset) // group)))
    return QuantizedMatrix("fp8", rounded.values, scales, group, offset)


def _random_codes(rows, columns, format, group, offset, scale_type, extras):
    groups, size = -(-(columns + offset) // group) if group else 1, 0.2 / max(1, columns) ** 0.5
    scales = (0.5 + torch.rand(rows, groups)) * (0.5 + torch.rand(rows, 1)) * (100 if "factors" in extras else size)
    return QuantizedMatrix(
        format,
        torch.randint(16, (rows, columns), dtype=torch.uint8),
        scales.to(scale_type),
        group,
        offset,
        zeros=torch.randint(-8, 9, (rows, groups), dtype=torch.int8) if "zeros" in extras else None,
        factors=(0.5 + torch.rand(rows)) * size / 100 if "factors" in extras else None,
        column_groups=torch.randint(max(1, groups), (columns,)) if "scattered" in extras else None,
    )


def rounded_by_token(x):
    largest = x.float().abs().amax(1, keepdim=True).clamp(min=1e-30)
    return (x.float() * torch.full_like(largest, FP8_LARGEST).div(largest)).to(FP8).float() * (largest / FP8_LARGEST)


def triton_kernels(device, dtype, like="H100"):
    """The paths of an H100 or an A100, as far as this device can take them."""
    from vlm.kernels.triton import target
    from vlm.kernels.triton.kernels import TritonKernels

    own = target.Target.of(device)
    if like == "A100" and own.backend == "cuda":
        own = replace(own, arch=target.A100.arch)
    return TritonKernels(device, dtype, own)


def reference_kernels():
    return ReferenceKernels(torch.device("cpu"), torch.float32)


def assert_near(actual, expected, tolerance):
    scale = float(expected.abs().max()) if expected.numel() else 0
    torch.testing.assert_close(actual.float().cpu(), expected, rtol=0, atol=tolerance * scale)
