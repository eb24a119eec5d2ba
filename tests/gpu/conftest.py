"""Triton's kernels run on a GPU where there is one, and under its interpreter elsewhere."""

import pytest
import torch

pytest.importorskip("triton")


@pytest.fixture
def device():
    torch.manual_seed(0)
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
