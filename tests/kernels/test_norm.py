import pytest
import torch
from torch.testing import assert_close

from vlm.kernels import Heads
from vlm.kernels.reference import ReferenceKernels


@pytest.mark.parametrize("shifted", [False, True])
def test_norm_matches_the_reference(kernels, shifted):
    reference = ReferenceKernels(torch.device("cpu"), torch.float32)
    for rows, width in [(0, 8), (3, 0), (1, 1), (2, 7), (9, 16), (33, 67), (17, 576), (2, 5120)]:
        x, scale, shift = torch.randn(rows, width) * 3 + 5, torch.randn(width), torch.randn(width) if shifted else None
        assert_close(kernels.norm(x, scale, shift, 1e-5), reference.norm(x, scale, shift, 1e-5), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("heads", [Heads(0, 0, 8), Heads(1, 1, 2), Heads(6, 2, 22), Heads(4, 0, 128)], ids=str)
def test_norm_heads_matches_the_reference(kernels, heads):
    for tokens, values in [(0, True), (1, False), (19, True), (19, False)]:
        actual, scales = torch.randn(tokens, sum(heads.widths)) * 3, torch.randn(2, heads.size)
        expected = actual.clone()
        kernels.norm_heads(actual, heads, *scales, 1e-3, values=values)
        ReferenceKernels(torch.device("cpu"), torch.float32).norm_heads(expected, heads, *scales, 1e-3, values=values)
        assert_close(actual, expected, atol=1e-5, rtol=1e-5)
