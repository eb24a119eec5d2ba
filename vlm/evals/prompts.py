"""A question and its images as the content of one user message."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlm.errors import ConfigError, RequestError
from vlm.evals.records import Question
from vlm.user_files import read_text

MARKER = re.compile(r"<image (\d{1,4})>")
_PLACEHOLDER = re.compile(r"\{(question|options)\}")


@dataclass(frozen=True)
class Item:
    question: Question
    text: str
    images: Mapping[int, bytes]
    """By the number in their markers."""
    screenshot: bool = False
    """The image shows the question and its options, so the prompt must not."""


def read_template(path: Path) -> str:
    template = read_text(path).strip()
    if missing := [name for name in ("{question}", "{options}") if name not in template]:
        raise ConfigError(f"the prompt template {path} lacks {' and '.join(missing)}, which the model must see")
    if marker := MARKER.search(template):
        raise ConfigError(f"the prompt template {path} has {marker[0]}; images go where each question puts them")
    return template


def content(item: Item, template: str, repeat_images: bool = True) -> list[dict[str, Any]]:
    options = "" if item.screenshot else "\n".join(f"{key}. {text}" for key, text in item.question.choices.items())
    question = item.text
    if not MARKER.search(question + options):
        question = "".join(f"<image {number}>" for number in sorted(item.images)) + question
    if not options:
        template = re.sub(r"(?m)^[ \t]*\{options\}[ \t]*(\n|\Z)", "", template)
    # One pass, and not str.format: questions and templates both hold LaTeX braces.
    text = _PLACEHOLDER.sub(lambda match: question if match[1] == "question" else options, template)
    if not repeat_images:
        text = _with_repeats_named(text)

    parts: list[dict[str, Any]] = []
    for index, piece in enumerate(MARKER.split(text)):
        if index % 2:
            if int(piece) not in item.images:
                raise RequestError(f"{item.question.id} refers to <image {piece}>, but has no image_{piece}")
            parts.append({"type": "image_url", "image_url": {"url": item.images[int(piece)]}})
        elif piece.strip():
            parts.append({"type": "text", "text": piece})
    return parts


def _with_repeats_named(text: str) -> str:
    """Keep each image's first marker, and give a repeated image a name for the later ones to use."""
    numbers = MARKER.findall(text)
    seen: set[str] = set()

    def replace(marker: re.Match[str]) -> str:
        name = f"[image {marker[1]}]" if numbers.count(marker[1]) > 1 else ""
        first = marker[1] not in seen
        seen.add(marker[1])
        return name + marker[0] if first else name

    return MARKER.sub(replace, text)
