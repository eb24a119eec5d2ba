"""Each operation of the Triton back end, beside PyTorch's best equivalent and the device's limits."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import gpu_cases
from benchmarks.gpu_cases import BLOCK_SIZE, Call, paged_batch, random, rotation
from benchmarks.gpu_timing import Limits, device_seconds, dtype_on
from vlm.kernels import FP8, FP8_LARGEST, Draw, Experts, Heads, Kernels, select_kernels

_weight = gpu_cases.weight.__wrapped__  # uncached, so that each row frees its own


@dataclass(frozen=True)
class Row:
    name: str
    ours: Call
    pytorch: Call
    equivalent: str
    least_bytes: float
    flops: float = 0  # in bf16's terms: FP8 units do two for one
    graph: bool = True  # False if either side copies from the host


def _gate(y: Tensor) -> Tensor:
    gate, up = y.chunk(2, -1)
    return functional.silu(gate) * up


def linear(kernels: Kernels, form: str, tokens: int, rows: int, columns: int, gated: bool) -> Row:
    x, matrix = random(kernels, tokens, columns), random(kernels, rows, columns)
    weight, rate = _weight(kernels, form, rows, columns, gated), 1
    product, equivalent = partial(functional.linear, x, matrix), "bf16 linear"
    if form == "fp8-row" and x.is_cuda and kernels.target.has_fp8:
        narrow, ones = matrix.to(FP8).T, torch.ones(1, rows, device=x.device)

        def product() -> Tensor:
            scales = x.abs().amax(1, keepdim=True).float() / FP8_LARGEST
            return torch._scaled_mm((x / scales).to(FP8), narrow, scales, ones, out_dtype=x.dtype)

        equivalent, rate = "_scaled_mm", 2
    return Row(
        f"{'gated ' * gated}linear {form} {tokens}x{columns}x{rows}",
        partial(kernels.linear, x, weight, activation="silu" if gated else None),
        (lambda: _gate(product())) if gated else product,
        equivalent,
        weight.nbytes + x.nbytes + 2 * tokens * weight.out_features,
        2 * tokens * rows * columns / rate,
    )


def norm(kernels: Kernels, tokens: int, width: int) -> Row:
    x, update, scale = random(kernels, tokens, width), random(kernels, tokens, width), random(kernels, width)
    return Row(
        f"residual and norm {tokens}x{width}",
        partial(kernels.add_norm, x, update, scale, None, 1e-5),
        lambda: functional.rms_norm(x + update, [width], scale, 1e-5),
        "add, rms_norm",
        4 * x.nbytes,
    )


def experts(kernels: Kernels, tokens: int, width: int, inner: int) -> Row:
    """Two of eight, with an even load, which spares PyTorch all routing."""
    x, evenly = random(kernels, tokens, width), random(kernels, 8, tokens // 4, width)
    scores = ((torch.arange(tokens)[:, None] + torch.arange(8)) % 8).to(x)
    ups, downs = random(kernels, 8, 2 * inner, width), random(kernels, 8, width, inner)
    packed = Experts([kernels.pack(up, gated=True) for up in ups], [kernels.pack(down) for down in downs])
    return Row(
        f"experts {tokens}x{width}x{inner}",
        partial(kernels.experts, x, scores, packed, 2, "silu", None),
        lambda: _gate(evenly @ ups.mT) @ downs.mT,
        "bmm, no routing",
        ups.nbytes + downs.nbytes + 2 * x.nbytes,
        2 * 2 * tokens * 3 * width * inner,
    )


def _sdpa(kernels: Kernels, heads: Heads, sequences: int, queries: int, context: int, causal: bool) -> Call:
    q = random(kernels, sequences, heads.query, queries, heads.size)
    k, v = random(kernels, 2, sequences, heads.kv, context, heads.size)
    return partial(functional.scaled_dot_product_attention, q, k, v, is_causal=causal, enable_gqa=True)


def tower_attention(kernels: Kernels, heads: Heads, images: int, patches: int) -> Row:
    qkv = random(kernels, images * patches, sum(heads.widths))
    return Row(
        f"tower attention {images}x{patches}, heads of {heads.size}",
        partial(kernels.packed_attention, qkv, heads, [patches] * images, rotation(kernels, len(qkv), heads.size)),
        _sdpa(kernels, heads, images, patches, patches, False),
        "SDPA, no rotary",
        qkv.nbytes * 4 / 3,
        4 * images * patches**2 * heads.widths[0],
        graph=False,
    )


def paged_attention(kernels: Kernels, heads: Heads, sequences: int, context: int, decode: bool, fp8: bool) -> Row:
    def step(queries: int) -> Call:
        batch, _ = paged_batch(kernels.device, [queries] * sequences, [context] * sequences)
        qkv = random(kernels, queries * sequences, sum(heads.widths))
        return partial(kernels.paged_attention, qkv, heads, rotation(kernels, len(qkv), heads.size), cache, batch, None)

    scales = torch.ones(2, heads.kv, device=kernels.device) if fp8 else None
    cache = kernels.new_kv_cache(sequences * -(-context // BLOCK_SIZE), BLOCK_SIZE, heads, scales)
    step(context)()  # fills the cache
    queries = 1 if decode else context
    return Row(
        f"{'decode' if decode else 'prefill'} attention {sequences}x{context}{' FP8 KV' * fp8}",
        step(queries),
        _sdpa(kernels, heads, sequences, queries, context, not decode),
        "SDPA, no paging or rotary",
        cache.keys.nbytes + cache.values.nbytes + 4 * sequences * queries * heads.widths[0],
        (4 if decode else 2) * sequences * queries * context * heads.widths[0],
    )


def sample(kernels: Kernels, rows: int, vocabulary: int, top_p: float) -> Row:
    logits = 3 * random(kernels, rows, vocabulary, dtype=torch.float32)

    def pytorch() -> Tensor:
        shares = (logits / 0.7).softmax(1)
        if top_p == 1:
            return shares.div_(torch.empty_like(shares).exponential_()).argmax(1)
        shares, order = shares.sort(descending=True)
        shares.masked_fill_(shares.cumsum(1) - shares >= top_p, 0)
        return order.gather(1, shares.div_(torch.empty_like(shares).exponential_()).argmax(1, keepdim=True))

    ours = partial(kernels.sample, logits, [Draw(0.7, 0, top_p, 0, key) for key in range(rows)])
    equivalent = "softmax, sort" if top_p < 1 else "softmax"
    return Row(f"sample {rows}x{vocabulary}, top-p {top_p}", ours, pytorch, equivalent, logits.nbytes, graph=False)


def rows(kernels: Kernels, text: dict, batch: int, context: int) -> Iterator[Row]:
    width, inner = text["hidden_size"], text["intermediate_size"]
    heads = Heads(text["num_attention_heads"], text["num_key_value_heads"], text["head_dim"])
    for tokens in (1, batch, context):
        for form in gpu_cases.FORMS:
            yield linear(kernels, form, tokens, 2 * inner, width, gated=True)
            yield linear(kernels, form, tokens, width, inner, gated=False)
        yield norm(kernels, tokens, width)
    for tokens in (batch, context):
        yield experts(kernels, tokens, heads.widths[0], inner)
    tower_heads = max(1, heads.query // 2)
    for size in (64, 72):
        yield tower_attention(kernels, Heads(tower_heads, tower_heads, size), 4, context)
    for fp8 in (False, True):
        for sequences, decode in ((1, False), (1, True), (batch, True)):
            yield paged_attention(kernels, heads, sequences, context, decode, fp8)
    for count in (1, 4 * batch):
        for top_p in (1, 0.9):
            yield sample(kernels, count, text["vocab_size"], top_p)


@torch.inference_mode()
def report(device: torch.device, text: dict, batch: int, context: int, limits: Limits) -> None:
    kernels = select_kernels(device, dtype_on(device), "triton")
    print(f"\n| Operation | Ours, µs | PyTorch, µs | PyTorch's way | Speed-up | Share of the {limits.source} limit |")
    print("|---|--:|--:|---|--:|---|")
    for row in rows(kernels, text, batch, context):
        ours, theirs = (device_seconds(call, device, row.graph) for call in (row.ours, row.pytorch))
        floor, bound = max((row.least_bytes / limits.bandwidth, "bandwidth"), (row.flops / limits.flops, "arithmetic"))
        times = f"{ours * 1e6:.1f} | {theirs * 1e6:.1f} | {row.equivalent} | {theirs / ours:.2f}"
        print(f"| {row.name} | {times} | {floor / ours:.0%} of {bound} |", flush=True)
