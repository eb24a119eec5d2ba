import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from vlm.media.images import LazyImage


@pytest.fixture
def held_decoding(llm, monkeypatch):
    """Holds the first image that `llm` decodes. `finish` lets it go, and counts the images that are decoded in all."""
    entered, release, decoded, decode = threading.Event(), threading.Event(), [], LazyImage.decode

    def held_decode(image):
        decoded.append(image)
        entered.set()
        assert release.wait(60)
        return decode(image)

    def finish():
        release.set()
        threads.shutdown()
        return len(decoded)

    monkeypatch.setattr(LazyImage, "decode", held_decode)
    monkeypatch.setattr(llm._frontend.threads, "images", threads := ThreadPoolExecutor(1))
    yield SimpleNamespace(entered=entered, finish=finish)
    finish()
