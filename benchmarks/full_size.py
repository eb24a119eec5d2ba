"""Pixtral-12B with dummy weights. Linux only.

    python benchmarks/full_size.py [server] [tower] [int4]

server  FP8 at TP 4
tower   the tower alone, on full-size images
int4    `--quantization int4` on one rank: peak memory over loading and an image chat, then decode against bandwidth
"""

import base64
import io
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import openai
import pixtral_12b
import torch
from bandwidth import print_share, weight_bytes
from footprint import field, print_peaks, serving
from PIL import Image

from vlm.bench import WORKLOADS, Load, Pictures, Server, run_round
from vlm.config import EngineConfig
from vlm.kernels import select_kernels
from vlm.models import family_of, resolve_model
from vlm.models.dummy import DummyTensors
from vlm.parallel.group import Group
from vlm.parallel.loader import Loader
from vlm.prompt import Tile

FLAGS = "--max-num-seqs 30 --max-model-len 30000 --limit-mm-per-prompt image=5 --tensor-parallel-size 4"
INT4_FLAGS = "--quantization int4 --max-model-len 4096"
REPLY_TOKENS = 16


def pixels(edge: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(0, 256, (edge, edge, 3), np.uint8)


def image_part(seed: int) -> dict:
    file = io.BytesIO()
    Image.fromarray(pixels(64, seed)).save(file, "PNG")
    return {"type": "image_url", "image_url": {"url": f"data:;base64,{base64.b64encode(file.getvalue()).decode()}"}}


def server(folder: str) -> None:
    start = time.perf_counter()
    with serving(folder, *FLAGS.split(), "--load-format", "dummy", "--no-speculation") as (pid, url):
        print(f"Ready in {time.perf_counter() - start:.0f} s")
        start, times = time.perf_counter(), []
        for chunk in openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions.create(
            model=folder,
            messages=[{"role": "user", "content": [*map(image_part, range(5)), {"type": "text", "text": "Compare."}]}],
            max_tokens=REPLY_TOKENS,
            stream=True,
            stream_options={"include_usage": True},
            logprobs=True,
            extra_body={"ignore_eos": True},
        ):
            if chunk.choices and chunk.choices[0].logprobs:
                times.append(time.perf_counter())
        print(f"Five 64x64 images, {chunk.usage.prompt_tokens} prompt tokens: first token in {times[0] - start:.1f} s")
        print(f"Decode: {(chunk.usage.completion_tokens - 1) / (times[-1] - times[0]):.2f} tokens/s")
        print_peaks(pid, "after the request")


def int4(folder: str) -> None:
    sizes = weight_bytes(EngineConfig(model=folder, load_format="dummy", quantization="int4"))
    start = time.perf_counter()
    with serving(folder, *INT4_FLAGS.split(), "--load-format", "dummy", "--no-speculation") as (pid, url):
        print(f"Ready in {time.perf_counter() - start:.0f} s, with {sizes.held / 1e6:.0f} MB of weights")
        print_peaks(pid, "once ready")
        client = Server.connect(url)
        chat = run_round(client, WORKLOADS["new-image"], Load(REPLY_TOKENS, Pictures((1024, 512))))
        print(
            f"A 1024x512 photo, {chat.prompt_tokens} prompt tokens: first token in {chat.time_to_first_token_s:.0f} s"
        )
        print_peaks(pid, "after the chat")
        print_share(client, sizes.step, tokens=8, rounds=5)


@torch.inference_mode()
def tower(folder: str) -> None:
    spec = resolve_model(EngineConfig(model=folder, load_format="dummy"))
    loader = Loader(DummyTensors(spec), select_kernels(torch.device("cpu"), torch.bfloat16), Group())
    encode, status = family_of(spec).load_encoder(loader), Path(f"/proc/{os.getpid()}/status")
    loaded = field(status, "VmRSS")
    for count in (1, 5):
        Path(f"/proc/{os.getpid()}/clear_refs").write_text("5")  # resets this process's peak
        start = time.perf_counter()
        rows = sum(map(len, encode([Tile.of(1024, 1024, pixels(1024, seed).tobytes()) for seed in range(count)])))
        grown = (field(status, "VmHWM") - loaded) * 1024 / 1e6
        print(
            f"Tower, {rows} patches in one pass: {time.perf_counter() - start:.0f} s, {grown:.0f} MB above the weights"
        )


if __name__ == "__main__":
    parts = {"server": server, "tower": tower, "int4": int4}
    with tempfile.TemporaryDirectory() as temporary:
        for part in sys.argv[1:] or parts:
            parts[part](pixtral_12b.save(Path(temporary), fp8=part != "int4"))
