"""A model with dummy weights: one stream, prefill and requests per second, and for Pixtral the device's limits."""

import json
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
import torch
from PIL import Image

from benchmarks import dummy_models
from benchmarks.dummy_models import PIXTRAL, Scale
from benchmarks.gpu_timing import Limits, dtype_on, wall_seconds
from vlm import LLM, RequestOutput, SamplingParams
from vlm.config import EngineConfig
from vlm.kernels import select_kernels
from vlm.kernels.formats import INT4_GROUP
from vlm.kernels.triton.target import Target
from vlm.models import family_of, resolve_model
from vlm.models.dummy import DummyTensors
from vlm.parallel.group import Group
from vlm.parallel.loader import Loader
from vlm.prompt import Tile

# By image size: the most requests per second that arithmetic allows Pixtral-12B in bf16 on one H100. Not measured.
ESTIMATED = {(1680, 2240): 6.4, (640, 480): 15, (480, 360): 23}
# Pixtral's, in qkv, in the rest of the decoder's layers, and in the head. AWQ has a scale and a zero for each 128.
BYTES_PER_WEIGHT = {
    "bf16": (2, 2, 2),
    "fp8": (1, 1, 2),
    "int4": (1, 0.5 + 2 / INT4_GROUP, 1),
    "awq": (0.5 + 2.5 / 128, 0.5 + 2.5 / 128, 2),
    "nvfp4": (0.5 + 1 / 16, 0.5 + 1 / 16, 2),
}
_HEADER = "\n| Figure | Measured | Target on one H100 |\n|---|---|---|"


@dataclass(frozen=True)
class Load:
    scale: Scale = "whole"
    prefill_tokens: int = 8192
    question_tokens: int = 128
    reply_tokens: int = 128
    requests: int = 256
    image_sizes: tuple[tuple[int, int], ...] = tuple(ESTIMATED)
    image_edge: int | None = None  # the longest, after resizing; by default the model's own


class _Rates:
    """A model's rates in one form, stored as they come, beside those that this device gave earlier in bf16."""

    def __init__(self, folder: Path | None, device: torch.device, name: str, form: str) -> None:
        self._file, self._rates = folder and folder / f"{name}-{form}.json", {}
        self._device, self._wide = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu", {}
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            if form != "bf16" and (wide := folder / f"{name}-bf16.json").exists():
                self._wide = json.loads(wide.read_text()).get(self._device, {})

    def add(self, figure: str, rate: float) -> str:
        """Returns what to say after the rate."""
        self._rates[figure] = rate
        if self._file:
            self._file.write_text(json.dumps({self._device: self._rates}, indent=1))
        return f"; {rate / self._wide[figure]:.2f}x bf16" if figure in self._wide else ""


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
        spec = resolve_model(EngineConfig(**dummy_models.save(Path(folder), PIXTRAL, "bf16", load.scale)))
    config = dummy_models.sized(PIXTRAL, load.scale).config
    loader = Loader(DummyTensors(spec), select_kernels(device, dtype_on(device), "triton"), Group())
    encode, edge = family_of(spec).load_encoder(loader), load.image_edge or config["vision_config"]["image_size"]
    tiles = [Tile.of(edge, edge, _pixels(edge, edge, seed).tobytes()) for seed in range(4)]
    seconds = wall_seconds(lambda: encode(tiles), device)

    vision, out = config["vision_config"], config["text_config"]["hidden_size"]
    width, patches = vision["hidden_size"], (edge // vision["patch_size"]) ** 2
    layer = width * (4 * width + 3 * vision["intermediate_size"] + 2 * patches)
    ends = 3 * vision["patch_size"] ** 2 * width + (width + out) * out
    rate = 2 * len(tiles) * patches * (vision["num_hidden_layers"] * layer + ends) / seconds
    print(_HEADER)
    _row(f"Tower, {len(tiles)}x{patches} patches", f"{seconds * 1e3:.1f} ms; {_shares(rate, limits, 'flops')}", "60%")


def report_engine(
    device: torch.device, load: Load, limits: list[Limits], name: str, form: str, out: Path | None
) -> None:
    options = {"device": device.type, "kernels": "triton", "enable_prefix_caching": False, "speculation": False}
    options |= {"max_model_len": max(2 * load.prefill_tokens, 128), "max_image_edge": load.image_edge}
    print(f"{name} in {form}. {load.requests} requests at once, each an image and {load.question_tokens} tokens in,")
    print(f"and {load.reply_tokens} tokens out.\n{_HEADER}")
    rates = _Rates(out, device, name, form)
    with tempfile.TemporaryDirectory() as folder:
        options |= dummy_models.save(Path(folder), name, form, load.scale)
        start = time.perf_counter()
        with LLM(**options) as llm:
            _row("Start-up", f"{time.perf_counter() - start:.0f} s", "")
            step, prefill = _single_stream(llm, device, load)
            decoding = f"{1 / step:.1f} tokens/s{rates.add('decode', 1 / step)}"
            reading = f"{prefill * 1e3:.0f} ms{rates.add('prefill', load.prefill_tokens / prefill)}"
            if is_pixtral := name == PIXTRAL:
                step_bytes, prefill_flops = _pixtral_work(device, load, form)
                decoding += f"; bandwidth {_shares(step_bytes / step, limits, 'bandwidth')}"
                reading += f"; arithmetic {_shares(prefill_flops / prefill, limits, 'flops')}"
            _row("Decode, one stream", decoding, "85%" * is_pixtral)
            _row(f"Prefill, {load.prefill_tokens} tokens", reading, "60%" * is_pixtral)
            for size in load.image_sizes:
                figure, (rate, tokens) = f"{size[0]}x{size[1]}", _requests_per_second(llm, load, size)
                targets = {"bf16": f"{0.8 * ESTIMATED[size]:.1f}, 80% of an estimated limit", "fp8": "1.5x bf16"}
                measured = f"{rate:.2f} requests/s{rates.add(figure, rate)}"
                _row(f"{figure}, {tokens} tokens in", measured, targets.get(form, "") * is_pixtral)


def _params(tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, ignore_eos=True, max_tokens=tokens)


def _single_stream(llm: LLM, device: torch.device, load: Load) -> tuple[float, float]:
    """The seconds of a decode step, and of the long prompt."""

    def answer(prompt: int, reply: int) -> RequestOutput:
        ids = {"prompt_token_ids": [1000 + index % 256 for index in range(prompt)]}
        return llm.generate(ids, _params(reply), use_tqdm=False)[0]

    def step() -> float:
        times = answer(8, 1 + load.reply_tokens).metrics
        return (times.finished_time - times.first_token_time) / load.reply_tokens

    steps = [step() for _ in range(5 if device.type == "cuda" else 1)]
    return median(steps), wall_seconds(lambda: answer(load.prefill_tokens, 1), device)


def _pixtral_work(device: torch.device, load: Load, form: str) -> tuple[float, float]:
    """The bytes that a decode step must read, and the long prompt's operations."""
    text, tokens = dummy_models.sized(PIXTRAL, load.scale).config["text_config"], load.prefill_tokens
    layers, width = text["num_hidden_layers"], text["hidden_size"]
    queries, keys = (text[heads] * text["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    weights = layers * width * (2 * queries + 2 * keys + 3 * text["intermediate_size"])
    # So short a context adds almost nothing to the bytes read.
    (in_qkv, in_rest, in_head), qkv = BYTES_PER_WEIGHT[form], layers * width * (queries + 2 * keys)
    step_bytes = in_qkv * qkv + in_rest * (weights - qkv) + in_head * width * text["vocab_size"]
    # FP8 units have twice the peak, so their operations count half.
    speed = 2 if form == "fp8" and Target.of(device).has_fp8 else 1
    return step_bytes, 2 * weights * tokens / speed + 2 * layers * queries * tokens**2


def _requests_per_second(llm: LLM, load: Load, size: tuple[int, int]) -> tuple[float, int]:
    """All at once, resizing included. No two images are equal, so no cache helps. Also returns a prompt's tokens."""

    def conversation(seed: int) -> list[dict]:
        image = {"type": "image_pil", "image_pil": Image.fromarray(_pixels(*size, seed))}
        return [{"role": "user", "content": [image, {"type": "text", "text": "?" * load.question_tokens}]}]

    warm_up, *conversations = map(conversation, range(1 + load.requests))
    [first] = llm.chat(warm_up, _params(1), use_tqdm=False)
    start = time.perf_counter()
    llm.chat(conversations, _params(load.reply_tokens), use_tqdm=False)
    return load.requests / (time.perf_counter() - start), len(first.prompt_token_ids)
