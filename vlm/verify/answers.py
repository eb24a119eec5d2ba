"""This engine's logprobs, through the SDK and with the user's layout."""

from dataclasses import dataclass

from msgspec.structs import asdict, replace

from vlm.config import EngineConfig
from vlm.errors import ConfigError, RequestError
from vlm.prompt import Prompt
from vlm.sampling_params import SamplingParams
from vlm.sdk import LLM
from vlm.verify.cases import Case

_REPLY_TOKENS = 16
_TOP = 10


@dataclass(frozen=True)
class Answer:
    token_ids: list[int]  # the prompt, and the reply without its last token
    logprobs: dict[int, dict[int, float]]  # by position: the likeliest tokens to follow it
    reply_length: int


def engine_answers(config: EngineConfig, cases: list[Case], prompts: list[Prompt]) -> list[Answer]:
    """The prompts run as one batch. Their logprobs cover prefill, and the replies' cover decoding."""
    params = SamplingParams(
        temperature=0, max_tokens=_REPLY_TOKENS, ignore_eos=True, logprobs=_TOP, prompt_logprobs=_TOP
    )
    with LLM(**asdict(replace(config, max_logprobs=_TOP))) as llm:
        try:
            outputs = llm.chat([case.messages for case in cases], params, use_tqdm=False)
        except RequestError as error:
            raise ConfigError(f"{error}; raise --max-model-len, or lower --max-image-edge") from None
    answers = []
    for prompt, output in zip(prompts, outputs, strict=True):
        choice, slots = output.outputs[0], {slot for span in prompt.spans for slot in span.slots}
        assert output.prompt_logprobs and choice.logprobs
        # transformers would take a sampled image token for a slot, so the reply ends at one.
        ends = {prompt.token_ids[slot] for slot in slots}
        length = next((at + 1 for at, token in enumerate(choice.token_ids) if token in ends), len(choice.token_ids))
        rows = [*output.prompt_logprobs[1:], *choice.logprobs[:length]]
        # No model is trained to predict from inside an image, and its guesses there are mostly rounding noise.
        logprobs = {
            at: {token: entry.logprob for token, entry in row.items()}
            for at, row in enumerate(rows)
            if row and (at not in slots or at == len(prompt.token_ids) - 1)
        }
        answers.append(Answer([*output.prompt_token_ids, *choice.token_ids[: length - 1]], logprobs, length))
    return answers
