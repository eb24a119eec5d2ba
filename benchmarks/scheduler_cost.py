"""The scheduler's time per decode step with 256 sequences running and 10,000 waiting. No model is involved.

python benchmarks/scheduler_cost.py
"""

import gc
import random
import time
from statistics import mean, median, quantiles

from vlm import SamplingParams
from vlm.engine.messages import Request
from vlm.engine.scheduler.budgets import Budgets
from vlm.engine.scheduler.scheduler import Scheduler
from vlm.engine.scheduler.sequence import Sequence
from vlm.prompt import Prompt

RUNNING, WAITING, STEPS = 256, 10_000, 2000


def step_times() -> list[float]:
    """Replies are of 100 to 900 tokens, so the steps include admissions, block growth, hashing and endings."""
    budgets = Budgets(RUNNING, 512, 0, 0, blocks=40_000, idle_blocks=40_000, block_size=16, prefix_caching=True)
    scheduler, rng, times = Scheduler(budgets), random.Random(0), []

    def add(arrival: int) -> None:
        tokens = rng.choices(range(49_000), k=rng.randint(20, 200))
        request = Request(str(arrival), Prompt(tokens), SamplingParams())
        scheduler.add(Sequence(request, 0, 0, (0, arrival), len(tokens) + rng.randint(100, 900), list(tokens)))

    arrivals = iter(range(10**9))
    for _ in range(RUNNING + WAITING):
        add(next(arrivals))
    gc.freeze()
    while len(times) < STEPS:
        start = time.perf_counter()
        step = scheduler.schedule()
        scheduler.retire(step, [[7]] * len(step.plan.sampling_rows))
        ended = [sequence for sequence in step.sequences if len(sequence.tokens) == sequence.max_length]
        for sequence in ended:
            scheduler.finish(sequence)
        if len(step.sequences) == RUNNING:
            times.append(time.perf_counter() - start)
        for _ in ended:
            add(next(arrivals))
    return times


if __name__ == "__main__":
    ms = [seconds * 1000 for seconds in step_times()]
    print(f"median {median(ms):.2f} ms, mean {mean(ms):.2f} ms, 99th percentile {quantiles(ms, n=100)[-1]:.2f} ms")
