"""FP8 products by `torch._scaled_mm`, and the conditions on which it takes them."""

import logging
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from vlm.kernels.formats import FP8
from vlm.kernels.interface import Weight
from vlm.kernels.triton.fp8 import Rounded
from vlm.kernels.triton.target import Target

_BLOCK = 128
_FEW_ROWS = 64  # up to here a product is bound by reading its weights, and Triton's kernel splits it


def suits(target: Target, x: Rounded, weight: Weight) -> bool:
    """With row scales, only a bfloat16 output exists on every GPU."""
    if target.cautious or x.rows <= _FEW_ROWS or not (x.dtype == torch.bfloat16 or x.codes.is_cpu):
        return False
    if weight.block_scales is not None:
        return len(x.copies) == weight.block_scales.shape[1]
    return not weight.group_size and all(size % 16 == 0 for size in weight.data.shape)


def multiply(x: Rounded, weight: Weight, fast_accumulation: bool) -> Tensor:
    """Before any activation. PyTorch refuses fast accumulation with block scales."""
    if weight.block_scales is not None:
        return _by_blocks(x, weight.data, weight.block_scales)
    assert weight.scales is not None
    scales = x.scales, weight.scales.view(1, -1)
    return torch._scaled_mm(
        x.values, weight.data.T, *scales, weight.bias, out_dtype=x.dtype, use_fast_accum=fast_accumulation
    )


def with_block_scales(target: Target, weight: Weight) -> Weight:
    """Give an FP8 matrix its `block_scales`, if it has one scale for each 128 x 128 and cuBLAS takes those here.

    Versions of PyTorch differ on whether a row of these is padded to four, so it must need no padding.
    """
    rows, columns = weight.data.shape
    whole = (weight.group_size, weight.group_offset, rows % _BLOCK, columns % (4 * _BLOCK)) == (_BLOCK, 0, 0, 0)
    if not (whole and rows and columns and weight.bias is None and takes_block_scales(target, weight.data.device)):
        return weight
    assert weight.scales is not None
    by_block = weight.scales.unflatten(0, (-1, _BLOCK))
    uniform = bool((by_block == by_block[:, :1]).all())
    return replace(weight, block_scales=by_block[:, 0].contiguous()) if uniform else weight


@cache
def takes_block_scales(target: Target, device: torch.device) -> bool:
    """PyTorch needs Hopper and cuBLAS 12.9. It does not tell the version that it has loaded, so a product is tried."""
    if target.arch != 90 or device.type != "cuda":
        return False
    try:
        fault = None if gives_block_products(device) else "the result is wrong"
    except (RuntimeError, ValueError) as error:
        fault = str(error).partition("\n")[0]
    if fault:
        logging.getLogger("vlm").info("Triton multiplies by FP8 blocks, as cuBLAS does not: %s", fault)
    return not fault


def gives_block_products(device: torch.device) -> bool:
    """Whether a small product is right, in which each token and each block has a scale of its own."""
    generator = torch.Generator().manual_seed(0)
    x, matrix = (torch.randint(-2, 3, (rows, 4 * _BLOCK), generator=generator).float() for rows in (132, 2 * _BLOCK))
    scales, block_scales = 0.5 + torch.rand(132, generator=generator), torch.arange(1.0, 9).view(2, 4)
    expected = (x * scales[:, None]) @ (matrix * block_scales.kron(torch.ones(_BLOCK, _BLOCK))).T
    inputs = Rounded(x.to(FP8).view(torch.uint8).to(device), scales.repeat(4, 1).to(device), len(x), torch.bfloat16)
    actual = _by_blocks(inputs, matrix.to(FP8).to(device), block_scales.to(device)).float().cpu()
    return bool((actual - expected).abs().max() < 0.01 * expected.abs().max())


def _by_blocks(x: Rounded, matrix: Tensor, block_scales: Tensor) -> Tensor:
    return torch._scaled_mm(x.codes.view(FP8), matrix.T, x.copies.T, block_scales.T, out_dtype=x.dtype)[: x.rows]
