import pytest
import torch

from vlm.kernels import Heads, PagedBatch, Rotation

WIDTH, HEADS, MAX_ROWS, BLOCKS_PER_ROW, LAYERS = 40, Heads(4, 2, 8), 9, 3, 6


class Decoder:
    """A decode step over static tensors, which doubles its attention's output through `call` if `reduced`."""

    def __init__(self, kernels, reduced):
        torch.manual_seed(0)
        self.kernels, self.reduced, self.calls, self.addresses = kernels, reduced, 0, set()
        self.qkv = kernels.pack(torch.randn(sum(HEADS.widths), WIDTH) / 6)
        self.out = kernels.pack(torch.randn(WIDTH, HEADS.widths[0]) / 6)
        self.mlp = kernels.pack(torch.randn(2 * WIDTH, WIDTH) / 6, gated=True)
        self.scale, self.head_scales, self.gain = torch.randn(WIDTH), torch.randn(2, HEADS.size), torch.empty(MAX_ROWS)
        self.caches = [kernels.new_kv_cache(MAX_ROWS * BLOCKS_PER_ROW, 4, HEADS) for _ in range(LAYERS)]
        self.hidden, self.angles = torch.empty(MAX_ROWS, WIDTH), torch.empty(2, MAX_ROWS, HEADS.size // 2)
        self.slots, self.lengths = torch.empty(MAX_ROWS, dtype=torch.int64), torch.zeros(MAX_ROWS, dtype=torch.int32)
        self.starts = torch.arange(MAX_ROWS + 1).int()
        self.tables = torch.arange(MAX_ROWS * BLOCKS_PER_ROW).int().view(MAX_ROWS, -1)

    def advance(self, rows, seed):
        torch.manual_seed(seed)
        self.hidden.normal_()
        self.angles.normal_()
        self.gain.uniform_(1, 2)
        self.slots[:] = self.tables[:, 0] * 4 + self.lengths
        self.lengths[:rows] += 1

    def step(self, rows):
        k, x = self.kernels, self.hidden[:rows]
        rotation = Rotation(self.angles[0, :rows], self.angles[1, :rows], self.gain[:rows])
        batch = PagedBatch(self.slots[:rows], self.starts[: rows + 1], self.lengths[:rows], self.tables[:rows])
        for cache in self.caches:
            qkv = k.linear(k.norm(x, self.scale, None, 1e-5), self.qkv)
            k.norm_heads(qkv, HEADS, *self.head_scales, 1e-5)
            x = self.reduce(k.linear(k.paged_attention(qkv, HEADS, rotation, cache, batch, None), self.out, residual=x))
            x = k.linear(k.norm(x, self.scale, None, 1e-5), self.mlp, activation="silu", residual=x)
        return x

    def reduce(self, y):
        def double():
            self.calls += 1
            self.addresses.add(y.data_ptr())
            y.mul_(2)

        if self.reduced:
            self.kernels.call(double)
        return y


@pytest.mark.parametrize("reduced", [False, True])
def test_a_captured_step_equals_the_eager_one(kernels, reduced):
    torch.set_num_threads(2)
    eager, captured = Decoder(kernels, reduced), Decoder(kernels, reduced)
    replay = kernels.capture(captured.step, MAX_ROWS)
    for seed, rows in enumerate([3, 3, 1, 9, 3, 1, 8, 9]):
        eager.advance(rows, seed)
        captured.advance(rows, seed)
        assert torch.equal(replay(rows), eager.step(rows))
        assert captured.calls == eager.calls
    assert len(captured.addresses) <= 3, "layers and row counts should share buffers"


def test_a_replay_checks_indices_anew(kernels):
    decoder = Decoder(kernels, reduced=False)
    replay = kernels.capture(decoder.step, MAX_ROWS)
    decoder.advance(2, 0)
    replay(2)
    decoder.tables[1, 0] = 1000
    with pytest.raises(IndexError, match="block is outside"):
        replay(2)
    with pytest.raises(ValueError, match="up to 9 rows"):
        replay(10)


def test_a_failed_recording_leaves_the_kernels_eager(kernels):
    weight = kernels.pack(torch.eye(4))
    with pytest.raises(ValueError, match="x must have shape"):
        kernels.capture(lambda rows: kernels.linear(torch.ones(rows, 5), weight), 2)(1)
    assert torch.equal(kernels.linear(torch.ones(1, 4), weight), torch.ones(1, 4))
