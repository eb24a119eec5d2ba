import random
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from torch.testing import assert_close

from tests.support.batches import with_images
from vlm.kernels import Heads, PagedBatch, Rotation
from vlm.kernels.formats import FP8
from vlm.kernels.reference import ReferenceKernels

HEADS = [
    Heads(0, 0, 8),
    Heads(1, 1, 2),
    Heads(4, 2, 8),
    Heads(7, 1, 24),
    Heads(9, 3, 64),
    Heads(2, 2, 72),
    Heads(5, 1, 80),
    Heads(8, 2, 128),
]


def random_rotation(tokens, heads):
    angles = torch.rand(tokens, heads.size // 2) * 7
    return Rotation(angles.cos(), angles.sin())


def random_inputs(tokens, heads):
    """Their rotation is exact, as otherwise its last bit could decide which way a cached key is rounded."""
    rotation = random_rotation(tokens, heads)
    qkv = (torch.randn(tokens, sum(heads.widths)) * 256).round() / 256
    return qkv, Rotation((rotation.cos * 256).round() / 256, (rotation.sin * 256).round() / 256)


def assert_attention_close(actual, expected, rounds):
    """Rounding queries and weights to bfloat16 moves each by up to 2^-8 of itself, and values here reach 4."""
    assert_close(actual, expected, atol=2**-6 if rounds else 1e-5, rtol=1e-5)


class Sequences:
    """Sequences in scattered blocks of a cache that starts full of NaN."""

    def __init__(self, kernels, heads, block_size, lengths, scales=None):
        self.kernels, self.heads, self.block_size = kernels, heads, block_size
        counts = [-(-length // block_size) for length in lengths]
        self.cache = kernels.new_kv_cache(sum(counts), block_size, heads, scales)
        self.cache.keys.fill_(torch.nan)
        self.cache.values.fill_(torch.nan)
        self.tables = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0)).split(counts)
        self.done = [0] * len(lengths)

    def batch(self, counts, window=None):
        """The next tokens' places. Blocks that none of them sees are outside the cache."""
        tables = torch.full((len(counts), max(map(len, self.tables)) + 2), 2**30, dtype=torch.int32)[:, :-1]
        slots = []
        for i, count in enumerate(counts):
            positions = torch.arange(self.done[i], self.done[i] + count)
            slots.append(self.tables[i][positions // self.block_size] * self.block_size + positions % self.block_size)
            first = max(0, self.done[i] - window + 1) // self.block_size if window else 0
            self.done[i] += count
            used = -(-self.done[i] // self.block_size)
            tables[i, first:used] = self.tables[i][first:used]
        starts, lengths = torch.tensor([0, *accumulate(counts)]).int(), torch.tensor(self.done).int()
        return PagedBatch(torch.cat(slots), starts, lengths, tables)

    def step(self, counts, qkv, rotation, window=None):
        batch = self.batch(counts, window)
        return self.kernels.paged_attention(qkv.clone(), self.heads, rotation, self.cache, batch, window)


@pytest.fixture(scope="module")
def reference_results():
    """The reference is the slow side, and inputs are seeded, so all instruction sets share its results."""
    return {}


@pytest.fixture
def check_steps(request, native, reference, rounds, reference_results):
    """Compares paged attention with the reference's. A step lists each sequence's number of new tokens."""

    def check(heads, steps, block_size, window, scales=None):
        lengths = [sum(counts) for counts in zip(*steps, strict=True)]
        inputs = [(counts, *random_inputs(sum(counts), heads), window) for counts in steps]

        def run(kernels):
            sequences = Sequences(kernels, heads, block_size, lengths, scales)
            assert scales is None or sequences.cache.keys.element_size() == 1
            return [sequences.step(*step) for step in inputs]

        key = request.node.originalname, native.dtype, heads, block_size, window
        if key not in reference_results:
            reference_results[key] = run(reference)
        for actual, expected in zip(run(native), reference_results[key], strict=True):
            assert_attention_close(actual, expected, rounds)

    return check


@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_packed_attention_matches_the_reference(native, reference, rounds, reference_results, heads):
    for lengths, rotated in [([1], True), ([5, 1, 17], False), ([97, 0, 403], True), ([64, 0, 130, 96, 7], True)]:
        qkv = torch.randn(sum(lengths), sum(heads.widths))
        rotation = random_rotation(len(qkv), heads) if rotated else None
        key = "packed", native.dtype, heads, *lengths
        if key not in reference_results:
            reference_results[key] = reference.packed_attention(qkv.clone(), heads, lengths, rotation)
        actual, expected = native.packed_attention(qkv, heads, lengths, rotation), reference_results[key]
        # Keys and values are rounded too.
        assert_close(actual, expected, atol=2**-5 if rounds else 1e-5, rtol=1e-5)


@pytest.mark.parametrize(("block_size", "window"), [(16, None), (32, 300), (7, 41)])
def test_equal_scores_weigh_every_visible_value_exactly_once(native, reference, block_size, window):
    """Nothing here needs rounding, so one key too many would show in bfloat16 too."""
    heads, lengths = Heads(6, 2, 72), [601, 47]
    both = [Sequences(k, heads, block_size, lengths) for k in (native, reference)]
    for counts in [[299, 15], [1, 1], [300, 30], [1, 1]]:
        qkv, rotation = random_inputs(sum(counts), heads)
        qkv = qkv.bfloat16().float().index_fill(1, torch.arange(heads.widths[0]), 0)
        assert_attention_close(*(sequences.step(counts, qkv, rotation, window) for sequences in both), rounds=False)
        packed = (k.packed_attention(qkv.clone(), heads, counts, None) for k in (native, reference))
        assert_attention_close(*packed, rounds=False)


@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_paged_attention_matches_the_reference(native, check_steps, heads):
    choose = random.Random(f"{heads}{native.dtype}").choice
    steps = [[1, 3, 254], [1, 101, 1], [15, 1, 1], [1, 2, 1], [1, 1, 20], [1, 1, 1]]
    for block_size, window in [(16, None), (choose([1, 3, 7, 40, 300]), choose([1, 5, 100, 260]))]:
        check_steps(heads, steps, block_size, window)


@pytest.mark.parametrize(("block_size", "window"), [(16, None), (7, 2500)])
def test_decoding_a_long_context_matches_the_reference(check_steps, block_size, window):
    check_steps(Heads(3, 1, 8), [[820, 0]] * 4 + [[816, 0]] + [[1, 1]] * 4, block_size, window)


def test_scores_far_apart_do_not_overflow(native, reference):
    heads = Heads(2, 1, 16)
    both = [Sequences(k, heads, 16, [601]) for k in (native, reference)]
    for count in (600, 1):
        qkv, _ = random_inputs(count, heads)
        qkv[:, :48] = qkv[:, :48].round()
        qkv[:, :32] *= 1024
        # Keys that differ by at least one in a score, so that rounding cannot reorder them.
        qkv[:, 32:48] = 0
        qkv[:, 32] = torch.randint(-100, 100, (count,))
        unrotated = Rotation(torch.ones(count, 8), torch.zeros(count, 8))
        actual, expected = (sequences.step([count], qkv, unrotated) for sequences in both)
        assert_close(actual, expected, atol=1e-5, rtol=1e-5)


def test_queries_whose_scores_are_huge_mix_with_others(native, reference, rounds):
    """On AMX a query takes one of two softmaxes in each chunk, by the size of its scores there."""
    heads, length = Heads(2, 1, 64), 700
    qkv = torch.randn(length, sum(heads.widths)).bfloat16().float()
    # The first element shifts a query's scores, more in some chunks than in others, to both sides of the limit.
    qkv[:, 0] = qkv[:, 64] = torch.tensor([0, 8, -8, 43, -48, 64, -64, 512, -512])[torch.arange(length) % 9]
    qkv[:, 128] = torch.tensor([7.5, 8, 7.75])[torch.arange(length) // 256]
    rotation = Rotation(torch.ones(length, 32), torch.zeros(length, 32))

    def attended(kernels, counts):
        sequences = Sequences(kernels, heads, 16, [length])
        parts = zip(qkv.split(counts), rotation.cos.split(counts), rotation.sin.split(counts), strict=True)
        return torch.cat([sequences.step([len(x)], x, Rotation(cos, sin)) for x, cos, sin in parts])

    whole = attended(native, [length])
    assert_close(whole, attended(reference, [length]), atol=2**-4 if rounds else 1e-3, rtol=0)
    assert torch.equal(whole, attended(native, [5, 600, *[1] * 95]))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_key_that_is_not_finite_spoils_the_result(native, value):
    qkv = torch.rand(40, 3 * 64) + 1
    qkv[17, 64] = value
    assert native.packed_attention(qkv, Heads(1, 1, 64), [40], None).isnan().all()


def test_no_bit_of_a_window_depends_on_the_others_or_on_threads(native):
    heads, lengths = Heads(2, 2, 80), [64, 16, 96, 200, 64, 4, 64, 32]
    qkv, rotation = random_inputs(sum(lengths), heads)
    together = native.packed_attention(qkv.clone(), heads, lengths, rotation)
    torch.set_num_threads(2)
    parts = (each.split(lengths) for each in (qkv, rotation.cos, rotation.sin, together))
    for x, cos, sin, expected in zip(*parts, strict=True):
        assert torch.equal(native.packed_attention(x.clone(), heads, [len(x)], Rotation(cos, sin)), expected)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(("heads", "window"), [(Heads(6, 2, 24), None), (Heads(1, 1, 80), 300)], ids=str)
def test_no_bit_depends_on_chunks_batch_mates_blocks_or_threads(native, heads, window, fp8):
    tokens, choose = 801, random.Random(0).choice
    qkv, rotation = torch.randn(tokens, sum(heads.widths)), random_rotation(tokens, heads)

    def run(sizes, mates, block_size, threads):
        torch.set_num_threads(threads)
        sequences = Sequences(native, heads, block_size, [tokens, tokens], torch.ones(2, heads.kv) if fp8 else None)
        while left := tokens - sequences.done[1]:
            count = min(left, choose(sizes))
            mate = min(choose(mates), count)
            rows = torch.cat([torch.arange(mate), torch.arange(count) + sequences.done[1]])
            part = Rotation(rotation.cos[rows], rotation.sin[rows])
            yield sequences.step([mate, count], qkv[rows], part, window)[mate:]

    (whole,) = run([tokens], [0], 16, 1)
    for conditions in [([1, 1, 2, 5, 100], [0, 1, 40], 16, 3), ([1, 8, 130], [0, 3], 5, 2), ([1, 17, 64], [0], 32, 1)]:
        assert torch.equal(torch.cat([*run(*conditions)]), whole)


@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_an_fp8_cache_matches_the_reference(check_steps, heads):
    steps = [[1, 3, 254], [1, 101, 1], [15, 1, 1], [1, 1, 20], [1, 1, 1]]
    # From scales that clamp to those that leave mostly subnormals.
    scales = 10 ** (torch.rand(2, heads.kv) * 4.5 - 2.5)
    for block_size, window in [(16, None), (7, 100)]:
        check_steps(heads, steps, block_size, window, scales)


@pytest.mark.parametrize("scale", [1, 0.3])
@pytest.mark.parametrize("tokens", [1, 2])
def test_an_fp8_cache_rounds_as_torch_does(kernels, scale, tokens):
    exact = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (exact[1:] + exact[:-1]) / 2
    special = torch.tensor([1e-40, 464, 480, 1e30, torch.inf, torch.nan])
    sizes = torch.cat([exact, ties, ties.nextafter(exact[1:]), ties.nextafter(exact[:-1]), special])
    values = torch.cat([sizes, -sizes]) * scale
    heads = Heads(1, 1, len(values))
    qkv = torch.cat([torch.zeros(2 * len(values)), values]).repeat(tokens, 1)
    sequences = Sequences(kernels, heads, 4, [tokens], torch.full((2, 1), scale))
    # Every key has the same value, so attention returns it.
    actual = sequences.step([tokens], qkv, random_rotation(tokens, heads))
    expected = (values / scale).clamp(-448, 448).to(FP8).float() * scale
    assert_close(actual, expected.expand_as(actual), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_query_gain_matches_the_reference(kernels, heads):
    both = kernels, ReferenceKernels(torch.device("cpu"), torch.float32)
    qkv, rotation = random_inputs(21, heads)
    rotation = replace(rotation, query_gain=torch.rand(21) + 1)
    paged = (Sequences(k, heads, 4, [20, 1]).step([20, 1], qkv, rotation) for k in both)
    assert_close(*paged, atol=1e-5, rtol=1e-5)
    assert_close(*(k.packed_attention(qkv.clone(), heads, [20, 1], rotation) for k in both), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("heads", "pairs", "block_size", "window"),
    [(Heads(4, 1, 256), 32, 16, None), (Heads(2, 1, 512), 256, 16, 100), (Heads(6, 2, 22), 3, 5, 9)],
    ids=str,
)
def test_the_options_match_the_reference(
    native, reference, rounds, reference_results, heads, pairs, block_size, window
):
    """Part of a head turns, scores have their own scale, images see ahead, and a second layer only reads."""
    steps, scale = [[230, 3], [40, 1], [1, 1]], 0.7 * heads.size**-0.5
    inputs = [random_inputs(sum(counts), heads) for counts in steps]

    def run(kernels):
        sequences = Sequences(kernels, heads, block_size, [271, 5])
        for counts, (qkv, whole) in zip(steps, inputs, strict=True):
            rotation = Rotation(whole.cos[:, :pairs].contiguous(), whole.sin[:, :pairs].contiguous())
            batch = with_images(sequences.batch(counts, window), 37)
            operands = heads, rotation, sequences.cache, batch, window
            yield kernels.paged_attention(qkv.clone(), *operands, scale=scale, bidirectional=True)
            yield kernels.paged_attention(-qkv[:, : heads.widths[0]], *operands, read_only=True)
        yield kernels.packed_attention(qkv.clone(), heads, [2], rotation, scale=scale)

    if (key := ("options", native.dtype, heads)) not in reference_results:
        reference_results[key] = [*run(reference)]
    for actual, expected in zip(run(native), reference_results[key], strict=True):
        assert_attention_close(actual, expected, rounds)


def test_no_bit_of_an_image_depends_on_where_the_chunks_around_it_end(native):
    heads = Heads(4, 2, 24)
    qkv, rotation = torch.randn(300, sum(heads.widths)), random_rotation(300, heads)

    def run(sizes):
        sequences = Sequences(native, heads, 16, [300])
        for rows in torch.arange(300).split(sizes):
            batch, part = (
                with_images(sequences.batch([len(rows)], 70), 60),
                Rotation(rotation.cos[rows], rotation.sin[rows]),
            )
            yield native.paged_attention(qkv[rows], heads, part, sequences.cache, batch, 70, bidirectional=True)

    assert torch.equal(torch.cat([*run([60, 1, 59, 61, 30, 89])]), *run([300]))
