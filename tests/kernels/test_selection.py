import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import vlm.kernels
from vlm.errors import ConfigError
from vlm.kernels import select_kernels
from vlm.kernels.cpu import available_isas, library
from vlm.kernels.cpu.library import Feature
from vlm.kernels.reference import ReferenceKernels

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _no_override(monkeypatch):
    monkeypatch.delenv("VLM_CPU_ISA", raising=False)


def pretend(monkeypatch, features, amx_works):
    monkeypatch.setattr(library, "_built", lambda: dict.fromkeys(library._ISAS))
    monkeypatch.setattr(library, "_features", lambda _: Feature(sum(Feature[name] for name in features.split())))
    monkeypatch.setattr(library, "_starts", lambda _: amx_works)


def test_the_best_instruction_set_is_the_default():
    assert available_isas(), "the native library was not built"
    assert available_isas()[0] in select_kernels(CPU, torch.bfloat16).describe()


def test_the_environment_chooses_the_instruction_set(isa, monkeypatch):
    monkeypatch.setenv("VLM_CPU_ISA", isa)
    assert f"({isa}," in select_kernels(CPU, torch.float32, "native").describe()


@pytest.mark.parametrize(
    ("features", "best"),
    [
        ("AVX_VNNI", "portable"),
        ("AVX2 AMD", "avx2"),
        ("AVX2 AVX_VNNI", "avx_vnni"),
        ("AVX2 AVX512", "avx512"),
        ("AVX2 AVX512 AVX_VNNI AVX512_VNNI AVX512_BF16", "avx512_vnni"),
        ("AVX2 AVX512 AVX512_VNNI AVX512_BF16 AMD", "avx512_bf16"),
        ("AVX2 AVX512 AVX512_VNNI AVX512_BF16 AMX", "amx"),
        ("NEON_DOT", "neon_dot"),
    ],
)
def test_each_cpu_gets_its_best_instruction_set(features, best, monkeypatch):
    pretend(monkeypatch, features, amx_works=True)
    assert library.choose_isa() == best


def test_amx_that_is_refused_or_wrong_is_passed_over(monkeypatch):
    pretend(monkeypatch, "AVX2 AVX512 AVX512_VNNI AVX512_BF16 AMX", amx_works=False)
    assert library.choose_isa() == "avx512_vnni"


def test_an_unknown_instruction_set_is_named(monkeypatch):
    monkeypatch.setenv("VLM_CPU_ISA", "mmx")
    with pytest.raises(ConfigError, match="VLM_CPU_ISA is 'mmx'"):
        select_kernels(CPU, torch.float32)


def test_the_reference_serves_on_request_and_wrong_choices_are_refused(monkeypatch):
    assert isinstance(select_kernels(CPU, torch.float32, "reference"), ReferenceKernels)
    assert isinstance(select_kernels(torch.device("cuda"), torch.bfloat16, "reference"), ReferenceKernels)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ConfigError, match="Triton"):
        select_kernels(CPU, torch.float32, "triton")
    with pytest.raises(ConfigError, match="cuda"):
        select_kernels(torch.device("cuda"), torch.bfloat16, "native")
    with pytest.raises(ConfigError, match="'fast'"):
        select_kernels(CPU, torch.float32, "fast")


def test_without_a_library_auto_warns_once_and_native_fails(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("VLM_CPU_LIBRARY_DIR", str(tmp_path))
    monkeypatch.setattr(logging.getLogger("vlm"), "propagate", True)
    vlm.kernels._warn_once.cache_clear()
    for _ in range(2):
        assert isinstance(select_kernels(CPU, torch.float32), ReferenceKernels)
    assert caplog.text.count("C++") == 1
    with pytest.raises(ConfigError, match="not built"):
        select_kernels(CPU, torch.float32, "native")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_kernels_run_on_the_threads_of_torch(kernels):
    def threads():
        return {task.name for task in Path("/proc/self/task").iterdir()}

    def threads_started_by_kernels():
        torch.set_num_threads(3)
        before = threads()
        kernels.norm(x, x[0], None, 1e-5)
        started = threads() - before
        torch.ones(1 << 20).sum()
        assert threads() - before == started, "torch should find its pool already started"
        return len(started)

    x = torch.ones(64, 8)
    with ThreadPoolExecutor(1) as fresh_thread:
        assert fresh_thread.submit(threads_started_by_kernels).result() == 2


def test_several_threads_may_call_at_once(kernels):
    weight, inputs = kernels.pack(torch.randn(512, 64)), torch.randn(12, 100, 64)
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(lambda x: kernels.linear(x, weight), inputs))
    assert all(torch.equal(y, kernels.linear(x, weight)) for x, y in zip(inputs, outputs, strict=True))
