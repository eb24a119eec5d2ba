"""The protocols, and a question as the content of one user message. The prompts' wording is this project's own."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlm.errors import ConfigError, RequestError
from vlm.evals.dataset import IMAGE_MARKER, Item
from vlm.user_files import read_text

PROTOCOLS = ("official", "mistral", "cot")
_PLACEHOLDER = re.compile(r"\{(question|options)\}")


@dataclass(frozen=True)
class Protocol:
    """How to ask, and how to score the reply."""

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


def read_template(path: Path) -> str:
    template = read_text(path).strip()
    if missing := [name for name in ("{question}", "{options}") if name not in template]:
        raise ConfigError(f"the prompt template {path} lacks {' and '.join(missing)}, which the model must see")
    if marker := IMAGE_MARKER.search(template):
        raise ConfigError(f"the prompt template {path} has {marker[0]}; images go where each question puts them")
    return template


def message_content(item: Item, template: str, repeat_images: bool = True) -> list[dict[str, Any]]:
    """Fill in the template, and split it into text and image parts at its markers."""
    options = "" if item.screenshot else "\n".join(f"{key}. {text}" for key, text in item.question.choices.items())
    question = item.text
    if not IMAGE_MARKER.search(question + options):
        question = "".join(f"<image {number}>" for number in sorted(item.images)) + question
    if not options:
        template = re.sub(r"(?m)^[ \t]*\{options\}[ \t]*(\n|\Z)", "", template)
    # One pass, and not str.format: questions and templates both hold LaTeX braces.
    text = _PLACEHOLDER.sub(lambda match: question if match[1] == "question" else options, template)
    if not repeat_images:
        text = _name_repeated_images(text)

    parts: list[dict[str, Any]] = []
    for index, piece in enumerate(IMAGE_MARKER.split(text)):
        if index % 2:
            if int(piece) not in item.images:
                raise RequestError(f"{item.question.id} refers to <image {piece}>, but has no image_{piece}")
            parts.append({"type": "image_url", "image_url": {"url": item.images[int(piece)]}})
        elif piece.strip():
            parts.append({"type": "text", "text": piece})
    return parts


def _name_repeated_images(text: str) -> str:
    """Keep each image's first marker, and give a repeated image a name for the later ones to use."""
    numbers = IMAGE_MARKER.findall(text)
    seen: set[str] = set()

    def replace(marker: re.Match[str]) -> str:
        name = f"[image {marker[1]}]" if numbers.count(marker[1]) > 1 else ""
        first = marker[1] not in seen
        seen.add(marker[1])
        return name + marker[0] if first else name

    return IMAGE_MARKER.sub(replace, text)
