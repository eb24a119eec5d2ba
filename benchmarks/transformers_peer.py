"""SmolVLM-256M through vlm's SDK beside transformers' `generate`, on the CPU, in one run.

    python benchmarks/transformers_peer.py [--repeat 3] [--max-tokens 64]

Both sides start from the same messages and JPEG bytes, so preprocessing is timed on both. transformers keeps nothing
between calls to `generate`, so it answers a follow-up by reading the whole chat again.
"""

import argparse
import io
import os
import platform
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
import transformers
from PIL import Image

from vlm import LLM, SamplingParams
from vlm.bench.inputs import Pictures, unique_text
from vlm.cli.values import positive

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
LONGEST_EDGE = 1024
BATCH = 16
PHOTOS = 8

Chat = list[dict[str, Any]]


class Run(NamedTuple):
    prompt_lengths: list[int]
    seconds: float
    decode_seconds: float  # from the first token to the last


Generate = Callable[[list[Chat], int], Run]
"""Answers each chat with exactly so many greedy tokens."""
Figure = Callable[[Run], float]


class Ours:
    def __init__(self, llm: LLM) -> None:
        self.llm = llm

    def generate(self, chats: list[Chat], tokens: int) -> Run:
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        start = time.perf_counter()
        outputs = self.llm.chat(chats, params, use_tqdm=False)
        seconds = time.perf_counter() - start
        assert all(len(output.outputs[0].token_ids) == tokens for output in outputs)
        decode_seconds = outputs[0].metrics.finished_time - outputs[0].metrics.first_token_time
        return Run([len(output.prompt_token_ids) for output in outputs], seconds, decode_seconds)


class TokenClock(transformers.generation.BaseStreamer):
    """Notes when `generate` has the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Transformers:
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.processor = transformers.AutoProcessor.from_pretrained(MODEL, size={"longest_edge": LONGEST_EDGE})
        self.processor.tokenizer.padding_side = "left"
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype)

    def generate(self, chats: list[Chat], tokens: int) -> Run:
        start, clock = time.perf_counter(), TokenClock()
        texts = [self.processor.apply_chat_template(chat, add_generation_prompt=True) for chat in chats]
        parts = [part for chat in chats for message in chat for part in message["content"]]
        images = [Image.open(io.BytesIO(part["image"])) for part in parts if part["type"] == "image"]
        inputs = self.processor(text=texts, images=images or None, padding=True, return_tensors="pt")
        with torch.inference_mode():
            self.model.generate(**inputs, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens, streamer=clock)
        _, *token_times = clock.times
        assert len(token_times) == tokens
        prompt_lengths = inputs["attention_mask"].sum(dim=1).tolist()
        return Run(prompt_lengths, token_times[-1] - start, token_times[-1] - token_times[0])

    def decode_step(self, batch: int) -> None:
        self.model(input_ids=torch.full((batch, 1), 100))

    def tower_layer(self) -> None:
        tower = self.model.model.vision_model
        tower.encoder.layers[0](torch.randn(1, 1024, tower.config.hidden_size, dtype=self.model.dtype), None)


def fastest(peers: list[Transformers], probe: Callable[[Transformers], None]) -> Transformers:
    """Choose by a small piece of the work: without hardware support, a whole image in bfloat16 takes minutes."""

    @torch.inference_mode()
    def best_seconds(peer: Transformers) -> float:
        times: list[float] = []
        while len(times) < 2 or (len(times) < 8 and sum(times) < 1):
            start = time.perf_counter()
            probe(peer)
            times.append(time.perf_counter() - start)
        return min(times)

    return min(peers, key=best_seconds)


def turn(role: str, text: str, *images: bytes) -> dict[str, Any]:
    parts = [{"type": "image", "image": image} for image in images]
    return {"role": role, "content": [*parts, {"type": "text", "text": text}]}


def stories(count: int) -> list[Chat]:
    return [[turn("user", unique_text("Write a long story about a lighthouse keeper."))] for _ in range(count)]


def race(sides: dict[str, Generate], chats: list[Chat], tokens: int) -> dict[str, Run]:
    runs = {name: generate(chats, tokens) for name, generate in sides.items()}
    if runs["vlm"].prompt_lengths != runs["transformers"].prompt_lengths:
        sys.exit(f"the two sides saw prompts of different lengths: {runs}")
    return runs


class Row(NamedTuple):
    title: str
    unit: str
    peer_dtype: str


def measure(ours: Ours, peers: list[Transformers], repeat: int, tokens: int) -> dict[Row, dict[str, list[float]]]:
    single = fastest(peers, partial(Transformers.decode_step, batch=1))
    batched = fastest(peers, partial(Transformers.decode_step, batch=BATCH))
    visual = fastest(peers, Transformers.tower_layer)
    pictures = Pictures((1024, 512))
    results: dict[Row, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def record(title: str, unit: str, peer: Transformers, chats: list[Chat], count: int, figure: Figure) -> None:
        sides = [("vlm", ours.generate), ("transformers", peer.generate)]
        row = results[Row(title, unit, peer.dtype)]
        # Each side goes first in every other round.
        for side, run in race(dict(reversed(sides) if len(row["vlm"]) % 2 else sides), chats, count).items():
            row[side].append(figure(run))

    for peer in {single, batched, visual}:
        race({"vlm": ours.generate, "transformers": peer.generate}, stories(1), 2)
    for number in range(repeat):
        print(f"round {number + 1} of {repeat}", file=sys.stderr)
        record("One stream, decode", "tokens/s", single, stories(1), 1 + tokens, lambda r: tokens / r.decode_seconds)
        title = f"{BATCH} concurrent text requests"
        record(title, "tokens/s", batched, stories(BATCH), tokens, lambda r: BATCH * tokens / r.seconds)
        picture = pictures.jpeg()
        chat = [turn("user", "What is in this picture?", picture)]
        record("New image, first token", "s", visual, [chat], 1, lambda r: r.seconds)
        chat += [turn("assistant", "Patches of colour."), turn("user", "Which one is brightest?")]
        record("Follow-up on that image, first token", "s", visual, [chat], 1, lambda r: r.seconds)
        chat = [turn("system", unique_text("Be brief.")), turn("user", "Describe this picture.", picture)]
        record("That image after different text, first token", "s", visual, [chat], 1, lambda r: r.seconds)
    # Once, as it is longer than all the other rows together.
    chats = [[turn("user", unique_text("Describe this picture."), pictures.jpeg())] for _ in range(PHOTOS)]
    record(f"{PHOTOS} concurrent new images", "requests/s", visual, chats, tokens, lambda r: PHOTOS / r.seconds)
    return results


def print_table(results: dict[Row, dict[str, list[float]]]) -> None:
    print("| Workload | vlm | transformers | its dtype | vlm's speed-up |\n|---|---|---|---|---|")
    for row, sides in results.items():
        ours, theirs = sides["vlm"], sides["transformers"]
        cells = [f"{median(values):.3g} {row.unit} ({min(values):.3g}-{max(values):.3g})" for values in (ours, theirs)]
        ratio = median(theirs) / median(ours) if row.unit == "s" else median(ours) / median(theirs)
        print(f"| {row.title} | {cells[0]} | {cells[1]} | {row.peer_dtype} | {ratio:.2f}x |")


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return match[1] if match else platform.processor() or platform.machine()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeat", type=positive, default=3, help="rounds (default: 3)")
    parser.add_argument("--max-tokens", type=positive, default=64, help="tokens in each text reply (default: 64)")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with LLM(MODEL, device="cpu", max_image_edge=LONGEST_EDGE, speculation=False) as llm:
        peers = [Transformers("float32"), Transformers("bfloat16")]
        results = measure(Ours(llm), peers, args.repeat, args.max_tokens)
    print(f"{cpu_name()}, {torch.get_num_threads()} threads of {os.cpu_count()} CPUs.", end=" ")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}.", end=" ")
    print(f"Median and range of {args.repeat} rounds, {args.max_tokens} tokens in each text reply.\n")
    print_table(results)


if __name__ == "__main__":
    main()
