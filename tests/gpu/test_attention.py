from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from torch.testing import assert_close

from tests.support.batches import with_images
from vlm.kernels import Heads, PagedBatch, Rotation
from vlm.kernels.formats import FP8
from vlm.kernels.reference import ReferenceKernels
from vlm.kernels.triton import paged_attention
from vlm.kernels.triton.kernels import TritonKernels
from vlm.kernels.triton.target import A100, H100

REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)
F32, F16 = torch.float32, torch.float16
# The 16-bit types round queries, keys, weights and outputs, each by half of an epsilon.
TOLERANCES = {F32: 1e-5, F16: 4 * 2**-10, torch.bfloat16: 4 * 2**-7}


class Rig:
    """Runs an operation on the device and on the reference, and compares."""

    def __init__(self, device, heads, dtype, target=H100):
        self.device, self.heads, self.dtype = device, heads, dtype
        self.kernels = TritonKernels(device, dtype, target if device.type == "cpu" else None)

    def inputs(self, tokens, gain=False):
        """Coarse enough to rotate exactly in any type, as a last bit could decide how a cached key is rounded."""
        qkv = (torch.randn(tokens, sum(self.heads.widths)) * 8).round().clamp(-20, 20) / 8
        angles = torch.rand(tokens, self.heads.size // 2) * 7
        cos, sin = ((part * 8).round() / 8 for part in (angles.cos(), angles.sin()))
        return qkv, Rotation(cos, sin, torch.rand(tokens) + 0.5 if gain else None)

    def place(self, x):
        if isinstance(x, torch.Tensor):
            return x.to(self.device, self.dtype, copy=True)
        return x and type(x)(*(None if part is None else part.to(self.device) for part in vars(x).values()))

    def check(self, actual, expected):
        assert actual.dtype == self.dtype
        assert_close(actual.float().cpu(), expected, atol=TOLERANCES[self.dtype], rtol=TOLERANCES[self.dtype])

    def start(self, block_size, lengths, scales=None):
        """Scatter sequences over a pool that is full of NaN."""
        counts = [-(-length // block_size) for length in lengths]
        shape = (sum(counts) + 1, block_size, self.heads, scales)
        self.cache = self.kernels.new_kv_cache(*shape)
        self.expected_cache = REFERENCE.new_kv_cache(*shape)
        self.cache.keys.view(torch.uint8).fill_(255)
        self.cache.values.view(torch.uint8).fill_(255)
        self.tables, self.done = (torch.randperm(sum(counts)) + 1).split(counts), [0] * len(lengths)

    def batch(self, counts, window=None):
        size, slots = self.cache.block_size, []
        tables = torch.full((len(counts), max(map(len, self.tables)) + 2), 2**30, dtype=torch.int32)[:, :-1]
        for i, count in enumerate(counts):
            positions = torch.arange(self.done[i], self.done[i] + count)
            slots.append(self.tables[i][positions // size] * size + positions % size)
            first = max(0, self.done[i] - window + 1) // size if window else 0
            self.done[i] += count
            used = -(-self.done[i] // size)
            tables[i, first:used] = self.tables[i][first:used]
        starts, lengths = torch.tensor([0, *accumulate(counts)]).int(), torch.tensor(self.done).int()
        return PagedBatch(torch.cat(slots), starts, lengths, tables)

    def attend(self, qkv, rotation, batch, window=None, **options):
        qkv, rotation, batch = map(self.place, (qkv, rotation, batch))
        return self.kernels.paged_attention(qkv, self.heads, rotation, self.cache, batch, window, **options)

    def step(self, counts, window=None, inputs=None):
        (qkv, rotation), batch = inputs or self.inputs(sum(counts)), self.batch(counts, window)
        expected = REFERENCE.paged_attention(qkv, self.heads, rotation, self.expected_cache, batch, window)
        self.check(self.attend(qkv, rotation, batch, window), expected)


def cases(*rows):
    """Rows that start with heads and a type. The interpreter mishandles bfloat16, so only a GPU gets that."""
    if torch.cuda.is_available():
        rows += tuple((heads, torch.bfloat16, *rest) for heads, _, *rest in rows)
    return [pytest.param(*row, id="-".join(str(getattr(part, "arch", part)) for part in row)) for row in rows]


@pytest.mark.parametrize(
    ("heads", "dtype", "lengths", "rotated"),
    cases(
        (Heads(0, 0, 8), F32, [3], True),
        (Heads(1, 1, 2), F32, [1], True),
        (Heads(2, 2, 64), F16, [5, 0, 131, 64], True),
        (Heads(3, 3, 72), F32, [35, 1], False),
        (Heads(1, 1, 72), F16, [130], True),
        (Heads(4, 2, 80), F32, [19], True),
        (Heads(1, 1, 104), F16, [65], False),
    ),
)
def test_packed_attention_matches_the_reference(device, heads, dtype, lengths, rotated):
    rig = Rig(device, heads, dtype)
    qkv, rotation = rig.inputs(sum(lengths), gain=heads.size == 80)
    rotation = rotation if rotated else None
    actual = rig.kernels.packed_attention(rig.place(qkv), heads, lengths, rig.place(rotation))
    rig.check(actual, REFERENCE.packed_attention(qkv, heads, lengths, rotation))


@pytest.mark.parametrize(
    ("heads", "dtype", "target", "block_size", "window", "fp8"),
    cases(
        (Heads(0, 0, 8), F32, H100, 16, None, False),
        (Heads(4, 1, 128), F16, H100, 16, None, False),
        (Heads(6, 2, 24), F32, A100, 7, None, True),
        (Heads(2, 2, 72), F16, H100, 40, 20, True),
        (Heads(5, 1, 80), F32, A100, 1, 5, False),
        (Heads(1, 1, 2), F16, H100, 3, 1, False),
    ),
)
def test_paged_attention_matches_the_reference(device, heads, dtype, target, block_size, window, fp8):
    rig = Rig(device, heads, dtype, target)
    # The last step has as many tokens as sequences, but not one each.
    steps = [[3, 33], [4, 1], [1, 1], [0, 2]]
    # From scales that clamp to those that leave mostly subnormals.
    scales = torch.tensor([[0.004, 0.3], [90, 0.004]]) if fp8 else None
    rig.start(block_size, [sum(counts) for counts in zip(*steps, strict=True)], scales)
    for counts in steps:
        rig.step(counts, window, rig.inputs(sum(counts), gain=heads.query == 5))


@pytest.mark.parametrize(
    ("heads", "dtype", "window", "processors"),
    cases((Heads(1, 1, 8), F16, 150, 132), (Heads(1, 1, 8), F16, 270, 1)),
)
def test_long_contexts_match_the_reference(device, heads, dtype, window, processors):
    rig = Rig(device, heads, dtype)
    rig.kernels.target = replace(rig.kernels.target, processors=processors)
    rig.start(16, [301, 3])
    for counts in [[300, 0], [1, 3]]:
        rig.step(counts, window)


@pytest.mark.parametrize(
    ("heads", "dtype", "pairs", "window"),
    cases((Heads(2, 1, 256), F16, 32, None), (Heads(1, 1, 512), F16, 256, 12), (Heads(4, 2, 22), F32, 3, 9)),
)
def test_the_options_match_the_reference(device, heads, dtype, pairs, window):
    """Part of a head turns, scores have their own scale, images see ahead, and a second layer only reads."""
    rig, scale = Rig(device, heads, dtype), 0.7 * heads.size**-0.5
    rig.start(4, [44, 2])
    for counts in [[41, 1], [2, 0], [1, 1]]:
        (qkv, whole), batch = rig.inputs(sum(counts)), with_images(rig.batch(counts, window), 19)
        rotation = Rotation(whole.cos[:, :pairs], whole.sin[:, :pairs])
        layers = (qkv, {"scale": scale, "bidirectional": True}), (-qkv[:, : heads.widths[0]], {"read_only": True})
        for x, options in layers:
            expected = REFERENCE.paged_attention(x, heads, rotation, rig.expected_cache, batch, window, **options)
            rig.check(rig.attend(x, rotation, batch, window, **options), expected)
    actual = rig.kernels.packed_attention(rig.place(qkv), heads, [2], rig.place(rotation), scale=scale)
    rig.check(actual, REFERENCE.packed_attention(qkv, heads, [2], rotation, scale=scale))


def test_more_splits_than_are_merged_at_once(device, monkeypatch):
    monkeypatch.setattr(paged_attention, "_MERGED_AT_ONCE", 16)
    rig = Rig(device, Heads(1, 1, 8), F16)
    rig.start(16, [261])
    rig.step([260])
    rig.step([1])


def test_a_group_wider_than_the_smallest_tile(device):
    rig = Rig(device, Heads(17, 1, 8), F32)
    rig.start(4, [6])
    rig.step([5])
    rig.step([1])


def test_padded_rows_and_a_wide_table_change_nothing(device):
    rig = Rig(device, Heads(3, 1, 8), F32)
    rig.kernels.target = replace(rig.kernels.target, processors=1)
    rig.start(4, [10])
    rig.step([9])
    (qkv, rotation), batch = rig.inputs(4), rig.batch([1])
    tables = torch.full((4, 64_000), 2**30, dtype=torch.int32)
    tables[0, :3], tables[1:, 0] = batch.block_tables[0, :3], 0
    slots = torch.cat([batch.slots, torch.zeros(3, dtype=torch.int64)])
    padded = PagedBatch(slots, torch.arange(5).int(), torch.tensor([10, 1, 1, 1]).int(), tables)
    first = Rotation(rotation.cos[:1], rotation.sin[:1])
    expected = REFERENCE.paged_attention(qkv[:1], rig.heads, first, rig.expected_cache, batch, None)
    rig.check(rig.attend(qkv, rotation, padded)[:1], expected)


def test_offsets_into_the_pool_pass_32_bits(device):
    """The pool is reserved, but only its last block is touched."""
    rig, blocks = Rig(device, Heads(1, 1, 16), F32), 2**23 + 1
    rig.start(16, [3], torch.ones(2, 1))
    rig.cache = rig.kernels.new_kv_cache(blocks, 16, rig.heads, torch.ones(2, 1))
    for count in (2, 1):
        (qkv, rotation), batch = rig.inputs(count), rig.batch([count])
        far = replace(batch, slots=batch.slots + (blocks - 2) * 16, block_tables=batch.block_tables + blocks - 2)
        expected = REFERENCE.paged_attention(qkv, rig.heads, rotation, rig.expected_cache, batch, None)
        rig.check(rig.attend(qkv, rotation, far), expected)


def test_scores_far_apart_do_not_overflow(device):
    rig = Rig(device, Heads(1, 1, 16), F32)
    rig.start(16, [141])
    for count in (140, 1):
        qkv, _ = rig.inputs(count)
        qkv[:, :16] = qkv[:, :16].round() * 1024
        qkv[:, 16:32] = 0
        qkv[:, 16] = torch.randint(-100, 100, (count,))
        rig.step([count], inputs=(qkv, Rotation(torch.ones(count, 8), torch.zeros(count, 8))))


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("scale", [1, 0.3])
def test_an_fp8_cache_rounds_as_torch_does(device, scale, native):
    exact = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (exact[1:] + exact[:-1]) / 2
    special = torch.tensor([1e-40, 464, 480, 1e30, 0, torch.inf, torch.nan])
    sizes = torch.cat([exact, ties, ties.nextafter(exact[1:]), ties.nextafter(exact[:-1]), special])
    values = torch.cat([sizes, -sizes])[None] * scale
    rig = Rig(device, Heads(8, 8, 128), F32)
    rig.kernels.target = rig.kernels.target if native else replace(rig.kernels.target, arch=80)
    rig.start(4, [1], torch.full((2, 8), float(scale)))
    # With one key, attention returns its value.
    actual = rig.attend(torch.cat([torch.zeros(1, 2048), values], 1), rig.inputs(1)[1], rig.batch([1]))
    expected = (values / scale).clamp(-448, 448).to(FP8).float() * scale
    assert_close(actual.cpu(), expected, atol=0, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize(
    ("heads", "dtype"),
    cases((Heads(0, 0, 8), F32), (Heads(9, 3, 72), F32), (Heads(4, 1, 128), F16), (Heads(3, 0, 8), F32)),
)
def test_norm_heads_matches_the_reference(device, heads, dtype):
    rig = Rig(device, heads, dtype)
    expected, scales = rig.inputs(9)[0], torch.randn(2, heads.size).to(dtype).float()
    actual = rig.place(expected)
    rig.kernels.norm_heads(actual, heads, *map(rig.place, scales), 1e-5, values=heads.kv > 1)
    REFERENCE.norm_heads(expected, heads, *scales, 1e-5, values=heads.kv > 1)
    rig.check(actual, expected)
