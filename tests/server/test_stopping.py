"""Stopping a server that has much work queued."""

import base64
import io
import os
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import httpx
import pytest
from PIL import Image

from tests.support.server import running_server

pytestmark = pytest.mark.slow

REQUESTS = 100  # decoding all their images takes much longer than the exit may
# Decoding sleeps, so that it takes as long on any machine and leaves the cores to the server's other threads.
SLOW_DECODING = """
import time
from PIL.PngImagePlugin import PngImageFile
prepare = PngImageFile.load_prepare
PngImageFile.load_prepare = lambda image: time.sleep(3) or prepare(image)
"""


def test_sigterm_does_not_wait_for_the_images_that_are_left_to_decode(tiny_pixtral, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SLOW_DECODING)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    Image.new("RGB", (2400, 1800)).save(file := io.BytesIO(), "PNG")

    def ask(index):
        data = base64.b64encode(file.getvalue() + bytes([index])).decode()  # so that none is found in the cache
        content = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
        return http.post(f"{server.url}/v1/chat/completions", json=body).status_code

    with (
        ThreadPoolExecutor(REQUESTS) as threads,
        httpx.Client(timeout=120) as http,
        running_server(tiny_pixtral, "--shutdown-timeout", "0") as server,
    ):
        asked = [threads.submit(ask, index) for index in range(REQUESTS)]
        wait(asked, return_when=FIRST_COMPLETED)
        server.process.terminate()
        assert server.process.wait(10) == 0
        assert {each.result() for each in asked} == {200, 503}
        assert "Traceback" not in server.log()
