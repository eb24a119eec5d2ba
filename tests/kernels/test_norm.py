import pytest
import torch
from torch.testing import assert_close

from vlm.kernels.reference import ReferenceKernels


@pytest.mark.parametrize("shifted", [False, True])
def test_norm_matches_the_reference(kernels, shifted):
    reference = ReferenceKernels(torch.device("cpu"), torch.float32)
    for rows, width in [(0, 8), (3, 0), (1, 1), (2, 7), (9, 16), (33, 67), (17, 576), (2, 5120)]:
        x, scale, shift = torch.randn(rows, width) * 3 + 5, torch.randn(width), torch.randn(width) if shifted else None
        assert_close(kernels.norm(x, scale, shift, 1e-5), reference.norm(x, scale, shift, 1e-5), atol=1e-5, rtol=1e-5)
