"""The processor time that a decode step spends outside the native kernels, in microseconds. No drafts.

python benchmarks/step_overhead.py
"""

import socket
import time
from collections import Counter
from statistics import median
from typing import Any

from vlm import LLM, SamplingParams
from vlm.engine.client import InlineEngine
from vlm.engine.executor.ipc import Channel
from vlm.engine.worker.inputs import InputBuilder
from vlm.engine.worker.worker import Worker
from vlm.kernels.cpu.library import Library
from vlm.sdk.generation import Generation

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOKENS = 60
PARTS = {
    "Step loop": (InlineEngine, "poll"),
    "Inputs": (InputBuilder, "build"),
    "Around the layers": (Worker, "execute"),
    "Around the sampler": (Worker, "sample"),
    "Message": (Channel, "send"),
    "Detokenizing": (Generation, "advance"),
    "Kernels": (Library, "run"),
}

spent: Counter[str] = Counter()  # by each part itself, without the parts that it calls
steps: list[Counter[str]] = []
stack = ["the caller"]


def measure(part: str, owner: type, name: str) -> None:
    original = getattr(owner, name)

    def measured(*arguments: Any, **options: Any) -> Any:
        stack.append(part)
        began = time.thread_time()
        result = original(*arguments, **options)
        seconds = time.thread_time() - began
        spent[stack.pop()] += seconds
        spent[stack[-1]] -= seconds
        return result

    setattr(owner, name, measured)


def main() -> None:
    for part, place in PARTS.items():
        measure(part, *place)
    sending, receiving = map(Channel, socket.socketpair())
    poll = InlineEngine.poll

    def poll_and_send(engine: InlineEngine) -> Any:
        steps.append(spent.copy())
        spent.clear()
        sending.send(updates := poll(engine))  # as an engine's process does
        receiving.receive()
        return updates

    InlineEngine.poll = poll_and_send
    outside = [part for part in PARTS if part != "Kernels"]
    print("| Streams |", " | ".join(outside), "| In all |\n" + "|---" * (len(outside) + 2) + "|")
    with LLM(MODEL, speculation=False) as llm:
        for streams in (1, 16):
            params = SamplingParams(n=streams, seed=0, max_tokens=TOKENS, ignore_eos=True)
            llm.generate("Once upon a time", params, use_tqdm=False)
            times = [1e6 * median(step[part] for step in steps[10 - TOKENS :]) for part in outside]
            print(f"| {streams} |", " | ".join(f"{each:.0f}" for each in [*times, sum(times)]), "|")


if __name__ == "__main__":
    main()
