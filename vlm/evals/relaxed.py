"""Mistral's relaxed correctness. Unlike Mistral's code, it never takes a piece of a word or number for the answer."""

import re
import string
from collections.abc import Iterable

_TOLERANCE = 0.05
# "A" and "I" are also words, which the next word gives away.
_NOT_A_WORD = r"(?![^\W\d_]|['’][a-z])(?!(?<=[AIai]) (?!(?:because|since|is|as|and|or)\b)[a-z]{2})"
_OPENING_LETTER = re.compile(rf"[\s*_\[('\"]*([A-Za-z]){_NOT_A_WORD}")
_INTRODUCTION = r"(?:\b(?:is|was|are) |\n\n)"
_MENTIONED_LETTER = re.compile(rf"{_INTRODUCTION}([A-Z]){_NOT_A_WORD}| ([A-Z])\.")
_END_PUNCTUATION = string.punctuation.replace("%", "") + string.whitespace


def final_answer(reply: str) -> str | None:
    """The first line after the last "answer:"."""
    *before, tail = re.split(r"(?i)answer\**:\**", reply)
    line = tail.strip().partition("\n")[0] if before else ""
    return line if without_markdown(line) else None


def without_markdown(text: str) -> str:
    return re.sub(r"[*_\[\]()]", "", text).strip()


def has_letter(reply: str, letter: str) -> bool:
    """Whether the capital appears by itself, and not only as a word or inside one."""
    return bool(re.search(rf"(?<![A-Za-z]){letter}{_NOT_A_WORD}", reply))


def opening_letter(answer: str) -> str | None:
    match = _OPENING_LETTER.match(answer)
    return match[1].upper() if match else None


def matches(answer: str, accepted: Iterable[str]) -> bool:
    return any(_matches(_cleaned(answer), _cleaned(wanted)) for wanted in accepted)


def mentioned_letter(reply: str, letters: Iterable[str]) -> str | None:
    """The last one, since a reply that goes through the options mentions them all."""
    known = set(letters)
    found = [first or second for first, second in _MENTIONED_LETTER.findall(reply)]
    return next((letter for letter in reversed(found) if letter in known), None)


def mentions(reply: str, wanted: str) -> bool:
    if _is_letter(wanted):
        return mentioned_letter(reply, string.ascii_uppercase) == wanted.upper()
    try:
        number = float(wanted)
    except ValueError:
        text = re.escape(wanted)
        return bool(re.search(rf"(?i){_INTRODUCTION}{text}(?!\w)| {text}\.", reply))
    written = re.findall(r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?", reply)
    return any(float(each.replace(",", "")) == number for each in written)


def _matches(answer: str, wanted: str) -> bool:
    try:
        given, target = float(answer.rstrip("%")), float(wanted.rstrip("%"))
    except ValueError:
        return opening_letter(answer) == wanted.upper() if _is_letter(wanted) else answer.lower() == wanted.lower()
    pairs = [(given, target)]
    if answer.endswith("%"):
        pairs.append((given / 100, target))
    if wanted.endswith("%"):
        pairs.append((given, target / 100))
    return any(abs(a - b) / max(abs(b), 1e-10) <= _TOLERANCE for a, b in pairs)


def _cleaned(text: str) -> str:
    if any(map(str.isdigit, text)):
        return re.sub("[,$]", "", text.rstrip(_END_PUNCTUATION))
    return text[1:-1] if text[:1] in "'\"" and text[:1] == text[-1:] else text


def _is_letter(text: str) -> bool:
    return len(text) == 1 and text in string.ascii_letters
