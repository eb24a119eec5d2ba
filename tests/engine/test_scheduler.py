"""The scheduler against a pretend worker that checks every plan, with no model."""

import hashlib
import random
from collections import deque
from functools import partial

import pytest

from tests.support.pretend import PretendWorker, make_scheduler, make_sequence, run_step, true_reply
from vlm.engine.scheduler.budgets import Budgets
from vlm.engine.scheduler.pools import window_peak
from vlm.engine.scheduler.scheduler import Scheduler


def random_sequence(rng, arrival, capacity):
    while True:
        choices = [1, 2, 1, 1, (0, 2), (1, 2), (2, 5), (3, 9)]
        parts = [rng.choice(choices) for _ in range(rng.randint(1, 7))]
        sequence = make_sequence(parts, arrival, rng.randint(1, 12), rng.choice([0, 0, 0, -1, 1]))
        if sequence.max_length <= capacity:
            return sequence


def assert_counters_agree(sequences, in_flight, budgets):
    """Each sequence's counters, against what the plans of the steps in flight say."""
    for sequence in sequences:
        rows = [(step.plan, step.sequences.index(sequence)) for step, _ in in_flight if sequence in step.sequences]
        assert sequence.steps_in_flight == len(rows)
        assert sequence.num_pending == sum(row in plan.sampling_rows for plan, row in rows)
        position = sequence.num_computed
        for plan, row in rows:
            assert (plan.batch_rows[row], plan.starts[row]) == (sequence.batch_row, position)
            position += plan.counts[row]
        assert sequence.num_drafts == sum(len(plan.drafts.get(row, ())) for plan, row in rows)
        assert position == sequence.num_scheduled < sequence.max_length
        assert position - sequence.num_drafts < len(sequence.tokens) + sequence.num_pending <= sequence.max_length
        assert sequence.num_scheduled <= sequence.num_sent_blocks * budgets["block_size"] or not rows
        assert sequence.num_published_blocks * budgets["block_size"] <= sequence.num_computed
        assert (sequence.batch_row >= 0) == bool(sequence.blocks)


def random_drafts(rng, sequences, tokens_left):
    """The true tokens, with a wrong one now and then."""
    drafts = {}
    for row, sequence in enumerate(sequences):
        rest = true_reply(sequence)[sequence.num_scheduled - sequence.prompt_length : -1]
        if draft := rest[: min(tokens_left, rng.randint(0, 6))]:
            drafts[row] = [token if rng.random() < 0.75 else (token + 1) % 3 for token in draft]
            tokens_left -= len(draft)
    return drafts


def add_hybrid_pools(rng, budgets, kinds):
    """Often the smallest that a sequence can run in."""
    if "images" in kinds:
        budgets["bidirectional_tokens"] = 11
    if "window" in kinds:
        budgets["window"] = rng.choice([1, 3, 8, 20])
        chunk = max(budgets["step_tokens"], budgets.get("bidirectional_tokens", 0))
        least = window_peak(budgets["window"], chunk, budgets["block_size"])
        budgets["window_blocks"] = min(budgets["blocks"], least + rng.choice([0, 0, 3, 100]))
    if "states" in kinds:
        budgets |= {"states": rng.choice([2, 8, 12, 100]), "idle_states": rng.choice([0, 3, 100])}


def simulate(seed, kinds):
    rng = random.Random(seed)
    block_size, depth = rng.choice([1, 2, 4, 16]), rng.choice([1, 2])
    budgets = {
        "batch_rows": rng.randint(1, 8),
        "step_tokens": rng.choice([1, 3, 8, 64]),
        "step_pixels": rng.choice([1, 6, 50]),
        "tower_layers": rng.choice([0, 3, 8]),
        "encoder_rows": rng.choice([0, 6, 12, 100]),
        "blocks": rng.choice([32, 48, 200]) // block_size,
        "idle_blocks": rng.choice([0, 3, 1000]),
        "block_size": block_size,
        "prefix_caching": rng.random() < 0.8,
    }
    if rng.random() < 0.4:
        depth = budgets["stages"] = rng.randint(2, 4)
    add_hybrid_pools(rng, budgets, kinds)
    scheduler = Scheduler(Budgets(**budgets), partial(random_drafts, rng) if seed % 2 else None)
    worker, in_flight, accepted, rejected = PretendWorker(budgets), deque(), 0, 0
    sequences = [random_sequence(rng, arrival, 32) for arrival in range(20)]
    arriving, live, aborted = deque(sequences), [], set()
    while arriving or live or in_flight:
        while arriving and (not live or rng.random() < 0.4):
            live.append(arriving.popleft())
            scheduler.add(live[-1])
        if live and rng.random() < 0.03:
            victim = live.pop(rng.randrange(len(live)))
            aborted.add(victim)
            scheduler.finish(victim)
        if step := scheduler.schedule():
            in_flight.append((step, sampled := worker.run(step.plan)))
            accepted += sum(len(tokens) - 1 for tokens in sampled)
            rejected += sum(len(draft) + 1 - len(sampled[row]) for row, draft in step.plan.drafts.items())
        assert in_flight or not live, "deadlock"
        assert_counters_agree({*live, *aborted}, in_flight, budgets)
        if in_flight and (not step or len(in_flight) == depth):
            scheduler.retire(*in_flight.popleft())
        for sequence in [sequence for sequence in live if len(sequence.tokens) == sequence.max_length]:
            live.remove(sequence)
            scheduler.finish(sequence)

    for sequence in set(sequences) - aborted:
        assert sequence.tokens[sequence.prompt_length :] == true_reply(sequence)
    assert scheduler.usage == 0
    assert scheduler.encodings.referenced_rows == 0
    assert not worker.in_tower
    cached = sum(sequence.num_cached_tokens for sequence in sequences)
    return scheduler.preemptions, cached, len(aborted), accepted, rejected, worker.pauses, worker.dropped


@pytest.mark.parametrize(
    ("first_seed", "kinds"),
    [
        (0, ""),
        (100, ""),
        (200, ""),
        (300, "window"),
        (400, "window images"),
        (500, "states"),
        (600, "window images states"),
    ],
)
def test_any_traffic_is_answered_truly_and_leaves_everything_free(first_seed, kinds):
    events = []
    for seed in range(first_seed, first_seed + 100):
        print("seed", seed)
        events.append(simulate(seed, kinds))
    *common, dropped_passes = map(sum, zip(*events, strict=True))
    assert min(common) > 50 and dropped_passes > 10


@pytest.mark.parametrize(
    "mistake",
    [
        lambda sequence: sequence.admit(1, [2, 3], 0, 4),
        lambda sequence: sequence.schedule(0),
        lambda sequence: sequence.schedule(3),
        lambda sequence: sequence.commit(4, []),
        lambda sequence: sequence.commit(3, [7]),
        lambda sequence: sequence.release(),
    ],
    ids=["admitted twice", "no tokens", "unknown tokens", "more than scheduled", "sampled early", "released in flight"],
)
def test_a_sequence_refuses_counters_that_do_not_add_up(mistake):
    sequence = make_sequence([1] * 5)
    sequence.admit(0, [0, 1], 0, 4)
    assert not sequence.schedule(3)
    with pytest.raises(AssertionError):
        mistake(sequence)
    assert sequence.schedule(2)
    sequence.commit(3, [])
    sequence.commit(2, [7])
    assert (sequence.tokens[-1], sequence.num_computed, sequence.steps_in_flight) == (7, 5, 0)


def test_a_stream_moves_in_every_step_while_tiles_are_encoded_one_by_one():
    scheduler = make_scheduler(step_tokens=8)
    stream = make_sequence([1, 2], arrival=1, reply=50)
    scheduler.add(stream)
    run_step(scheduler)
    scheduler.add(make_sequence([*((name, 4) for name in range(5)), *[1] * 30], arrival=2, priority=-1))
    steps = [run_step(scheduler) for _ in range(9)]
    assert all(stream in step.sampling for step in steps)
    assert [len(step.plan.encode) for step in steps] == [1] * 5 + [0] * 4


@pytest.mark.parametrize(("pixels", "layers"), [(4, [0]), (8, [4, 4, 0]), (16, [1] * 11 + [0]), (60, [1] * 11 + [0])])
def test_a_step_takes_as_many_layers_of_a_large_tile_as_the_budget_pays_for(pixels, layers):
    scheduler = make_scheduler(tower_layers=12, attention_pixels=4)
    scheduler.add(stream := make_sequence([1, 2], reply=50))
    scheduler.add(make_sequence([1, (0, pixels)], arrival=1))
    steps = [run_step(scheduler) for _ in range(14)]
    assert all(stream in step.sampling for step in steps)
    assert [step.plan.pause_after for step in steps if step.plan.encodes] == layers


def test_a_shared_pass_lasts_until_its_last_sequence_leaves():
    scheduler = make_scheduler(tower_layers=12)
    first, second = (make_sequence([arrival] * 4 + [(0, 50)], arrival) for arrival in range(2))
    scheduler.add(first)
    scheduler.add(second)
    [tile] = run_step(scheduler).plan.encode
    scheduler.finish(first)
    assert run_step(scheduler).plan.resume
    scheduler.finish(second)
    plan = run_step(scheduler).plan
    assert (plan.evict, plan.encodes, scheduler.schedule()) == ([tile.key], False, None)


@pytest.mark.parametrize("stages", [2, 3])
def test_decoding_is_spread_evenly_over_the_steps_in_flight(stages):
    scheduler, in_flight, rows = make_scheduler(stages=stages), deque(), []
    sequences = [make_sequence([arrival], arrival, reply=50) for arrival in range(6)]
    for sequence in sequences:
        scheduler.add(sequence)
    run_step(scheduler)
    for _ in range(6 * stages):
        in_flight.append(scheduler.schedule())
        rows.append(len(in_flight[-1].sequences))
        if len(in_flight) == stages:
            step = in_flight.popleft()
            scheduler.retire(step, [[1]] * len(step.sequences))
    assert set(rows) == {6 // stages}
    assert {sequence.num_scheduled for sequence in sequences} == {7}


def test_priority_comes_before_arrival():
    scheduler = make_scheduler(batch_rows=1)
    early, urgent = make_sequence([1], arrival=0), make_sequence([2], arrival=1, priority=-1)
    scheduler.add(early)
    scheduler.add(urgent)
    assert run_step(scheduler).sequences == [urgent]


def test_equal_prompts_that_arrive_together_are_computed_once():
    scheduler = make_scheduler()
    equals = [make_sequence([1] * 17, arrival) for arrival in range(3)]
    other = make_sequence([2] * 5, arrival=3)
    for sequence in [*equals, other]:
        scheduler.add(sequence)
    assert run_step(scheduler).sequences == [equals[0], other]
    assert run_step(scheduler).plan.counts == [1, 1, 1, 1]


def test_a_tile_seen_before_is_not_encoded_again_after_other_text():
    scheduler = make_scheduler()
    scheduler.add(make_sequence([1, (0, 4)]))
    assert len(run_step(scheduler).plan.encode) == 1
    scheduler.add(make_sequence([2, 2, (0, 4)], arrival=1))
    plan = run_step(scheduler).plan
    assert (len(plan.encode), len(plan.features)) == (0, 1)


def test_idle_blocks_are_reused_before_untouched_memory():
    scheduler, touched = make_scheduler(idle_blocks=6), set()
    for arrival in range(30):
        sequence = make_sequence([arrival] * 9, arrival)
        scheduler.add(sequence)
        run_step(scheduler)
        touched.update(sequence.blocks)
        scheduler.finish(sequence)
    assert len(touched) <= 6 + 3


@pytest.mark.parametrize(
    ("scarce", "preemptions"), [({"batch_rows": 1}, 1), ({"blocks": 11}, 1), ({"step_tokens": 8}, 0)], ids=str
)
def test_an_urgent_sequence_runs_in_the_next_step_whatever_is_scarce(scarce, preemptions):
    scheduler = make_scheduler(**scarce)
    scheduler.add(make_sequence([1] * 40, priority=100))
    run_step(scheduler)
    scheduler.add(urgent := make_sequence([2] * 5, arrival=1, priority=-5))
    for _ in range(3):
        assert urgent in run_step(scheduler).sampling
    assert scheduler.preemptions == preemptions


def test_nothing_is_preempted_for_an_equal_or_in_vain():
    scheduler = make_scheduler(blocks=12)
    running = [make_sequence([1] * 29, 0, priority=-9), make_sequence([2] * 5, 1, priority=5)]
    for sequence in running:
        scheduler.add(sequence)
    run_step(scheduler)
    for arrival, (length, priority) in enumerate([(9, 5), (20, 0)], start=2):
        scheduler.add(make_sequence([3] * length, arrival, priority=priority))
        assert run_step(scheduler).sequences == running
    assert scheduler.preemptions == 0


def test_choices_share_the_work_on_their_prompt_and_are_admitted_over_several_steps(monkeypatch):
    scheduler, first = make_scheduler(step_admissions=120), make_sequence([1] * 41, reply=50)
    for sequence in [first, *(first.sibling(choice, choice) for choice in range(1, 8))]:
        scheduler.add(sequence)
    hashed, sha256 = [], hashlib.sha256
    monkeypatch.setattr(hashlib, "sha256", lambda parent: hashed.append(parent) or sha256(parent))
    assert [len(run_step(scheduler).plan.new_sequences) for _ in range(3)] == [1, 3, 3]
    assert len(hashed) == 10


def test_abandoned_requests_are_not_kept_behind_a_full_batch():
    scheduler = make_scheduler(batch_rows=1)
    scheduler.add(make_sequence([1]))
    run_step(scheduler)
    scheduler.add(make_sequence([2], arrival=1))
    for arrival in range(2, 50):
        scheduler.add(abandoned := make_sequence([(0, 4)], arrival))
        scheduler.finish(abandoned)
    assert len(scheduler._waiting) <= 2
