import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from vlm.engine.executor.launch import LOOPBACK
from vlm.parallel.group import SharedMemory

GLOO_RANK = """
import sys, torch
from vlm.parallel.group import Group
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", store=torch.distributed.FileStore(sys.argv[2], 3), rank=rank, world_size=3)
torch.manual_seed(0)
for shape in (0,), (1,), (1, 577), (4, 577), (300, 577):
    parts = torch.randn(3, *shape)
    Group(rank, 3).sum(total := parts[rank].clone())
    assert torch.equal(total, parts[0] + parts[1] + parts[2]), shape
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_ranks_without_shared_memory_add_in_rank_order(tmp_path):
    def take_part(rank):
        command = [sys.executable, "-c", GLOO_RANK, str(rank), tmp_path / "store"]
        return subprocess.run(command, env=os.environ | LOOPBACK, timeout=120, check=False).returncode

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(take_part, range(3))) == [0, 0, 0]


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_every_rank_sees_every_array_whoever_is_late(tmp_path, ranks):
    (tmp_path / "memory").touch()
    members = [SharedMemory(tmp_path / "memory", rank, ranks) for rank in range(ranks)]
    rng = np.random.default_rng(ranks)
    lengths = [0, 1, 2**17, 2**17 + 1, 400_000, *rng.integers(1, 999, 60)]
    rounds = [rng.integers(0, 2**20, (ranks, length)).astype(rng.choice(["f4", "i8"])) for length in lengths]
    delays = rng.choice([0, 0, 0, 0.002], (ranks, len(rounds)))

    def take_part(rank):
        seen = [np.empty_like(arrays) for arrays in rounds]
        for arrays, copy, delay in zip(rounds, seen, delays[rank], strict=True):
            for place, pieces in members[rank].exchange(arrays[rank]):
                time.sleep(delay)
                copy[:, place] = pieces
        return seen

    with ThreadPoolExecutor(ranks) as threads:
        for seen in threads.map(take_part, range(ranks)):
            assert all(map(np.array_equal, seen, rounds))
