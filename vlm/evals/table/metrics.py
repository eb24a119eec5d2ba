"""The metrics of a table. Each compares a reply with one accepted answer, and gives a score between 0 and 1."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

SCORER_VERSION = 1
"""Goes up whenever some reply's score changes."""
_ANLS_THRESHOLD = 0.5
_TOLERANCE = 0.05
_CURRENCY = re.compile(r" ?[$€£¥₹] ?")
_NUMBER = re.compile(r"(?P<sign>[+-]?)(?P<digits>[\d.,' ]*\d)(?P<exponent>e[+-]?\d{1,3})?(?P<percent> ?%)?")
# Tried in this order, so "1,200" is 1200 and "1.200" is 1.2.
_DIGITS = {
    ".": re.compile(r"(?:\d*|[1-9]\d{0,2}(?:[,' ]\d{3})+)(?:\.\d+)?"),
    ",": re.compile(r"(?:\d+|[1-9]\d{0,2}(?:[.' ]\d{3})+)(?:,\d+)?"),
}


class Metric(NamedTuple):
    compare: Callable[[str, str], float]
    binary: bool = False
    lower_is_better: bool = False

    def score(self, reply: str | None, answers: Sequence[str]) -> float:
        """The score by the nearest answer. A request that failed gets the worst."""
        if reply is None:
            return float(self.lower_is_better)
        best, reply = min if self.lower_is_better else max, _plain(reply)
        return float(best(self.compare(reply, _plain(answer)) for answer in answers))


def decimal_marks(text: str) -> list[str]:
    """The decimal marks with which a text is a number: "." for 1.5, "," for 1,5, and both for 15 and 1,500."""
    return list(_readings(_plain(text)))


def _plain(text: str) -> str:
    """Without the differences that nobody can see: in Unicode's form, and in the kind and amount of white space."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def _phrase(text: str) -> str:
    """Chat models end even a one-word answer with a full stop."""
    return re.sub(r"(?<=[^.]) ?[.。]\Z", "", text.lower())


def _exact_match(reply: str, answer: str) -> bool:
    return _phrase(reply) == _phrase(answer)


def _anls(reply: str, answer: str) -> float:
    distance = Levenshtein.normalized_distance(reply.lower(), answer.lower())
    return 1 - distance if distance < _ANLS_THRESHOLD else 0


def _relaxed_accuracy(reply: str, answer: str) -> bool:
    given, target = (next(iter(_readings(text).values()), None) for text in (reply, answer))
    if given is None or target is None:
        return _exact_match(reply, answer)
    return given == target or (target != 0 and abs(given - target) / abs(target) <= _TOLERANCE)


def _readings(text: str) -> dict[str, float]:
    """A number's value with each decimal mark that fits it. As in ChartQA, 12% is 0.12."""
    if not (number := _NUMBER.fullmatch(_CURRENCY.sub("", _phrase(text)).replace("−", "-").replace("’", "'"))):
        return {}
    values = {}
    for mark, form in _DIGITS.items():
        if form.fullmatch(number["digits"]):
            digits = re.sub(rf"[^\d{mark}]", "", number["digits"]).replace(",", ".")
            values[mark] = float(number["sign"] + digits + (number["exponent"] or "")) / (
                100 if number["percent"] else 1
            )
    return values


METRICS = {
    "exact_match": Metric(_exact_match, binary=True),
    "anls": Metric(_anls),
    "relaxed_accuracy": Metric(_relaxed_accuracy, binary=True),
    "edit_distance": Metric(Levenshtein.normalized_distance, lower_is_better=True),
}
