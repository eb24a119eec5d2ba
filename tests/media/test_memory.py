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
from vlm.media.images import LazyImage, PixelBudget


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
