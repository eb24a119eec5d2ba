"""A family at a published size, on dummy weights, against this CPU's limits. Linux only.

    python -m benchmarks.families SIZE [decode] [prefill] [tower] [photo]

One untimed pass counts the multiply-adds of products and attention, and the bytes of weights, KV and state that a
decode step must read. The machine's rates are probed before each turn, as in cpu_kernels.py, and a share is the median
over the turns. The photo is a 4032x3024 JPEG at default flags, run once; with Qwen's towers it takes many minutes.
"""

import argparse
import inspect
import io
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.cpu_kernels import Case, Rates, rate_probe
from benchmarks.footprint import field
from benchmarks.published_sizes import SIZES
from vlm import LLM, SamplingParams
from vlm.cli.values import positive
from vlm.config import EngineConfig
from vlm.kernels import Weight, select_kernels
from vlm.media.geometry import ImageGeometry
from vlm.models import family_of, image_geometry, resolve_model
from vlm.models.dummy import DummyTensors
from vlm.parallel.group import Group
from vlm.parallel.loader import Loader

PARTS = ("decode", "prefill", "tower", "photo")
PREFILL_TOKENS, DECODE_CONTEXT, DECODE_TOKENS = 512, 128, 32
TOWER_IMAGE, PHOTO = (896, 672), (4032, 3024)


@dataclass
class Work:
    """What the kernels are asked for. Each method takes the arguments of the kernel of its name."""

    multiply_adds: int = 0
    integer_multiply_adds: int = 0
    step_bytes: int = 0  # that one more token would have to read

    def linear(self, x, weight: Weight, **_) -> None:
        count = len(x) * weight.in_features * weight.out_features * (1 + weight.gated)
        self.multiply_adds += count
        self.integer_multiply_adds += count * (weight.format == "int8")
        self.step_bytes += weight.nbytes

    def experts(self, x, experts, chosen: int, **_) -> None:
        for weight in (experts.up[0], experts.down[0]) * chosen:
            self.linear(x, weight)

    def packed_attention(self, heads, lengths, **_) -> None:
        self.multiply_adds += 2 * heads.widths[0] * sum(length**2 for length in lengths)

    def paged_attention(self, qkv, heads, cache, batch, window, **_) -> None:
        [context] = batch.context_lengths.tolist()
        seen = np.minimum(np.arange(context - len(qkv), context) + 1, window or context)
        self.multiply_adds += 2 * heads.widths[0] * int(seen.sum())
        self.step_bytes += 2 * heads.widths[1] * int(seen[-1]) * cache.keys.itemsize

    def delta_rule(self, x, rule, **_) -> None:
        heads = rule.heads
        self.multiply_adds += 3 * len(x) * heads.value * heads.key_size * heads.value_size
        self.step_bytes += 4 * heads.state_size


@contextmanager
def counting() -> Iterator[Work]:
    work, backend = Work(), type(select_kernels(torch.device("cpu"), torch.bfloat16, "native"))

    def counted(name: str) -> Callable:
        kernel = getattr(backend, name)

        def call(*arguments, **options):
            given = inspect.signature(kernel).bind(*arguments, **options).arguments
            getattr(work, name)(**{key: value for key, value in given.items() if key != "self"})
            return kernel(*arguments, **options)

        return call

    with ExitStack() as stack:
        for name in ("linear", "experts", "packed_attention", "paged_attention", "delta_rule"):
            stack.enter_context(mock.patch.object(backend, name, counted(name)))
        yield work


def report(case: Case, run: Callable[[], float], probe: Callable[[], Rates], turns: int) -> None:
    """`run` returns its seconds."""
    timed = [(probe(), run()) for _ in range(turns)]
    seconds = median(seconds for _, seconds in timed)
    shares = [rates.least_time(case) / seconds for rates, seconds in timed]
    speed = (
        f"{case.bytes / seconds / 1e9:.1f} GB/s" if case.bytes else f"{case.multiply_adds / seconds / 5e8:.0f} GFLOP/s"
    )
    limit = "memory bandwidth" if case.bytes else "peak"
    spread = f"{median(shares):.0%} ({min(shares):.0%}-{max(shares):.0%})"
    print(f"{case.name}: {seconds * 1e3:,.1f} ms, {speed}, {spread} of {limit}", flush=True)


def arithmetic(name: str, work: Work) -> Case:
    return Case(name, work.multiply_adds, 0, None, work.integer_multiply_adds)


def decoder(options: dict, parts: list[str], probe: Callable[[], Rates], turns: int) -> None:
    alone = {"enable_prefix_caching": False, "speculation": False, "max_model_len": 2 * PREFILL_TOKENS}
    with LLM(**options, **alone, max_num_batched_tokens=PREFILL_TOKENS) as llm:
        ids = np.random.default_rng(0).integers(0, 256, PREFILL_TOKENS).tolist()

        def generate(length: int, tokens: int = 1):
            params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
            return llm.generate({"prompt_token_ids": ids[:length]}, params, use_tqdm=False)[0].metrics

        def step() -> float:
            times = generate(DECODE_CONTEXT - DECODE_TOKENS // 2, DECODE_TOKENS + 1)
            return (times.finished_time - times.first_token_time) / DECODE_TOKENS

        if "decode" in parts:
            with counting() as work:
                generate(DECODE_CONTEXT)
            report(Case(f"Decode, a token after {DECODE_CONTEXT}", 0, work.step_bytes, None), step, probe, turns)
        if "prefill" in parts:
            with counting() as work:
                generate(PREFILL_TOKENS)
            case = arithmetic(f"Prefill, {PREFILL_TOKENS} tokens", work)
            report(case, lambda: seconds_of(lambda: generate(PREFILL_TOKENS)), probe, turns)


@torch.inference_mode()
def tower(config: EngineConfig, probe: Callable[[], Rates], turns: int) -> None:
    spec, kernels = resolve_model(config), select_kernels(torch.device("cpu"), torch.bfloat16, "native")
    family, loader = family_of(spec), Loader(DummyTensors(spec), kernels, Group(), rounding=spec.rounding)
    encode, tiles = family.load_encoder(loader.unquantized("fp8")), family.geometry(None).cut(picture(TOWER_IMAGE))
    with counting() as work:
        encode(tiles)
    case = arithmetic(f"Tower, {sum(map(family.tower.patches, tiles))} patches", work)
    report(case, lambda: seconds_of(lambda: encode(tiles)), probe, turns)


def photo(options: dict, placeholder: str) -> None:
    picture(PHOTO).save(file := io.BytesIO(), "JPEG")
    process, prompt = Path(f"/proc/{os.getpid()}"), {"prompt": f"{placeholder}Describe it."}
    with LLM(**options) as llm:
        loaded = field(process / "status", "VmRSS")
        (process / "clear_refs").write_text("5")  # resets this process's peak
        start = time.perf_counter()
        prompt["multi_modal_data"] = {"image": file.getvalue()}
        [output] = llm.generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False)
        seconds, peak = time.perf_counter() - start, field(process / "status", "VmHWM")
    print(
        f"Photo, {len(output.prompt_token_ids):,} tokens: first token in {seconds:.0f} s; "
        f"peak RSS {peak * 1024 / 1e9:.1f} GB, of which {loaded * 1024 / 1e9:.1f} GB before it"
    )


def seconds_of(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def picture(size: tuple[int, int]) -> Image.Image:
    cells = np.random.default_rng(0).integers(0, 256, (size[1] // 8, size[0] // 8, 3), np.uint8)
    return Image.fromarray(cells).resize(size, Image.Resampling.BICUBIC)


def save_tokenizer(folder: Path, geometry: ImageGeometry | None, size: tuple[int, int]) -> None:
    """A token for each byte, and the control tokens of an image of this size."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if geometry:
        around = "".join(each if isinstance(each, str) else each.token or "" for each in geometry.layout(*size))
        tokenizer.add_special_tokens([geometry.placeholder, *re.findall(r"<.*?>|\[.*?\]", around)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("size", choices=SIZES, metavar="SIZE", help=", ".join(SIZES))
    parser.add_argument("parts", nargs="*", metavar="PART", help="all four by default")
    parser.add_argument("--layers", type=positive, help="cut the decoder short, for a model that does not fit")
    parser.add_argument("--quantization", choices=["int8", "fp8"])
    parser.add_argument("--turns", type=positive, default=5, help="for each timed part (default: 5)")
    args = parser.parse_args()
    if unknown := set(parts := args.parts or list(PARTS)) - set(PARTS):
        parser.error(f"{min(unknown)} is not one of {', '.join(PARTS)}")

    with tempfile.TemporaryDirectory() as folder:
        model = SIZES[args.size].save(Path(folder), args.layers)
        options = {"model": model, "load_format": "dummy", "device": "cpu", "quantization": args.quantization}
        config, probe = EngineConfig(**options), rate_probe()
        geometry = image_geometry(resolve_model(config), None)
        save_tokenizer(Path(folder), geometry, PHOTO)
        if "decode" in parts or "prefill" in parts:
            decoder(options, parts, probe, args.turns)
        if geometry and "tower" in parts:
            tower(config, probe, args.turns)
        del probe  # it holds memory
        if geometry and "photo" in parts:
            photo(options, geometry.placeholder)


if __name__ == "__main__":
    main()
