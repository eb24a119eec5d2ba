"""Triton's kernels run on a GPU where there is one, and under its interpreter elsewhere."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
pytest.importorskip("triton")


@pytest.fixture
def device():
    torch.manual_seed(0)
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
