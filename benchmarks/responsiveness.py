"""How decoding slows with context, and how long a stream stalls while a large image is encoded.

python benchmarks/responsiveness.py [--quantization int8]
"""

import argparse
import asyncio
import random
import time
from itertools import pairwise
from statistics import median

from vlm import AsyncLLM, SamplingParams
from vlm.bench import Pictures

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CONTEXTS = (500, 1000, 2000, 4000, 8000)


def exactly(tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)


async def by_context(llm: AsyncLLM) -> None:
    # Each prompt extends the last, so the prefix cache saves most of the prefill.
    tokens = random.Random(0).choices(range(100, 49_000), k=max(CONTEXTS))
    print("| Context, tokens | ms per token |\n|---|---|")
    for length in CONTEXTS:
        reply = llm.generate({"prompt_token_ids": tokens[: length - 64]}, exactly(128))
        times = [time.perf_counter() async for _ in reply.deltas()]
        print(f"| {length} | {median(later - earlier for earlier, later in pairwise(times)) * 1000:.1f} |")


async def beside_a_large_image(llm: AsyncLLM) -> None:
    content = [{"type": "image", "image": Pictures((2048, 2048)).jpeg()}, {"type": "text", "text": "Describe it."}]
    times: list[float] = []

    async def stream() -> None:
        async for _ in llm.generate("Once upon a time", exactly(2000)).deltas():
            times.append(time.perf_counter())

    streaming = asyncio.create_task(stream())
    while len(times) < 10:
        await asyncio.sleep(0.01)
    start = time.perf_counter()
    await llm.chat([{"role": "user", "content": content}], exactly(1))
    seconds = time.perf_counter() - start
    streaming.cancel()
    stall = max(later - earlier for earlier, later in pairwise(times))
    print(f"\n17 tiles took {seconds:.1f} s, or {seconds / 17:.2f} s each. The stream's longest gap: {stall:.2f} s.")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quantization")
    async with AsyncLLM(MODEL, quantization=parser.parse_args().quantization, speculation=False) as llm:
        await by_context(llm)
        await beside_a_large_image(llm)


if __name__ == "__main__":
    asyncio.run(main())
