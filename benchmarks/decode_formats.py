"""One stream's decode speed in each number format, through the SDK. The engines take turns.

python benchmarks/decode_formats.py
"""

from statistics import median

from vlm import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
FORMATS = (None, "fp8", "int8")
TOKENS, ROUNDS = 128, 7


def tokens_per_second(llm: LLM) -> float:
    params = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
    [output] = llm.chat([{"role": "user", "content": "Tell me a story."}], params, use_tqdm=False)
    return (TOKENS - 1) / (output.metrics.finished_time - output.metrics.first_token_time)


if __name__ == "__main__":
    engines = [LLM(MODEL, quantization=name, speculation=False) for name in FORMATS]
    columns = list(zip(*[list(map(tokens_per_second, engines)) for _ in range(ROUNDS)], strict=True))
    for name, rates in zip(FORMATS, columns, strict=True):
        ratio = median(rates) / median(columns[0])
        print(f"{name or 'bfloat16':9} {median(rates):.0f} ({min(rates):.0f}-{max(rates):.0f}) tokens/s, {ratio:.2f}x")
