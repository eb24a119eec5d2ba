"""How MMMU and MMMU-Pro read an answer, quirks included, except that nothing here guesses."""

import re
from collections.abc import Iterable, Mapping, Sequence

Value = str | float

_EDGE_PUNCTUATION = ",.!?;:'"
_LEADS = ("could be ", "so ", "is ", "thus ", "therefore ", "final ", "answer ", "result ")
# Each form is searched for separately, so "1,200" yields both 1200 and 200, as it does for the benchmark.
_NUMBER_FORMS = (
    re.compile(r"-?\b\d{1,3}(,\d{3})+\b"),
    re.compile(r"-?\d+(\.\d+)?e[+-]?\d+"),
    re.compile(r"-?(\d*\.\d+|\d+\b)(?!e[+-]?\d|[,\d])"),
)


def mmmu_choice(reply: str, choices: Mapping[str, str]) -> str | None:
    return _choice(reply, choices, loose_forms=[" {} "])


def pro_choice(reply: str, choices: Mapping[str, str]) -> str | None:
    _, label, tail = reply.rpartition("Answer:")
    if label and len(named := [letter for letter in choices if letter in tail]) == 1:
        return named[0]
    return _choice(reply, choices, loose_forms=["{} ", "{}."])


def open_values(reply: str) -> list[Value]:
    """Every phrase and number that the reply may be offering as its answer."""
    text = reply.strip().strip(".").lower()
    *lines, last = text.split("\n")
    tails = [*(_tail(line, _LEADS) for line in lines), _tail(last, (*_LEADS, "="))]
    phrases = [tail for tail in tails if tail and tail not in set(_EDGE_PUNCTUATION)] or [text]
    numbers = [match[0] for phrase in phrases for form in _NUMBER_FORMS for match in form.finditer(phrase)]
    return list(dict.fromkeys(value for each in phrases + numbers for value in _normalised(each)))


def open_matches(values: Sequence[Value], answers: Iterable[str]) -> bool:
    """A number must be equal to two decimals; a text need only be contained."""
    return any(
        wanted in value if isinstance(wanted, str) and isinstance(value, str) else wanted == value
        for answer in answers
        for wanted in _normalised(answer)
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


def _tail(line: str, leads: Sequence[str]) -> str:
    """The shortest end of the line that follows a word which introduces answers."""
    shortest = ""
    for tail in (line.split(lead)[-1].strip() for lead in leads if lead in line):
        if not shortest or len(tail) < len(shortest):
            shortest = tail
    return shortest


def _normalised(text: str) -> list[Value]:
    text = text.strip().lower()
    try:
        return [round(float(text.replace(",", "")), 2)]
    except ValueError:
        return [f" {text}", f"{text} "] if len(text) == 1 else [text]
