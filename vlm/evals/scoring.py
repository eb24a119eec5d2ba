"""The metrics that score a reply. A failed, refused or unreadable reply is wrong under all of them."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from vlm.evals import parsers
from vlm.evals.dataset import Question
from vlm.evals.results import Record

PARSER_VERSION = 1
"""Goes up whenever some reply's verdict changes."""


class Verdict(NamedTuple):
    parsed: str | list[parsers.Value] | None
    correct: bool


_NO_ANSWER = Verdict(None, False)


def judge(record: Record, metric: str) -> Verdict:
    reply = without_refusals(record.reply or "")
    return _METRICS[metric](reply, record.question) if reply and reply.strip() else _NO_ANSWER


def _official_metric(choose: Callable[[str, Mapping[str, str]], str | None]) -> Callable[[str, Question], Verdict]:
    def metric(reply: str, question: Question) -> Verdict:
        if question.options:
            letter = choose(reply, question.choices)
            return _NO_ANSWER if _is_only_a_word(letter, reply, question) else _letter_verdict(letter, question)
        values = parsers.mmmu_open_values(reply)
        return Verdict(values, parsers.mmmu_open_match(values, question.answers))

    return metric


def _explicit_metric(reply: str, question: Question) -> Verdict:
    if (answer := parsers.final_answer(reply)) is None:
        return _NO_ANSWER
    if question.options:
        return _letter_verdict(parsers.opening_letter(answer), question)
    answer = parsers.without_markdown(answer)
    return Verdict(answer, parsers.relaxed_match(answer, question.answers))


def _anywhere_metric(reply: str, question: Question) -> Verdict:
    if parsers.final_answer(reply) is not None:
        return _explicit_metric(reply, question)
    if question.options:
        return _letter_verdict(parsers.mentioned_letter(reply, question.choices), question)
    found = next((answer for answer in question.answers if parsers.mentions_answer(reply, answer)), None)
    return Verdict(found, found is not None)


def _is_only_a_word(letter: str | None, reply: str, question: Question) -> bool:
    """Whether a parsed A or I is just a word, as in "I see no image", a refusal that `_REFUSAL` misses."""
    if letter not in ("A", "I") or parsers.has_letter(reply, letter):
        return False
    return question.choices[letter].strip(". ").lower() not in reply.lower()


def _letter_verdict(letter: str | None, question: Question) -> Verdict:
    return Verdict(letter, letter in question.answers) if letter in question.choices else _NO_ANSWER


_METRICS = {
    "mmmu": _official_metric(parsers.mmmu_choice),
    "mmmu_pro": _official_metric(parsers.mmmu_pro_choice),
    "explicit_prompt_relaxed_correctness": _explicit_metric,
    "anywhere_in_answer_relaxed_correctness": _anywhere_metric,
}


# The original parsers read "I cannot" as option I, and find the option "No" in it.
_REFUSAL = re.compile(
    r"""\bI(?:\ am|['’]m)\ (?:\w+ly\ )?(?:unable|not|afraid|unsure)\b
    | \bI\ (?:\w+ly\ )?(?:(?:can|could|do|will)\ ?not|(?:can|couldn|don|won)['’]t|have\ no|lack|apologi[sz]e)\b
    | \bI(?:['’]d|\ would|\ must|\ have\ to)?\ (?:\w+ly\ )?(?:refuse|decline|(?:rather|prefer)\ not|need\ more)\b
    | \b(?:as|I\ am|I['’]m)\ (?:only\ |just\ )?an?\ (?:AI|language\ model|text-\w+)\b(?![^.]*\bI\ can\ )
    | \b(?:sorry|apologies)\b
    | \b(?:cannot|can['’]t|unable\ to|(?:not\ |im)possible\ to)\ (?:answer|be\ answered|assist|comply|help\ with)\b
    """,
    re.IGNORECASE | re.VERBOSE,
)
_CLAUSE_END = re.compile(r"(?<=[.!?;])(?=\s)|(?<=\n)|(?=\b(?:but|[Hh]owever|so)\b)|(?=\b(?:Final )?Answer\**:)")
_NAMES_AN_ANSWER = re.compile(
    r"(?i:answer)(?:\**:| is\b| would be\b)\W*\w"
    r"|\([A-Z]\)|\*\*[A-Z]\b[.*]|\b(?i:option|choice) [A-Z]\b|(?:^|\bis:? )[A-Z](?:[.)]|\s*$)",
    re.MULTILINE,
)


def without_refusals(reply: str) -> str | None:
    """The reply without its refusing clauses, or None if it refuses and does not go on to name an answer."""
    if not _REFUSAL.search(reply):
        return reply
    rest = "".join(clause for clause in _CLAUSE_END.split(reply) if not _REFUSAL.search(clause))
    return rest if _NAMES_AN_ANSWER.search(rest) else None
