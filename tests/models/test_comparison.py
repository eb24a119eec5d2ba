"""The comparison that every test relies on."""

import pytest

from tests.support.same import Trace, assert_same

TIED = {1: -0.7, 2: -0.7}
OURS = Trace([1, 3], [TIED, {3: -0.1, 4: -3.0}])


def test_forced_positions_after_a_tie_are_compared():
    assert_same(OURS, Trace([2, 3], [TIED, {3: -0.1, 4: -3.0}], forced=True))
    with pytest.raises(AssertionError, match="logprobs at token 1"):
        assert_same(OURS, Trace([2, 3], [TIED, {3: -0.1, 4: -3.1}], forced=True))


def test_free_replies_are_compared_up_to_a_tie():
    assert_same(OURS, Trace([2, 9], [TIED, {9: -0.1}]))
    with pytest.raises(AssertionError, match="token 0 is 1, not 5"):
        assert_same(OURS, Trace([5, 3], [{1: -0.7, 5: -0.6}, OURS.logprobs[1]]), "float32")
