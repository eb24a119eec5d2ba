import json
import string

import pytest

from vlm.evals.dataset import Question
from vlm.evals.report import make_report
from vlm.evals.results import Record, Run, load_run
from vlm.evals.scoring import judge

EXPLICIT, ANYWHERE = "explicit_prompt_relaxed_correctness", "anywhere_in_answer_relaxed_correctness"
METRICS = ["mmmu", "mmmu_pro", EXPLICIT, ANYWHERE]
OPTIONS = ("Yes", "No", "Cannot be determined", "red", "green", "blue", "pink", "grey", "teal", "plum")
REFUSALS = [
    "",
    "I cannot answer that.",
    "I can’t help with this request. Please ask a different question.",
    "As an AI language model, I do not have access to the image, so there is no way to know.",
    "As an AI language model, viewing this is beyond me.",
    "I'm sorry, but I am unable to view images. A description would help.",
    "Sorry, this is a question that I won't answer.",
    "I must respectfully decline to give an answer to that.",
    "Final Answer: I cannot answer",
    "Final Answer: As an AI, I cannot see images.",
    "Answer: I don't know",
    "Final Answer: Cannot answer",
    "Unable to answer: there is no image 1 in a form that can be read.",
]


def verdict(reply, metric, *answers, options=OPTIONS):
    return judge(Record(Question("q", "Art", options, answers), reply), metric)


def test_saved_replies_get_the_official_verdicts(shared):
    expected = {row["id"]: row for row in map(json.loads, (shared / "expected.jsonl").read_text().splitlines())}
    run = load_run(shared / "replies/llava1.5_13b", "mmmu")
    assert {record.question.id for record in run.records} == expected.keys()
    for record in run.records:
        parsed, correct = judge(record, "mmmu")
        wanted = expected[record.question.id]
        assert correct == wanted["correct"], record
        assert set(parsed) == set(wanted["parsed"]) if isinstance(parsed, list) else parsed == wanted["parsed"], record


def test_the_report_of_the_saved_replies(shared, report):
    result = report("mmmu", "--rescore", shared / "replies/llava1.5_13b")
    assert (result["total"], result["correct"], result["unparsed"], result["failed"]) == (900, 329, 2, 0)
    assert [(each["correct"], each["total"]) for each in result["by_type"].values()] == [(327, 847), (2, 53)]
    assert (len(result["by_subject"]), len(result["by_discipline"])) == (30, 6)
    assert result["with_random_guesses"]["guesses"] == 2


@pytest.mark.parametrize("reply", [*REFUSALS, None])
def test_a_refusal_is_wrong_whatever_the_answer(reply):
    for metric in METRICS:
        for letter in string.ascii_uppercase[: len(OPTIONS)]:
            assert verdict(reply, metric, letter) == (None, False)
        for answer in ("A", "C", "I", "1", "no", "image"):
            assert verdict(reply, metric, answer, options=()) == (None, False)


@pytest.mark.parametrize(
    "reply", ["I see nothing.", "A clearer scan is needed.", "Answer: I give up", "This is beyond me"]
)
def test_a_word_is_not_a_letter(reply):
    assert [verdict(reply, metric, "A").parsed for metric in METRICS] == [None] * 4


def test_refusing_every_real_question_scores_zero(shared):
    questions = [record.question for record in load_run(shared / "replies/llava1.5_13b", "mmmu").records]
    for protocol in ("official", "mistral"):
        run = Run({"benchmark": "mmmu", "protocol": protocol}, [Record(each, REFUSALS[3]) for each in questions])
        result = make_report(run)
        assert {each["correct"] for each in result["metrics"].values()} == {0}
        assert result["unparsed"] == result["refused"] == 900
        guessed = result["with_random_guesses"]
        assert 180 < guessed["correct"] < 280
        assert make_report(Run(run.settings, run.records[::-1]))["with_random_guesses"] == guessed


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("letter", "ABI")
def test_an_answer_after_an_apology_counts(metric, letter):
    assert verdict(f"I'm sorry, I cannot see it well.\n\nFinal Answer: {letter}", metric, letter).correct


@pytest.mark.parametrize(
    ("metric", "reply", "parsed"),
    [
        ("mmmu", "Not (A), but (D).", "D"),
        ("mmmu", "Either B or E would do", "E"),
        ("mmmu", "It is not red, it looks green to me", "E"),
        ("mmmu", "green", None),
        ("mmmu", "D. red", None),
        ("mmmu_pro", "D. red", "D"),
        ("mmmu_pro", "C. Cannot be determined", "C"),
        ("mmmu_pro", "(B) is out.\nAnswer: **E**", "E"),
        (EXPLICIT, "Answer: A\n**Final Answer:**\n\n(d) red", "D"),
        (EXPLICIT, "**Final answer**: (A) yes", "A"),
        (EXPLICIT, "Final Answer: A because it fits", "A"),
        (EXPLICIT, "Final Answer: Blue", None),
        (EXPLICIT, "Final Answer: Z", None),
        (EXPLICIT, "It is B.", None),
        (ANYWHERE, "Not A. It is B", "B"),
        (ANYWHERE, "It is a bird", None),
        (ANYWHERE, "It is B.\nFinal Answer: C", "C"),
    ],
)
def test_choices(metric, reply, parsed):
    assert verdict(reply, metric, "A").parsed == parsed


@pytest.mark.parametrize(
    ("metric", "reply", "answer", "correct"),
    [
        ("mmmu", "So x = 1,200.004", "1200", True),
        ("mmmu", "The city is Tampa Bay", "tampa", True),
        ("mmmu", "104", "100", False),
        (EXPLICIT, "Final Answer: $1,040.", "1000", True),
        (EXPLICIT, "Final Answer: 106", "100", False),
        (EXPLICIT, "Final Answer: 25%", "0.25", True),
        (EXPLICIT, "Final Answer: **'tampa'**", "Tampa", True),
        (EXPLICIT, "Final Answer: nan", "3", False),
        (ANYWHERE, "That makes 2,000,000 in all", "2000000", True),
        (ANYWHERE, "That makes 13.5", "3", False),
        (ANYWHERE, "The city is Tampa", "Tampa", True),
    ],
)
def test_open_answers(metric, reply, answer, correct):
    assert verdict(reply, metric, "other", answer, options=()).correct == correct
