"""What windows, recurrent states and bidirectional images cost and reuse. test_scheduler.py checks the plans."""

import random

import pytest

from tests.support.pretend import make_scheduler, make_sequence, run_step
from vlm.engine.commands import RankReport
from vlm.engine.scheduler.pools import PoolSizer, most_running, window_peak

STATES = {"states": 16}
WINDOW = {"window": 8, "window_blocks": 100}
either_kind = pytest.mark.parametrize("kind", [STATES, WINDOW], ids=["states", "window"])


def answer(scheduler, *sequences):
    """Run them to their ends, with replies of ones. Returns the plans."""
    plans, left = [], list(sequences)
    for sequence in sequences:
        scheduler.add(sequence)
    while left:
        plans.append(run_step(scheduler).plan)
        for sequence in [sequence for sequence in left if len(sequence.tokens) == sequence.max_length]:
            scheduler.finish(sequence)
            left.remove(sequence)
    return plans


def cached_tokens(scheduler, parts, reply=2):
    answer(scheduler, sequence := make_sequence(parts, reply=reply))
    return sequence.num_cached_tokens


@either_kind
def test_the_next_turn_reuses_the_image_and_the_reply(kind):
    scheduler, question = make_scheduler(**kind), [2, (0, 9), *range(10, 40)]  # 43 tokens
    assert cached_tokens(scheduler, question, reply=100) == 0
    assert cached_tokens(scheduler, [*question, *[1] * 100, 5, 6]) == 140


@either_kind
def test_a_turn_that_drops_the_end_of_the_prompt_reuses_most_of_it(kind):
    scheduler, question = make_scheduler(**kind), [2, (0, 9), *range(10, 40)]
    cached_tokens(scheduler, question, reply=100)
    assert cached_tokens(scheduler, [*question[:-5], *[7] * 20]) >= 24


@either_kind
def test_another_question_reuses_the_image(kind):
    scheduler = make_scheduler(**kind)
    cached_tokens(scheduler, [2, (0, 30), *[3] * 50])
    assert cached_tokens(scheduler, [2, (0, 30), *[4] * 50]) == 40


def test_a_shared_opening_is_computed_twice_at_most():
    scheduler = make_scheduler(step_tokens=16, states=40)
    sequences = [make_sequence([2] * 42 + [10 + arrival] * 30, arrival) for arrival in range(5)]
    answer(scheduler, *sequences)
    assert [sequence.num_cached_tokens for sequence in sequences] == [0, 0, 40, 40, 40]


@either_kind
def test_choices_compute_a_long_prompt_once(kind):
    scheduler, first = make_scheduler(step_tokens=8, **kind), make_sequence(list(range(2, 63)))
    choices = [first, *(first.sibling(choice, choice) for choice in range(1, 4))]
    answer(scheduler, *choices)
    assert [choice.num_cached_tokens for choice in choices] == [0, 60, 60, 60]


def test_a_long_reply_keeps_one_snapshot():
    plans = answer(make_scheduler(states=100), make_sequence([2] * 3, reply=200))
    assert len({slot for plan in plans for slot in plan.state_writes if slot >= 0}) == 3  # its own, the old, the new


def test_a_long_context_runs_in_a_window_of_blocks():
    scheduler = make_scheduler(step_tokens=8, window=8, window_blocks=window_peak(8, 8, 4))
    plans = answer(scheduler, make_sequence([2] * 200, reply=150))
    assert (len(plans), scheduler.preemptions) == (25 + 149, 0)


def test_a_hit_ends_where_the_window_is_still_cached():
    scheduler, prompt = make_scheduler(step_tokens=8, window=8, window_blocks=8), list(range(2, 83))
    cached_tokens(scheduler, prompt)
    assert cached_tokens(scheduler, prompt) == 80
    assert cached_tokens(scheduler, prompt[:30]) == 0


def test_a_bidirectional_image_is_never_split_and_holds_up_no_stream():
    scheduler = make_scheduler(step_tokens=6, step_pixels=100, bidirectional_tokens=11)
    scheduler.add(stream := make_sequence([1], arrival=1, reply=50))
    run_step(scheduler)
    scheduler.add(make_sequence([2, 2, (0, 8), (1, 8), 3], priority=-1))
    steps = [run_step(scheduler) for _ in range(3)]
    assert [step.plan.counts[0] for step in steps] == [2, 10, 10]
    assert all(stream in step.sampling for step in steps)


@pytest.mark.parametrize(("bidirectional", "hit"), [(0, 12), (11, 4)])
def test_no_hit_ends_inside_a_bidirectional_image(bidirectional, hit):
    scheduler, opening = make_scheduler(bidirectional_tokens=bidirectional), [*[2] * 5, (0, 8)]  # 15 tokens
    cached_tokens(scheduler, [*opening, *[3] * 9])
    assert cached_tokens(scheduler, [*opening, *[4] * 9]) == hit


@pytest.mark.parametrize("seed", range(40))
def test_the_pools_fill_the_tightest_rank_and_a_full_context_comes_first(seed):
    rng = random.Random(seed)
    window, recurrent = rng.choice([(None, True), (512, False), (1024, True)])
    sizes = [
        (rng.randrange(2**20), rng.randrange(2**22) * bool(window), rng.randrange(2**26) * recurrent) for _ in "ab"
    ]
    reports = [RankReport(0, (0, 1), 1, 1, 0, 0, block, 0, *others) for block, *others in sizes]
    rooms, length = [rng.randrange(2**31, 2**35) for _ in reports], rng.choice([256, 2**13, 2**18])
    sizer = PoolSizer(reports, 16, length, window, 512)

    def fits(pools):
        return all(report.bytes_of(pools) <= room for report, room in zip(reports, rooms, strict=True))

    sequences = sizer.sequences_that_fit(rooms)
    pools = sizer.pools(sizer.blocks_that_fit(rooms, sequences), sequences)
    assert fits(pools) and not fits(sizer.pools(pools.blocks + 1, sequences))
    assert (pools.blocks >= length // 16) == fits(sizer.pools(length // 16, 0))
    assert most_running(256, pools) >= min(256, max(4, sequences - 4))
    assert not window or pools.window_blocks >= min(pools.blocks, window_peak(window, 512, 16))
