import random

import pytest
from anls import anls_score
from anls.metrics.dist import levenshtein_distance

from vlm.evals.table.answers import read_answers
from vlm.evals.table.metrics import METRICS


def score(metric, reply, *answers):
    return METRICS[metric].score(reply, answers)


def test_anls_and_edit_distance_against_the_anls_package():
    rng = random.Random(0)
    between = 0
    for _ in range(2000):
        reply, *answers = (
            "".join(rng.choices("aaaaAAAbé字 \n.", k=rng.randrange(9))) for _ in range(rng.randint(2, 4))
        )
        expected = anls_score(reply, answers)
        assert score("anls", reply, *answers) == pytest.approx(expected)
        between += 0 < expected < 1
        reply, *answers = (" ".join(text.split()) for text in (reply, *answers))
        distance = min(levenshtein_distance(reply, each) / max(len(reply), len(each), 1) for each in answers)
        assert score("edit_distance", reply, *answers) == pytest.approx(distance)
    assert between > 100


@pytest.mark.parametrize(
    ("reply", "answer", "exact", "relaxed"),
    [
        (" New\xa0 YORK.\n", "new york", 1, 1),
        ("Cafe\u0301", "Café", 1, 1),
        ("It is Paris", "Paris", 0, 0),
        ("", ".", 0, 0),
        ("15", "1.5", 0, 0),
        ("7", "007", 0, 1),
        ("105", "100", 0, 1),
        ("105.1", "100", 0, 0),
        ("100", "95", 0, 0),  # 5% of the answer, not of the reply
        ("−98.", "-100", 0, 1),
        ("100", "-100", 0, 0),
        ("0.0", "0", 0, 1),
        ("0.001", "0", 0, 0),
        ("12%.", "0.12", 0, 1),
        ("12", "12%", 0, 0),
        ("1200", "$1,200.00", 0, 1),
        ("1.2", "1,200", 0, 0),
        ("1234.5", "1.234,50 €", 0, 1),
        ("1234.5", "1\u202f234,5", 0, 1),
        ("0.125", "0,125", 0, 1),
        ("125", "12,5", 0, 0),
        ("120000000000", "1.2E+11", 0, 1),
        ("123", "1,2,3", 0, 0),
        ("12 kg", "12", 0, 0),
        ("NaN", "nan", 1, 1),
    ],
)
def test_exact_match_and_relaxed_accuracy(reply, answer, exact, relaxed):
    assert [score(metric, reply, "other", answer) for metric in ("exact_match", "relaxed_accuracy")] == [exact, relaxed]


def test_a_failure_is_worst_even_where_a_blank_reply_is_right():
    assert [score(metric, "", "") for metric in METRICS] == [1, 1, 1, 0]
    assert [score(metric, None, "") for metric in METRICS] == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("cell", "answers"),
    [
        ('["a", "\\ud83d\\ude00\\/"]', ["a", "😀/"]),
        ("""['a', "it's", 'x\\ny', 'C:\\dir']""", ["a", "it's", "x\ny", "C:\\dir"]),
        ("['a' 'b'\n 'a']", ["a", "b"]),
        ("[“a”, “b”]", ["a", "b"]),
        ("[2014, 2016]", ["[2014, 2016]"]),
        ("a, b; c|d", ["a, b; c|d"]),
        (["a", None, " ", 2.0], ["a", "2"]),
        ('[""]', [""]),
        ("'- item", ["- item"]),
        ('="007"', ["007"]),
        ("'quoted'", ["'quoted'"]),
        ("None", ["None"]),
        (0, ["0"]),
        (1e-7, ["0.0000001"]),
        (False, ["false"]),
        *((blank, []) for blank in (None, " ", "[]", [], float("nan"), "#N/A")),
    ],
)
def test_answers_as_they_are_saved(cell, answers):
    assert read_answers([cell], None) == tuple(answers)
