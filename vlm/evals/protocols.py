"""A protocol is a way to ask and a way to score. The wording is this project's own."""

from dataclasses import dataclass

from vlm.errors import ConfigError

BENCHMARKS = ("mmmu", "mmmu-pro")
PROTOCOLS = ("official", "mistral", "cot")


@dataclass(frozen=True)
class Protocol:
    choice_template: str
    open_template: str
    max_tokens: int
    metrics: tuple[str, ...]
    """The first gives the headline score."""


_CHOICE, _OPEN = "{question}\n{options}\n\n", "{question}\n\n"
_LETTER_ONLY = _CHOICE + "Reply with only the letter of the correct option."
_PHRASE_ONLY = _OPEN + "Reply with only the answer: one number, word or short phrase."
_REASON = (
    "Say what each image shows, then work through the problem one step at a time. "
    "Commit to an answer even if you are unsure. Finish with a line that reads\nFinal Answer: X\n"
)
_THINK = "Work through the problem one step at a time. Finish with a line that reads\nAnswer: X\n"
_X_IS_A_LETTER = "where X is the letter of the correct option and nothing else."
_X_IS_A_PHRASE = "where X is a number with no unit, or a short phrase, spelled as in the image if it appears there."

_MISTRAL = Protocol(
    _CHOICE + _REASON + _X_IS_A_LETTER,
    _OPEN + _REASON + _X_IS_A_PHRASE,
    2048,
    ("explicit_prompt_relaxed_correctness", "anywhere_in_answer_relaxed_correctness"),
)
_PROTOCOLS = {
    ("mmmu", "official"): Protocol(_LETTER_ONLY, _PHRASE_ONLY, 128, ("mmmu",)),
    ("mmmu", "mistral"): _MISTRAL,
    ("mmmu-pro", "official"): Protocol(_LETTER_ONLY, _PHRASE_ONLY, 4096, ("mmmu_pro",)),
    ("mmmu-pro", "mistral"): _MISTRAL,
    ("mmmu-pro", "cot"): Protocol(
        _CHOICE + _THINK + _X_IS_A_LETTER, _OPEN + _THINK + _X_IS_A_PHRASE, 4096, ("mmmu_pro",)
    ),
}


def find_protocol(benchmark: str, name: str) -> Protocol:
    if (benchmark, name) not in _PROTOCOLS:
        known = " or ".join(protocol for each, protocol in _PROTOCOLS if each == benchmark)
        raise ConfigError(f"{benchmark} has no protocol {name!r}" + (f"; use {known}" if known else ""))
    return _PROTOCOLS[benchmark, name]
