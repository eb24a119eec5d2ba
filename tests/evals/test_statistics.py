import random

import pytest
from scipy.stats import binomtest

from vlm.evals.compare import difference_interval, mcnemar_p
from vlm.evals.report import wilson_interval


@pytest.mark.parametrize(("count", "total"), [(0, 1), (1, 1), (0, 30), (7, 30), (15, 30), (329, 900), (5100, 10500)])
def test_against_scipy(count, total):
    result = binomtest(count, total)
    assert wilson_interval(count, total) == pytest.approx(tuple(result.proportion_ci(method="wilson")))
    assert mcnemar_p(count, total - count) == pytest.approx(result.pvalue)


def test_no_changed_verdict_is_no_evidence():
    low, high = difference_interval(0, 0, 900)
    assert mcnemar_p(0, 0) == 1
    assert low == -high < 0


def test_the_interval_of_a_difference_covers_the_truth():
    rng = random.Random(0)
    samples = [rng.choices("lgs", [0.05, 0.1, 0.85], k=200) for _ in range(1000)]
    intervals = [difference_interval(each.count("l"), each.count("g"), 200) for each in samples]
    assert 930 < sum(low <= 0.05 <= high for low, high in intervals) < 975
