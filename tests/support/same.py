"""What "the same answer" means, for every test."""

from dataclasses import dataclass

from vlm import SamplingParams

# The largest difference in a logprob, by the narrowest format on either side.
# With an FP8 cache on both sides, the last bit of a key now and then decides which way it is rounded.
# Over 14 prompts that moved a logprob by at most 0.06, and leaving the rounding out moved one by at least 0.33.
TOLERANCE = {"float32": 5e-4, "fp8_cache": 0.15, "float16": 0.05, "bfloat16": 0.3}


@dataclass
class Trace:
    token_ids: list[int]
    logprobs: list  # for each position, logprobs that can be indexed by token id
    forced: bool = False  # whether each position was given the other reply's tokens before it, and not its own


def traced(max_tokens=32, **settings):
    """Sampling settings whose reply can be compared."""
    return SamplingParams(**{"temperature": 0, "logprobs": 10, "ignore_eos": True, "max_tokens": max_tokens} | settings)


def trace_of(reply):
    """From a RequestOutput's first choice, or from a CompletionOutput."""
    if isinstance(reply, Trace):
        return reply
    choice = reply.outputs[0] if hasattr(reply, "outputs") else reply
    logprobs = [{token: entry.logprob for token, entry in position.items()} for position in choice.logprobs]
    return Trace(list(choice.token_ids), logprobs)


def assert_same(actual, expected, dtype="float32"):
    """Logprobs for the same tokens agree, and the chosen tokens are equal unless the two choices were tied."""
    actual, expected, tolerance = trace_of(actual), trace_of(expected), TOLERANCE[dtype]
    assert actual.token_ids
    for position, (token, wanted) in enumerate(zip(actual.token_ids, expected.token_ids, strict=False)):
        ours, theirs = actual.logprobs[position], expected.logprobs[position]
        shared = ours.keys() & theirs.keys() if isinstance(theirs, dict) else ours.keys()
        assert token in shared, f"token {position} is {token}, not {wanted}"
        gap = max(abs(ours[candidate] - float(theirs[candidate])) for candidate in shared)
        assert gap <= tolerance, f"logprobs at token {position} differ by {gap}"
        if token != wanted:
            assert abs(theirs[wanted] - theirs[token]) <= tolerance, f"token {position} is {token}, not {wanted}"
            if not expected.forced:
                return  # after a tie, the two continue from different text
    assert len(actual.token_ids) == len(expected.token_ids)


def assert_all_same(actual, expected, dtype="float32"):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.prompt_token_ids == theirs.prompt_token_ids
        for choice, wanted in zip(ours.outputs, theirs.outputs, strict=True):
            assert_same(choice, wanted, dtype)
