import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from vlm.parallel.group import SharedMemory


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
