"""How decoding slows with context, and how long a stream stalls while a large image is encoded.

python benchmarks/responsiveness.py [--quantization int8]
python -m benchmarks.responsiveness SIZE [--image 896x896] [--layers 2]

With a published SIZE it times one image on dummy weights, first alone and then beside a stream.
"""

import argparse
import asyncio
import random
import tempfile
import time
from collections.abc import Awaitable, Callable
from itertools import pairwise
from pathlib import Path
from statistics import median

from vlm import AsyncLLM, SamplingParams
from vlm.bench import Pictures
from vlm.cli.values import positive
from vlm.config import EngineConfig
from vlm.models import image_geometry, resolve_model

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


async def beside_a_stream(llm: AsyncLLM, request: Callable[[], Awaitable[object]]) -> tuple[float, list[float]]:
    """The request's seconds, and the gaps between a stream's tokens meanwhile."""
    times: list[float] = []

    async def stream() -> None:
        async for _ in llm.generate("Once upon a time", exactly(2000)).deltas():
            times.append(time.perf_counter())

    streaming = asyncio.create_task(stream())
    while len(times) < 10:
        await asyncio.sleep(0.01)
    first, start = len(times) - 1, time.perf_counter()
    await request()
    end = time.perf_counter()
    streaming.cancel()
    return end - start, [later - earlier for earlier, later in pairwise([*times[first:], end])]


async def tiled_image(llm: AsyncLLM) -> None:
    content = [{"type": "image", "image": Pictures((2048, 2048)).jpeg()}, {"type": "text", "text": "Describe it."}]
    seconds, gaps = await beside_a_stream(llm, lambda: llm.chat([{"role": "user", "content": content}], exactly(1)))
    print(f"\n17 tiles took {seconds:.1f} s, {seconds / 17:.2f} s each. The stream's longest gap: {max(gaps):.2f} s.")


async def whole_image(args: argparse.Namespace) -> None:
    from benchmarks.families import save_tokenizer
    from benchmarks.published_sizes import SIZES

    width, height = map(int, args.image.split("x"))
    with tempfile.TemporaryDirectory() as folder:
        model = SIZES[args.size].save(Path(folder), args.layers)
        options = {"load_format": "dummy", "quantization": args.quantization, "max_model_len": "auto"}
        geometry = image_geometry(resolve_model(EngineConfig(model=model, **options)), None)
        save_tokenizer(Path(folder), geometry, (width, height))
        pictures = Pictures((width, height))
        async with AsyncLLM(model, speculation=False, **options) as llm:

            def request() -> Awaitable[object]:
                prompt = {"prompt": f"{geometry.placeholder}What?", "multi_modal_data": {"image": pictures.jpeg()}}
                return llm.generate(prompt, exactly(1))

            await llm.generate("Once upon a time", exactly(4))
            start = time.perf_counter()
            await request()
            print(f"Alone: first token in {time.perf_counter() - start:.1f} s.")
            seconds, gaps = await beside_a_stream(llm, request)
            print(f"Beside a stream: first token in {seconds:.1f} s. The stream's longest gap: {max(gaps):.2f} s.")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("size", nargs="?", metavar="SIZE", help="as in published_sizes.py")
    parser.add_argument("--image", default="896x896", help="width x height")
    parser.add_argument("--layers", type=positive, help="cut the decoder short")
    parser.add_argument("--quantization")
    args = parser.parse_args()
    if args.size:
        await whole_image(args)
        return
    async with AsyncLLM(MODEL, quantization=args.quantization, speculation=False) as llm:
        await by_context(llm)
        await tiled_image(llm)


if __name__ == "__main__":
    asyncio.run(main())
