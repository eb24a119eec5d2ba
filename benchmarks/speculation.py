"""Decode speed with speculation on, against off. Two engines take turns, and must give the same replies.

python benchmarks/speculation.py [--quantization int8] [--seconds N]
"""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial
from statistics import median, quantiles

from msgspec.structs import replace

from vlm import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOPICS = ["a lighthouse", "the moon", "bread", "a chess game", "rivers", "an old train", "bees", "a winter market"]

Requests = list[tuple[list[dict], SamplingParams]]


def free_text(streams: int, tokens: int, seed: int) -> Requests:
    """Sampled, since this model's greedy replies soon loop, which would flatter speculation."""
    return [
        (
            [{"role": "user", "content": f"Write a long story about {TOPICS[index % len(TOPICS)]}."}],
            SamplingParams(seed=index, max_tokens=tokens, min_tokens=tokens),
        )
        for index in range(seed * streams, (seed + 1) * streams)
    ]


def predicted(llm: LLM, seed: int) -> Requests:
    """The prediction is the reply, with a tenth of its tokens replaced one by one."""
    [(messages, params)], rng = free_text(1, 120, seed), random.Random(seed)
    tokens = list(llm.chat(messages, params, use_tqdm=False)[0].outputs[0].token_ids)
    for index in rng.sample(range(len(tokens)), len(tokens) // 10):
        tokens[index] = rng.randrange(1000, 40_000)
    return [(messages, replace(params, prediction=tokens))]


def decode(llm: LLM, requests: Requests) -> tuple[float, list[list[int]]]:
    """Tokens per second from the first token on, and the replies."""
    outputs = llm.chat([messages for messages, _ in requests], [params for _, params in requests], use_tqdm=False)
    first = min(output.metrics.first_token_time for output in outputs)
    seconds = max(output.metrics.finished_time for output in outputs) - first
    replies = [output.outputs[0].token_ids for output in outputs]
    return sum(len(reply) - 1 for reply in replies) / seconds, replies


def compare(engines: dict[str, LLM], seconds: float, name: str, make: Callable[[int], Requests]) -> None:
    rates: dict[str, list[float]] = {"on": [], "off": []}
    end, seed = time.monotonic() + seconds, 0
    while time.monotonic() < end or seed < 4:
        requests, replies = make(seed), []
        for kind in sorted(engines, reverse=seed % 2 == 1):
            rate, reply = decode(engines[kind], requests)
            replies.append(reply)
            if seed:  # the first round captures steps
                rates[kind].append(rate)
        if replies[0] != replies[1]:
            raise SystemExit(f"{name}: the replies of round {seed} differ")
        seed += 1
    low, middle, high = quantiles([on / off for on, off in zip(rates["on"], rates["off"], strict=True)], n=4)
    speeds = " | ".join(f"{median(rates[kind]):.0f}" for kind in ("off", "on"))
    print(f"| {name} | {speeds} | {middle:.3f} ({low:.2f} to {high:.2f}) | {seed - 1} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quantization")
    parser.add_argument("--seconds", type=float, default=90, help="for each workload (default: 90)")
    args = parser.parse_args()
    options = {"quantization": args.quantization}
    with LLM(MODEL, **options) as on, LLM(MODEL, speculation=False, **options) as off:
        run = partial(compare, {"on": on, "off": off}, args.seconds)
        print("| Workload | Off, tokens/s | On | Median ratio (quartiles) | Rounds |\n|---|---|---|---|---|")
        run("90% repeats its prediction", partial(predicted, off))
        run("Free text, 1 stream", partial(free_text, 1, 96))
        run("Free text, 16 streams", partial(free_text, 16, 64))


if __name__ == "__main__":
    main()
