"""From a reply to a verdict. A failed, refused or unreadable reply is wrong under every metric."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from vlm.evals import parsers, relaxed
from vlm.evals.records import Question, Record
from vlm.evals.refusals import without_refusals

PARSER_VERSION = 1
"""Goes up whenever some reply's verdict changes."""


class Verdict(NamedTuple):
    parsed: str | list[parsers.Value] | None
    correct: bool


_NO_ANSWER = Verdict(None, False)


def judge(record: Record, metric: str) -> Verdict:
    reply = without_refusals(record.reply or "")
    return _METRICS[metric](reply, record.question) if reply and reply.strip() else _NO_ANSWER


def _official(choose: Callable[[str, Mapping[str, str]], str | None]) -> Callable[[str, Question], Verdict]:
    def metric(reply: str, question: Question) -> Verdict:
        if question.options:
            letter = choose(reply, question.choices)
            return _NO_ANSWER if _is_only_a_word(letter, reply, question) else _chosen(letter, question)
        values = parsers.open_values(reply)
        return Verdict(values, parsers.open_matches(values, question.answers))

    return metric


def _explicit(reply: str, question: Question) -> Verdict:
    if (answer := relaxed.final_answer(reply)) is None:
        return _NO_ANSWER
    if question.options:
        return _chosen(relaxed.opening_letter(answer), question)
    answer = relaxed.without_markdown(answer)
    return Verdict(answer, relaxed.matches(answer, question.answers))


def _anywhere(reply: str, question: Question) -> Verdict:
    if relaxed.final_answer(reply) is not None:
        return _explicit(reply, question)
    if question.options:
        return _chosen(relaxed.mentioned_letter(reply, question.choices), question)
    found = next((answer for answer in question.answers if relaxed.mentions(reply, answer)), None)
    return Verdict(found, found is not None)


def _is_only_a_word(letter: str | None, reply: str, question: Question) -> bool:
    """Catches the refusals that no list of phrases has, such as "I see no image" and "A clearer scan is needed"."""
    if letter not in ("A", "I") or relaxed.has_letter(reply, letter):
        return False
    return question.choices[letter].strip(". ").lower() not in reply.lower()


def _chosen(letter: str | None, question: Question) -> Verdict:
    return Verdict(letter, letter in question.answers) if letter in question.choices else _NO_ANSWER


_METRICS = {
    "mmmu": _official(parsers.mmmu_choice),
    "mmmu_pro": _official(parsers.pro_choice),
    "explicit_prompt_relaxed_correctness": _explicit,
    "anywhere_in_answer_relaxed_correctness": _anywhere,
}
