import os
import subprocess
from pathlib import Path

import pytest

from tests.support.server import VLM
from vlm import LLM, SamplingParams
from vlm.engine.host import usable_cores


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "350000 100000"}, 3),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "3200000 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_threads_follow_the_affinity_mask_and_the_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores


@pytest.mark.slow
@pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
@pytest.mark.parametrize(("cores", "ranks", "threads"), [(2, 1, "2 threads"), (1, 1, "1 thread)"), (2, 2, "1 thread)")])
def test_local_ranks_divide_the_allowed_cores(tiny_llama, cores, ranks, threads):
    allowed = sorted(os.sched_getaffinity(0))[-cores:]
    command = [
        "taskset",
        "-c",
        ",".join(map(str, allowed)),
        *VLM,
        "chat",
        tiny_llama,
        "Hi",
        "--max-tokens=1",
        f"-tp={ranks}",
    ]
    inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    assert threads in subprocess.run(command, env=inherited, capture_output=True, text=True).stderr


def test_the_kv_pool_costs_memory_only_when_used(tiny_llama):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    with LLM(tiny_llama, device="cpu"):
        before = resident()
        with LLM(tiny_llama, device="cpu", kv_cache_memory_bytes=2**30) as llm:
            llm.generate("Hi", SamplingParams(max_tokens=20))
            assert resident() - before < 2**27
