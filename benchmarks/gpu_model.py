"""Pixtral with dummy weights: decode, prefill and the tower against the device's limits, and requests per second."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks import pixtral_12b
from benchmarks.gpu_timing import Limits, dtype_on, wall_seconds
from vlm import LLM, SamplingParams
from vlm.config import EngineConfig
from vlm.kernels import select_kernels
from vlm.kernels.formats import INT4_GROUP
from vlm.kernels.triton.target import Target
from vlm.models import family_of, resolve_model
from vlm.models.dummy import DummyTensors
from vlm.parallel.group import Group
from vlm.parallel.loader import Loader
from vlm.prompt import Tile

# By image size: vLLM 0.7.2's published requests per second on one H100, in bf16 and FP8.
VLLM = {(1680, 2240): (2.6, 3.4), (640, 480): (4.0, 5.4), (480, 360): (4.7, 6.3)}
# In qkv, in the rest of the decoder's layers, and in the head.
BYTES_PER_WEIGHT = {"bf16": (2, 2, 2), "fp8": (1, 1, 2), "int4": (1, 0.5 + 2 / INT4_GROUP, 1)}


@dataclass(frozen=True)
class Load:
    config: dict
    prefill_tokens: int = 8192
    question_tokens: int = 128
    reply_tokens: int = 128
    requests: int = 128
    image_edge: int = 1024  # the longest, after resizing


def _pixels(width: int, height: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def _row(name: str, measured: str, target: str) -> None:
    print(f"| {name} | {measured} | {target} |", flush=True)


def _shares(rate: float, limits: list[Limits], of: str) -> str:
    return ", ".join(f"{rate / getattr(limit, of):.0%} of {limit.source}" for limit in limits)


@torch.inference_mode()
def report_tower(device: torch.device, load: Load, limits: list[Limits]) -> None:
    """With its projector. A request cannot time it apart from the prefill, so it is loaded alone."""
    with tempfile.TemporaryDirectory() as folder:
        model = pixtral_12b.save(Path(folder), fp8=False, config=load.config)
        spec = resolve_model(EngineConfig(model=model, load_format="dummy"))
    loader = Loader(DummyTensors(spec), select_kernels(device, dtype_on(device), "triton"), Group())
    encode, edge = family_of(spec).load_encoder(loader), load.image_edge
    tiles = [Tile.of(edge, edge, _pixels(edge, edge, seed).tobytes()) for seed in range(4)]
    seconds = wall_seconds(lambda: encode(tiles), device)

    vision, out = load.config["vision_config"], load.config["text_config"]["hidden_size"]
    width, patches = vision["hidden_size"], (edge // vision["patch_size"]) ** 2
    layer = width * (4 * width + 3 * vision["intermediate_size"] + 2 * patches)
    ends = 3 * vision["patch_size"] ** 2 * width + (width + out) * out
    rate = 2 * len(tiles) * patches * (vision["num_hidden_layers"] * layer + ends) / seconds
    _row(f"Tower, {len(tiles)}x{patches} patches", f"{seconds * 1e3:.1f} ms; {_shares(rate, limits, 'flops')}", "60%")


def report_engine(device: torch.device, load: Load, limits: list[Limits], form: str) -> None:
    options = {"load_format": "dummy", "device": device.type, "kernels": "triton", "enable_prefix_caching": False}
    options |= {"max_model_len": 2 * load.prefill_tokens, "max_image_edge": load.image_edge}
    options["dtype"] = str(dtype_on(device)).removeprefix("torch.")
    options["quantization"], fp8 = "int4" if form == "int4" else None, form == "fp8"
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        with LLM(pixtral_12b.save(Path(folder), fp8=fp8, config=load.config), speculation=False, **options) as llm:
            _row(f"{_label(form)} start-up", f"{time.perf_counter() - start:.0f} s", "")
            _single_stream(llm, device, load, limits, form)
            for size, published in VLLM.items():
                rate = _requests_per_second(llm, load, size)
                target = "" if form == "int4" else f"over {published[fp8]}"
                _row(f"{_label(form)} at {size[0]}x{size[1]}", f"{rate:.2f} requests/s", target)


def _label(form: str) -> str:
    return "FP8" if form == "fp8" else form


def _params(tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, ignore_eos=True, max_tokens=tokens)


def _single_stream(llm: LLM, device: torch.device, load: Load, limits: list[Limits], form: str) -> None:
    def seconds(prompt: int, reply: int) -> float:
        ids = {"prompt_token_ids": [1000 + index % 256 for index in range(prompt)]}
        return wall_seconds(lambda: llm.generate(ids, _params(reply), use_tqdm=False), device)

    text, tokens = load.config["text_config"], load.prefill_tokens
    layers, width = text["num_hidden_layers"], text["hidden_size"]
    queries, keys = (text[heads] * text["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    weights = layers * width * (2 * queries + 2 * keys + 3 * text["intermediate_size"])

    step = (seconds(8, 1 + load.reply_tokens) - seconds(8, 1)) / load.reply_tokens
    # So short a context adds almost nothing to the bytes read.
    (in_qkv, in_rest, in_head), qkv = BYTES_PER_WEIGHT[form], layers * width * (queries + 2 * keys)
    rate = (in_qkv * qkv + in_rest * (weights - qkv) + in_head * width * text["vocab_size"]) / step
    _row(f"{_label(form)} decode, one stream", f"{1 / step:.1f} tokens/s; {_shares(rate, limits, 'bandwidth')}", "80%")

    # FP8 units have twice the peak, so their operations count half.
    prefill, speed = seconds(tokens, 1), 2 if form == "fp8" and Target.of(device).has_fp8 else 1
    rate = (2 * weights * tokens / speed + 2 * layers * queries * tokens**2) / prefill
    _row(f"{_label(form)} prefill, {tokens} tokens", f"{prefill * 1e3:.0f} ms; {_shares(rate, limits, 'flops')}", "60%")


def _requests_per_second(llm: LLM, load: Load, size: tuple[int, int]) -> float:
    """All at once, resizing included. No two images are equal, so no cache helps."""

    def conversation(seed: int) -> list[dict]:
        image = {"type": "image_pil", "image_pil": Image.fromarray(_pixels(*size, seed))}
        return [{"role": "user", "content": [image, {"type": "text", "text": "?" * load.question_tokens}]}]

    warm_up, *conversations = map(conversation, range(1 + load.requests))
    llm.chat(warm_up, _params(1), use_tqdm=False)
    start = time.perf_counter()
    llm.chat(conversations, _params(load.reply_tokens), use_tqdm=False)
    return load.requests / (time.perf_counter() - start)
