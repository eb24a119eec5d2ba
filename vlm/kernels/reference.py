"""Every operation in plain PyTorch, on any device. The other back ends are tested against this one."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from vlm.architecture import Activation, Heads
from vlm.kernels.formats import FP8, FP8_LARGEST, Matrix, QuantizedMatrix, dtype_name
from vlm.kernels.interface import (
    DeltaRule,
    Draw,
    GateActivation,
    Kernels,
    KVCache,
    PagedBatch,
    Rotation,
    StateBatch,
    Weight,
)

_ACTIVATIONS: dict[GateActivation | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "sigmoid": torch.sigmoid,
}
_LOW_32 = 0xFFFFFFFF
_MAX_SCORES = 2**26  # at a time: with a mask, PyTorch may hold them all in memory


class ReferenceKernels(Kernels):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        # Most CPUs only emulate 16-bit arithmetic, slowly.
        self.activation_dtype = torch.float32 if device.type == "cpu" else dtype

    def describe(self) -> str:
        return f"PyTorch reference on {self.device}"

    def pack(self, matrix: Matrix, bias: Tensor | None = None, *, gated: bool = False) -> Weight:
        """Every matrix is held as floats, so this back end serves any format that `dequantize` does."""

        def place(tensor: Tensor) -> Tensor:
            return tensor.to(self.device, self.activation_dtype, copy=True).contiguous()

        if isinstance(matrix, QuantizedMatrix):
            matrix = matrix.rounded(self.device).dequantize()
        else:
            matrix = matrix.to(self.dtype)
        rows, columns = matrix.shape
        bias = None if bias is None else place(bias.to(self.dtype))
        outputs = rows // 2 if gated else rows
        return Weight(dtype_name(self.activation_dtype), outputs, columns, gated, place(matrix), bias)

    def packed_bytes(self, matrix: Matrix) -> int:
        return matrix.shape.numel() * self.activation_dtype.itemsize

    def lookup(self, weight: Weight, rows: Tensor) -> Tensor:
        return weight.data[rows]

    def linear(
        self, x: Tensor, weight: Weight, *, activation: Activation | None = None, residual: Tensor | None = None
    ) -> Tensor:
        y = functional.linear(x, weight.data, weight.bias)
        activate, width = _ACTIVATIONS[activation], weight.out_features
        y = activate(y[:, :width]) * y[:, width:] if weight.gated else activate(y)
        return y if residual is None else y + residual

    def norm(self, x: Tensor, scale: Tensor, shift: Tensor | None, eps: float) -> Tensor:
        if shift is None:
            return functional.rms_norm(x.float(), scale.shape, eps=eps).to(x.dtype) * scale
        return functional.layer_norm(x, scale.shape, scale, shift, eps)

    def norm_heads(
        self, qkv: Tensor, heads: Heads, query_scale: Tensor, key_scale: Tensor, eps: float, *, values: bool = False
    ) -> None:
        scales = [query_scale, key_scale, *[torch.ones_like(key_scale)] * values]
        for part, scale in zip(qkv.split(list(heads.widths), dim=1), scales, strict=False):
            part.copy_(ReferenceKernels.norm(self, part.unflatten(1, (-1, heads.size)), scale, None, eps).flatten(1))

    def add(self, x: Tensor, y: Tensor | None, scale: float = 1.0) -> Tensor:
        return (x if y is None else x + y) * scale

    def gate(self, x: Tensor, gates: Tensor, activation: GateActivation | None) -> Tensor:
        return x * _ACTIVATIONS[activation](gates)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return ((x.float() / cap).tanh() * cap).to(x.dtype)

    def packed_attention(
        self,
        qkv: Tensor,
        heads: Heads,
        lengths: Sequence[int],
        rotation: Rotation | None,
        *,
        scale: float | None = None,
    ) -> Tensor:
        if heads.query == 0:
            return qkv
        sequences = (part.split(list(lengths)) for part in _split_heads(qkv, heads, rotation))
        return torch.cat([_attend(q, k, v, None, scale) for q, k, v in zip(*sequences, strict=True)])

    def paged_attention(
        self,
        qkv: Tensor,
        heads: Heads,
        rotation: Rotation,
        cache: KVCache,
        batch: PagedBatch,
        window: int | None,
        *,
        scale: float | None = None,
        bidirectional: bool = False,
        read_only: bool = False,
    ) -> Tensor:
        if heads.query == 0:
            return qkv
        queries, keys, values = _split_heads(qkv, Heads(heads.query, 0, heads.size) if read_only else heads, rotation)
        if not read_only:
            _write_cache(cache, batch.slots, keys, values)
        starts, outputs = batch.query_starts.tolist(), []
        for sequence, length in enumerate(batch.context_lengths.tolist()):
            tokens = slice(starts[sequence], starts[sequence + 1])
            if not len(q := queries[tokens]):
                continue
            own = torch.arange(length - len(q), length, device=self.device)
            last = batch.last_visible[tokens] if bidirectional and batch.last_visible is not None else own
            context = torch.arange(max(0, length - len(q) - window + 1) if window else 0, length, device=self.device)
            blocks = batch.block_tables[sequence, context // cache.block_size].long()
            slots = blocks * cache.block_size + context % cache.block_size
            k, v = (part.to(q.dtype) for part in _read_cache(cache, slots))
            piece = max(1, _MAX_SCORES // (heads.query * max(1, length)))
            for part, positions, ends in zip(q.split(piece), own.split(piece), last.split(piece), strict=True):
                visible = (context <= ends[:, None]) & (positions[:, None] - context < (window or length))
                outputs.append(_attend(part, k, v, visible, scale))
        return torch.cat(outputs)

    def delta_rule(self, x: Tensor, steps: Tensor, rule: DeltaRule, states: Tensor, batch: StateBatch) -> Tensor:
        out = x.new_empty(len(x), rule.heads.widths[2])
        starts, write_slots = batch.query_starts.tolist(), batch.write_slots.tolist()
        for sequence, slot in enumerate(batch.read_slots.tolist() if out.numel() else []):
            state = states[slot] if slot >= 0 else states.new_zeros(rule.heads.state_size)
            for token in range(starts[sequence], starts[sequence + 1]):
                out[token], state = _delta_step(x[token].float(), steps[token].float(), rule, state)
                if write_slots[token] >= 0:
                    states[write_slots[token]] = state
        return out

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        return torch.stack([_scores(row, draw).argmax() for row, draw in zip(logits, draws, strict=True)])

    def _empty_cache(self, format: str, blocks: int, block_size: int, heads: Heads) -> Tensor:
        dtype = FP8 if format == "fp8" else self.dtype
        return torch.empty(blocks * block_size, heads.kv, heads.size, dtype=dtype, device=self.device)


def _write_cache(cache: KVCache, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    for index, (pool, new) in enumerate([(cache.keys, keys), (cache.values, values)]):
        if cache.format == "fp8":
            rounded = (new / _head_scales(cache)[index]).clamp(-FP8_LARGEST, FP8_LARGEST).to(FP8)
            pool.view(torch.uint8)[slots] = rounded.view(torch.uint8)
        else:
            pool[slots] = new.to(pool.dtype)


def _read_cache(cache: KVCache, slots: Tensor) -> list[Tensor]:
    """The keys and the values in these slots."""
    if cache.format != "fp8":
        return [cache.keys[slots], cache.values[slots]]
    pools = zip((cache.keys, cache.values), _head_scales(cache), strict=True)
    return [pool.view(torch.uint8)[slots].view(FP8).float() * scales for pool, scales in pools]


def _head_scales(cache: KVCache) -> Tensor:
    assert cache.scales is not None
    return cache.scales[:, :, None]


def _split_heads(qkv: Tensor, heads: Heads, rotation: Rotation | None) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = (part.unflatten(1, (-1, heads.size)) for part in qkv.split(list(heads.widths), dim=1))
    if rotation and rotation.query_gain is not None:
        q = (q * rotation.query_gain[:, None, None]).to(q.dtype)
    return (q, k, v) if rotation is None else (_rotate(q, rotation), _rotate(k, rotation), v)


def _rotate(x: Tensor, rotation: Rotation) -> Tensor:
    pairs = rotation.cos.shape[1]
    first, second, rest = x.float().split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    cos, sin = rotation.cos[:, None], rotation.sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(x.dtype)


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scale: float | None) -> Tensor:
    q, k, v = (part.transpose(0, 1)[None] for part in (q, k, v))
    attended = functional.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
    return attended[0].transpose(0, 1).flatten(1)


def _delta_step(x: Tensor, steps: Tensor, rule: DeltaRule, state: Tensor) -> tuple[Tensor, Tensor]:
    """One token's output, and the state after it."""
    heads = rule.heads
    matrices, earlier = state.tensor_split([heads.value * heads.key_size * heads.value_size])
    (inputs, gates), (strengths, times) = x.tensor_split([heads.channels]), steps.chunk(2)
    window = torch.cat([earlier, inputs]).view(heads.taps, -1)
    q, k, v = functional.silu((window * rule.convolution).sum(0)).split(list(heads.widths[:3]))
    q, k = (part.view(heads.key, -1, 1).repeat_interleave(heads.value // heads.key, 0) for part in (q, k))
    q, k = (part * (part.square().sum(1, keepdim=True) + 1e-6).rsqrt() for part in (q, k))
    decay = (-rule.decay_rates * functional.softplus(times + rule.time_bias)).exp()
    matrices = matrices.view(heads.value, heads.key_size, -1) * decay[:, None, None]
    change = (v.view(heads.value, -1) - (matrices * k).sum(1)) * strengths.sigmoid()[:, None]
    matrices = matrices + k * change[:, None]
    answers = (matrices * q).sum(1) * heads.key_size**-0.5
    normed = functional.rms_norm(answers, (heads.value_size,), rule.norm_scale, rule.norm_eps)
    return normed.flatten() * functional.silu(gates), torch.cat([matrices.flatten(), window[1:].flatten()])


def _scores(logits: Tensor, draw: Draw) -> Tensor:
    """Scores whose largest is a sample.

    Gumbel noise belongs to each token, so a rounding error in the logits changes the choice only at a near tie.
    Inverting the cumulative sum would let the error move every boundary.
    """
    if draw.temperature == 0:
        return logits
    scaled = (logits - logits.max()) / draw.temperature
    if 0 < draw.top_k < len(scaled):
        scaled = scaled.masked_fill(scaled < scaled.topk(draw.top_k).values[-1], -torch.inf)
    if draw.top_p < 1:
        ordered = scaled.sort(descending=True).values
        mass = ordered.double().softmax(0)
        last_kept = (mass.cumsum(0) - mass < draw.top_p).sum() - 1
        scaled = scaled.masked_fill(scaled < ordered[last_kept], -torch.inf)
    if draw.min_p > 0:
        scaled = scaled.masked_fill(scaled.exp() < draw.min_p, -torch.inf)
    tokens = torch.arange(len(scaled), device=scaled.device)
    bits = _mix(_mix(tokens ^ (draw.key & _LOW_32)) ^ (draw.key >> 32))
    uniform = ((bits >> 9).float() + 0.5) / 2**23
    return scaled - (-uniform.log()).log()


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, in int64 because torch has few unsigned operations."""
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _LOW_32
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _LOW_32
    return x ^ (x >> 16)
