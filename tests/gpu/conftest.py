"""Triton's kernels run on a GPU where there is one, and under its interpreter elsewhere."""

import pytest
import torch

from benchmarks.interpreter import patch_interpreter

pytest.importorskip("triton")


@pytest.fixture
def device():
    torch.manual_seed(0)
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def _no_fallback(monkeypatch):
    """An engine would otherwise replace a faulty kernel, and pass."""
    monkeypatch.setenv("VLM_KERNEL_FALLBACK", "0")


@pytest.fixture(autouse=True)
def _patched_interpreter(monkeypatch):
    if not torch.cuda.is_available():
        patch_interpreter(monkeypatch.setattr)
