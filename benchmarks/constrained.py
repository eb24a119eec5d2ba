"""The cost of a decode step under a JSON schema, against a free one. The two take turns on one engine.

python benchmarks/constrained.py
"""

import time
from statistics import median

from vlm import LLM, SamplingParams, StructuredOutputsParams

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT = [{"role": "user", "content": "List some animals as JSON."}]
TOKENS = 48
SECONDS = {1: 8, 16: 15}  # for each number of streams

ANIMAL = {
    "name": {"type": "string", "maxLength": 16},
    "legs": {"type": "integer", "minimum": 0, "maximum": 100},
    "diet": {"enum": ["plants", "meat", "both"]},
    "weight": {"type": "number"},
    "description": {"type": "string"},
}
# Too long to finish, so that both kinds of reply have the same number of tokens.
SCHEMA = {"type": "array", "minItems": 20, "items": {"type": "object", "properties": ANIMAL, "required": list(ANIMAL)}}
KINDS = {"free": {"ignore_eos": True}, "schema": {"structured_outputs": StructuredOutputsParams(json=SCHEMA)}}


def step_ms(llm: LLM, streams: int, kind: str, seed: int, tokens: int = TOKENS) -> tuple[float, float]:
    """Wall time from the first token on, and the CPU time of the whole call."""
    params = SamplingParams(n=streams, seed=seed, max_tokens=tokens, **KINDS[kind])
    cpu = time.process_time()
    [output] = llm.chat(PROMPT, params, use_tqdm=False)
    cpu = time.process_time() - cpu
    assert all(len(choice.token_ids) == tokens for choice in output.outputs)
    return 1e3 * (output.metrics.finished_time - output.metrics.first_token_time) / (tokens - 1), 1e3 * cpu / tokens


def compare(llm: LLM, streams: int) -> None:
    for kind in KINDS:
        step_ms(llm, streams, kind, seed=0, tokens=4)
    rounds: list[dict[str, tuple[float, float]]] = []
    end = time.monotonic() + SECONDS[streams]
    while time.monotonic() < end:
        order = sorted(KINDS, reverse=len(rounds) % 2 == 1)
        rounds.append({kind: step_ms(llm, streams, kind, seed=len(rounds)) for kind in order})
    for column, clock in enumerate(("wall", "CPU")):
        free, schema = (median(times[kind][column] for times in rounds) for kind in KINDS)
        extra = [times["schema"][column] / times["free"][column] - 1 for times in rounds]
        print(
            f"{streams:2} streams, {clock:4}: free {free:.2f} ms a step, schema {schema:.2f} ms, "
            f"{median(extra):+.1%} ({min(extra):+.1%} to {max(extra):+.1%} over {len(rounds)} rounds)"
        )


if __name__ == "__main__":
    with LLM(MODEL, speculation=False) as llm:
        for streams in SECONDS:
            compare(llm, streams)
