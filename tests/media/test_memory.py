import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from tests.support.photos import noise
from vlm import RequestError
from vlm.media import images
from vlm.media.cache import TileCache
from vlm.media.geometry import PatchRows
from vlm.media.images import LazyImage
from vlm.media.memory import PixelBudget


def test_a_burst_of_images_is_unpacked_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(images, "_budget", PixelBudget(250))
    unpacked, totals = [], []

    def measure(image):
        unpacked.append(pixels := image.width * image.height)
        time.sleep(0.01)
        totals.append(sum(unpacked))
        unpacked.remove(pixels)
        raise ValueError  # which must give the pixels back too

    with ThreadPoolExecutor(8) as threads:
        jobs = [threads.submit(LazyImage(noise(side, 10), "image").process, measure) for side in (10, 20, 2) * 6]
    assert max(totals) <= 250 and all(isinstance(job.exception(), ValueError) for job in jobs)


def test_a_thousand_images_leave_memory_level():
    cache, geometry = TileCache(200_000), PatchRows(64, 16, Image.Resampling.BICUBIC)
    sources = [Image.new("RGB", (64, 64), seed) for seed in range(1000)]
    tracemalloc.start()
    try:
        for image in sources:
            cache.tiles(LazyImage(image, "image"), geometry)
        assert tracemalloc.get_traced_memory()[0] < 1_000_000  # of 12 MB made
    finally:
        tracemalloc.stop()


def test_an_endless_strip_is_refused():
    with pytest.raises(RequestError, match="no side may exceed"):
        LazyImage(Image.new("1", (70_000, 1)), "image").decode()


def test_a_small_image_does_not_wait_for_the_budget():
    with ThreadPoolExecutor(1) as thread, images._budget.holding(10**9):
        assert thread.submit(LazyImage(noise(16, 16), "image").process, lambda image: image.size).result(10) == (16, 16)


DECODE_ON_THREADS = """
import sys, psutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from vlm.media.images import LazyImage

def decode(_):
    return LazyImage(Path(sys.argv[1]), "image").process(lambda image: image.crop((0, 0, 512, 512)).tobytes())

before = psutil.Process().memory_info().rss
threads = ThreadPoolExecutor(2)
kept = list(threads.map(decode, range(3)))
print(psutil.Process().memory_info().rss - before)
"""


@pytest.mark.slow
def test_memory_returns_after_huge_images(tmp_path):
    Image.new("RGBA", (6000, 5000), (9, 9, 9, 99)).save(path := tmp_path / "huge.png", compress_level=1)
    assert int(subprocess.check_output([sys.executable, "-c", DECODE_ON_THREADS, path])) < 100e6  # of 240 MB for each
