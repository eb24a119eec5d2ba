"""Triton's kernels run on a GPU where there is one, and under its interpreter elsewhere."""

from dataclasses import replace

import pytest
import torch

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
def _faster_interpreter(monkeypatch):
    """Skip two chores that take over half of the interpreter's time and change no result."""
    if torch.cuda.is_available():
        return
    from triton.runtime import interpreter

    # It tests every integer operation for overflow, but reports one only in debug mode.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))

    # It patches `triton.language` again at every call of a jitted function. Once for each module in a launch is enough.
    launch, patch_language, patched = interpreter.GridExecutor.__call__, interpreter._patch_lang, {}

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
