"""Reads the answer in a reply, as the benchmarks' own scripts do and as Mistral's relaxed correctness does."""

import re
import string
from collections.abc import Iterable, Mapping, Sequence

# The rules of MMMU and MMMU-Pro, quirks included. Where their scripts guess at random, these return None.

Value = str | float

_EDGE_PUNCTUATION = ",.!?;:'"
_ANSWER_LEADS = ("could be ", "so ", "is ", "thus ", "therefore ", "final ", "answer ", "result ")
# Each form is searched for separately, so "1,200" yields both 1200 and 200, as it does for the benchmark.
_NUMBER_FORMS = (
    re.compile(r"-?\b\d{1,3}(,\d{3})+\b"),
    re.compile(r"-?\d+(\.\d+)?e[+-]?\d+"),
    re.compile(r"-?(\d*\.\d+|\d+\b)(?!e[+-]?\d|[,\d])"),
)


def mmmu_choice(reply: str, choices: Mapping[str, str]) -> str | None:
    return _choice(reply, choices, loose_forms=[" {} "])


def mmmu_pro_choice(reply: str, choices: Mapping[str, str]) -> str | None:
    _, label, tail = reply.rpartition("Answer:")
    if label and len(named := [letter for letter in choices if letter in tail]) == 1:
        return named[0]
    return _choice(reply, choices, loose_forms=["{} ", "{}."])


def mmmu_open_values(reply: str) -> list[Value]:
    """Every phrase and number that the reply may be offering as its answer."""
    text = reply.strip().strip(".").lower()
    *lines, last = text.split("\n")
    tails = [*(_after_lead(line, _ANSWER_LEADS) for line in lines), _after_lead(last, (*_ANSWER_LEADS, "="))]
    phrases = [tail for tail in tails if tail and tail not in set(_EDGE_PUNCTUATION)] or [text]
    numbers = [match[0] for phrase in phrases for form in _NUMBER_FORMS for match in form.finditer(phrase)]
    return list(dict.fromkeys(value for each in phrases + numbers for value in _normalize(each)))


def mmmu_open_match(values: Sequence[Value], answers: Iterable[str]) -> bool:
    """Whether any value is an answer: a number equal to two decimals, or a text that contains it."""
    return any(
        wanted in value if isinstance(wanted, str) and isinstance(value, str) else wanted == value
        for answer in answers
        for wanted in _normalize(answer)
        for value in values
    )


def _choice(reply: str, choices: Mapping[str, str], loose_forms: Sequence[str]) -> str | None:
    """The last letter in brackets, else the last bare letter, else the last option quoted in a longer reply."""
    for mark in _EDGE_PUNCTUATION:
        reply = reply.strip(mark)
    text = f" {reply} "
    for form, ranked_by in [("({})", "({})"), *((form, " {} ") for form in loose_forms)]:
        if places := {key: text.rfind(ranked_by.format(key)) for key in choices if form.format(key) in text}:
            return max(places, key=places.__getitem__)
    if len(text.split()) <= 5:
        return None
    places = {key: at for key, option in choices.items() if (at := text.lower().rfind(option.lower())) >= 0}
    return max(places, key=places.__getitem__, default=None)


def _after_lead(line: str, leads: Sequence[str]) -> str:
    """The shortest end of the line that follows a word which introduces answers."""
    shortest = ""
    for tail in (line.split(lead)[-1].strip() for lead in leads if lead in line):
        if not shortest or len(tail) < len(shortest):
            shortest = tail
    return shortest


def _normalize(text: str) -> list[Value]:
    text = text.strip().lower()
    try:
        return [round(float(text.replace(",", "")), 2)]
    except ValueError:
        return [f" {text}", f"{text} "] if len(text) == 1 else [text]


# Mistral's relaxed correctness. Unlike Mistral's code, it never takes a piece of a word or number for the answer.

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


def relaxed_match(answer: str, accepted: Iterable[str]) -> bool:
    """Whether the answer is an accepted one: a number within 5%, or a text equal but for case."""
    return any(_relaxed_equal(_clean(answer), _clean(wanted)) for wanted in accepted)


def mentioned_letter(reply: str, letters: Iterable[str]) -> str | None:
    """The last letter that the reply offers. One that goes through the options mentions_answer them all."""
    known = set(letters)
    found = [first or second for first, second in _MENTIONED_LETTER.findall(reply)]
    return next((letter for letter in reversed(found) if letter in known), None)


def mentions_answer(reply: str, wanted: str) -> bool:
    if _is_letter(wanted):
        return mentioned_letter(reply, string.ascii_uppercase) == wanted.upper()
    try:
        number = float(wanted)
    except ValueError:
        text = re.escape(wanted)
        return bool(re.search(rf"(?i){_INTRODUCTION}{text}(?!\w)| {text}\.", reply))
    written = re.findall(r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?", reply)
    return any(float(each.replace(",", "")) == number for each in written)


def _relaxed_equal(answer: str, wanted: str) -> bool:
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


def _clean(text: str) -> str:
    if any(map(str.isdigit, text)):
        return re.sub("[,$]", "", text.rstrip(_END_PUNCTUATION))
    return text[1:-1] if text[:1] in "'\"" and text[:1] == text[-1:] else text


def _is_letter(text: str) -> bool:
    return len(text) == 1 and text in string.ascii_letters
