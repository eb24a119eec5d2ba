"""Time each native CPU kernel against this machine's limits, and beside PyTorch in float32.

    python benchmarks/cpu_kernels.py [WORD ...]    # only the cases whose names have one of the words

A kernel's limit is the longer of two times: its multiply-adds at the peak rate, and its weights or cache at the
rate that memory is read. A shared machine's rates change by the second, so they are probed before each turn of
each case, and a share is the median over the turns.
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_float, c_int64, c_void_p
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from vlm.cli.values import positive
from vlm.kernels import (
    Activation,
    DeltaHeads,
    DeltaRule,
    Draw,
    Experts,
    Heads,
    Kernels,
    PagedBatch,
    Rotation,
    StateBatch,
    Weight,
    select_kernels,
)
from vlm.kernels.cpu import choose_isa
from vlm.kernels.cpu.library import Library
from vlm.kernels.cpu.memory import WeightArena
from vlm.kernels.cpu.weights import FORMATS
from vlm.kernels.formats import FP8, QuantizedMatrix

COLD_BYTES = 256 << 20  # weights and caches are cycled through this much memory, so they come from outside the caches
BLOCK_SIZE = 16
UNITS = ("Peak, GFLOP/s", "Integer peak, GOP/s", "Read, GB/s")
DECODER_HEADS = Heads(9, 3, 64)

Quantization = Literal["", "int8", "fp8"]  # empty for bfloat16
Run = Callable[[], object]


@dataclass(frozen=True)
class Case:
    name: str
    multiply_adds: int
    bytes: int  # of weights and caches
    prepare: Callable[[Kernels], Run]
    integer_multiply_adds: int = 0  # how many of `multiply_adds` are


def mean_time(run: Run, seconds: float = 0.05) -> float:
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        run()
        count += 1
    return elapsed / count


class Rates(NamedTuple):
    """In a second, on all threads."""

    multiply_adds: float
    integer_multiply_adds: float
    bytes: float

    def least_time(self, case: Case) -> float:
        integer = case.integer_multiply_adds
        arithmetic = (case.multiply_adds - integer) / self.multiply_adds + integer / self.integer_multiply_adds
        return max(arithmetic, case.bytes / self.bytes)


def rate_probe() -> Callable[[], Rates]:
    library = Library(choose_isa())
    multiply_adds, read, threads = library.native.vlm_multiply_adds, library.native.vlm_read, library.threads
    multiply_adds.argtypes, multiply_adds.restype = [c_int64, c_int64], c_int64
    read.argtypes, read.restype = [c_void_p, c_int64], c_float
    rounds, data = 5_000_000, WeightArena().empty((threads, COLD_BYTES // 4 // threads), torch.float32).fill_(1)
    pool = ThreadPoolExecutor(threads)

    def peak(format: str) -> float:
        compute = partial(multiply_adds, rounds, FORMATS[format].code)
        return sum(pool.map(lambda _: compute() / mean_time(compute), range(threads)))

    def probe() -> Rates:
        for _ in range(2):  # until the kernels' threads stop spinning, and these have a core each
            peak("float32")
        reading = sum(pool.map(lambda part: part.nbytes / mean_time(partial(read, part.data_ptr(), len(part))), data))
        return Rates(peak("bfloat16x2" if library.has_bfloat16_dot else "float32"), peak("int8"), reading)

    return probe


def measure(run: Run, probe: Callable[[], Rates], turns: int) -> list[tuple[Rates, float]]:
    """The machine's rates and the time of `run`, in turns."""
    run()
    return [(probe(), mean_time(run)) for _ in range(turns)]


def copies(size: int) -> range:
    return range(min(-(-COLD_BYTES // size), 400))


def pack(
    kernels: Kernels,
    matrix: Tensor,
    bias: Tensor | None = None,
    *,
    gated: bool = False,
    quantization: Quantization = "",
) -> Weight:
    return kernels.pack(
        QuantizedMatrix.from_floats(quantization, matrix) if quantization else matrix, bias, gated=gated
    )


def linear(
    name: str,
    rows: int,
    inputs: int,
    outputs: int,
    activation: Activation | None = None,
    *,
    bias: bool = False,
    quantization: Quantization = "",
) -> Case:
    gated = activation == "silu"
    height = outputs * (1 + gated)
    work, size = rows * inputs * height, (1 if quantization else 2) * inputs * height

    def prepare(kernels: Kernels) -> Run:
        matrix, x = torch.empty(height, inputs).uniform_(-0.05, 0.05).bfloat16(), torch.randn(rows, inputs)
        biases = torch.randn(height) if bias else None
        weights = itertools.cycle(
            [pack(kernels, matrix, biases, gated=gated, quantization=quantization) for _ in copies(size)]
        )
        return lambda: kernels.linear(x, next(weights), activation=activation)

    return Case(
        f"{quantization} {name} {rows}x{inputs}x{height}".strip(), work, size, prepare, work * (quantization == "int8")
    )


def experts(rows: int, quantization: Quantization) -> Case:
    """Qwen3-VL-30B's: 8 of 128. Tokens choose anew in each call, so that weights come from memory."""
    count, chosen, width, inner = 128, 8, 2048, 768
    scores = torch.rand(64, rows, count, generator=torch.Generator().manual_seed(0))
    used = sum(len(each.topk(chosen).indices.unique()) for each in scores) / len(scores)

    def prepare(kernels: Kernels) -> Run:
        matrix, x = torch.empty(2 * inner, width).uniform_(-0.05, 0.05).bfloat16(), torch.randn(rows, width)
        ups = [pack(kernels, matrix, gated=True, quantization=quantization) for _ in range(count)]
        downs = [pack(kernels, matrix[:inner].T, quantization=quantization) for _ in range(count)]
        mixture, routings = Experts(ups, downs), itertools.cycle(scores)
        return lambda: kernels.experts(x, next(routings), mixture, chosen, "silu", x)

    work, size = rows * chosen * 3 * inner * width, int(used * 3 * inner * width * (1 if quantization else 2))
    return Case(f"{quantization} experts {rows}".strip(), work, size, prepare, work * (quantization == "int8"))


def delta_rule(sequences: int, tokens: int) -> Case:
    """Qwen3.5-4B's. States are read and written, and count once. The arithmetic is float32, unlike the peak's."""
    heads, rows = DeltaHeads(16, 32, 128, 128, 4), sequences * tokens
    size = 4 * sequences * heads.state_size

    def prepare(kernels: Kernels) -> Run:
        rule = DeltaRule(heads, torch.randn(4, heads.channels), torch.rand(32), torch.randn(32), torch.ones(128), 1e-6)
        slots, writes = torch.arange(sequences + 1).int(), torch.full((rows,), -1).int()
        writes[tokens - 1 :: tokens] = slots[:-1]
        batch, x = StateBatch(slots * tokens, slots[:-1], writes), torch.randn(rows, sum(heads.widths))
        states = itertools.cycle([torch.zeros(sequences, heads.state_size) for _ in copies(size)])
        steps = torch.randn(rows, 2 * heads.value)
        # Both inputs are overwritten, so each call takes copies.
        return lambda: kernels.delta_rule(kernels.add(x, None), kernels.add(steps, None), rule, next(states), batch)

    return Case(f"delta rule {sequences}x{tokens}", 4 * rows * 32 * 128 * 128, size, prepare)


def tower_attention(name: str, tokens: int, heads: Heads, windows: int = 1) -> Case:
    def prepare(kernels: Kernels) -> Run:
        return partial(
            kernels.packed_attention, torch.randn(windows * tokens, sum(heads.widths)), heads, [tokens] * windows, None
        )

    return Case(f"{name} attention {windows}x{tokens}", 2 * windows * tokens * tokens * heads.widths[0], 0, prepare)


class Paged:
    """Sequences of equal length, in caches full of random keys and values."""

    def __init__(self, kernels: Kernels, heads: Heads, sequences: int, tokens: int, context: int, layers: int) -> None:
        blocks = -(-context // BLOCK_SIZE)
        tables = torch.arange(sequences * blocks).view(sequences, blocks)
        slots = (tables[:, :1] * BLOCK_SIZE + torch.arange(context - tokens, context)).flatten()
        starts, lengths = torch.arange(sequences + 1) * tokens, torch.full((sequences,), context)
        self.batch = PagedBatch(slots, starts.int(), lengths.int(), tables.int())
        angles = torch.rand(sequences * tokens, heads.size // 2)
        self.rotation = Rotation(angles.cos(), angles.sin())
        self.caches = [kernels.new_kv_cache(sequences * blocks, BLOCK_SIZE, heads) for _ in range(layers)]
        noise = torch.randn_like(self.caches[0].keys)
        for cache in self.caches:
            cache.keys.copy_(noise)
            cache.values.copy_(noise)


def paged_attention(name: str, heads: Heads, sequences: int, tokens: int, context: int) -> Case:
    size = 4 * sequences * context * heads.widths[1]

    def prepare(kernels: Kernels) -> Run:
        paged = Paged(kernels, heads, sequences, tokens, context, len(copies(size)))
        qkv, caches = torch.randn(sequences * tokens, sum(heads.widths)), itertools.cycle(paged.caches)
        return lambda: kernels.paged_attention(qkv, heads, paged.rotation, next(caches), paged.batch, None)

    pairs = sequences * tokens * (2 * context - tokens + 1) // 2
    return Case(f"{name} attention {sequences}x{tokens} of {context}", 2 * pairs * heads.widths[0], size, prepare)


@dataclass(frozen=True)
class Decoder:
    name: str
    layers: int
    width: int
    heads: Heads
    inner: int
    vocabulary: int


SMOLVLM = Decoder("256M", 30, 576, DECODER_HEADS, 1536, 49280)
QWEN3_VL = Decoder("4B", 36, 2560, Heads(32, 8, 128), 9728, 151936)


def whole_step(model: Decoder, sequences: int, tokens: int, context: int, quantization: Quantization) -> Case:
    """A captured step on `tokens` of each sequence. Beside FP8 layers the head is of bfloat16."""
    heads, width, rows = model.heads, model.width, sequences * tokens
    shapes = [(sum(heads.widths), width), (width, heads.widths[0]), (2 * model.inner, width), (width, model.inner)]
    head_format: Quantization = "" if quantization == "fp8" else quantization

    def prepare(k: Kernels) -> Run:
        matrices = [(torch.randn(shape) / 50).bfloat16() for shape in shapes]
        layer = [pack(k, matrix, gated=index == 2, quantization=quantization) for index, matrix in enumerate(matrices)]
        arena = WeightArena()
        weights = [
            [
                replace(weight, data=arena.empty(weight.data.shape, weight.data.dtype).copy_(weight.data))
                for weight in layer
            ]
            for _ in range(model.layers)
        ]
        head = pack(k, matrices[0][:1].expand(model.vocabulary, -1), quantization=head_format)
        paged = Paged(k, heads, sequences, tokens, context, model.layers)
        hidden, scale = torch.randn(rows, width), torch.ones(width)

        def step(_: int) -> Tensor:
            x = hidden
            for (qkv, out, up, down), cache in zip(weights, paged.caches, strict=True):
                y = k.linear(k.norm(x, scale, None, 1e-5), qkv)
                y = k.paged_attention(y, heads, paged.rotation, cache, paged.batch, None)
                x = k.linear(y, out, residual=x)
                x = k.linear(k.linear(k.norm(x, scale, None, 1e-5), up, activation="silu"), down, residual=x)
            return k.linear(k.norm(x[:sequences], scale, None, 1e-5), head)

        return partial(k.capture(step, rows), rows)

    in_layers, in_head = model.layers * sum(height * width for height, width in shapes), model.vocabulary * width
    products = rows * in_layers + sequences * in_head
    pairs = model.layers * rows * (2 * context - tokens + 1) // 2
    size = (1 if quantization else 2) * in_layers + (1 if head_format else 2) * in_head
    return Case(
        f"{quantization} {model.name} step {sequences}x{tokens} of {context}".strip(),
        products + 2 * pairs * heads.widths[0],
        size + 4 * model.layers * sequences * context * heads.widths[1],
        prepare,
        products * (quantization == "int8"),
    )


def other_cases() -> Iterator[Case]:
    """Those that neither limit describes."""
    x, logits = torch.randn(1024, 768), torch.randn(1, 49280) * 3
    yield Case("norm 1024x768", 0, 0, lambda k: partial(k.norm, x, x[0], x[1], 1e-6))
    embedding = torch.ones(49280, 576, dtype=torch.bfloat16)
    yield Case("pack 49280x576", 0, 0, lambda k: partial(pack, k, embedding))
    yield Case("int8 pack 49280x576", 0, 0, lambda k: partial(pack, k, embedding, quantization="int8"))
    codes = QuantizedMatrix("fp8", embedding.to(FP8), torch.ones(len(embedding), 1))
    yield Case("fp8 pack 49280x576", 0, 0, lambda k: partial(k.pack, codes))
    draws = {"greedy": Draw(0, 0, 1, 0, 1), "plain": Draw(1, 0, 1, 0, 1), "top-p": Draw(1, 0, 0.9, 0, 1)}
    for name, draw in draws.items():
        yield Case(f"sample {name}", 0, 0, lambda k, draw=draw: partial(k.sample, logits, [draw]))


def products(quantization: Quantization) -> Iterator[Case]:
    product = partial(linear, quantization=quantization)
    yield product("tower qkv", 1024, 768, 2304, bias=True)
    yield product("tower out", 1024, 768, 768, bias=True)
    yield product("tower up", 1024, 768, 3072, "gelu_tanh", bias=True)
    yield product("tower down", 1024, 3072, 768, bias=True)
    for rows in (1, 8, 16, 66, 512):
        yield product("decoder up", rows, 576, 1536, "silu")
        yield product("decoder down", rows, 1536, 576)
    for rows in (1, 16):
        yield product("decoder head", rows, 576, 49280)
    for rows, context in ((1, 50), (1, 500), (1, 8000), (4, 100), (8, 250), (16, 100)):
        yield whole_step(SMOLVLM, rows, 1, context, quantization)
    for sequences, tokens, context in ((1, 1, 500), (16, 1, 100), (1, 512, 512)):
        yield whole_step(QWEN3_VL, sequences, tokens, context, quantization)
    for rows in (1, 16, 512, 2048):
        yield experts(rows, quantization)
    for rows in (1, 16, 256):
        yield product("pixtral qkv", rows, 5120, 6144)
        yield product("pixtral down", rows, 14336, 5120)


def cases() -> Iterator[Case]:
    for quantization in get_args(Quantization):
        yield from products(quantization)
    yield tower_attention("tower", 1024, Heads(12, 12, 64))
    for shape in ((1, 512, 512), (1, 256, 4000), (1, 1, 8000), (16, 1, 500)):
        yield paged_attention("decoder", DECODER_HEADS, *shape)
    yield paged_attention("pixtral", Heads(32, 8, 128), 1, 512, 1024)
    yield paged_attention("pixtral", Heads(32, 8, 128), 1, 1, 4000)
    yield tower_attention("siglip", 4096, Heads(16, 16, 72))
    yield tower_attention("qwen2.5", 64, Heads(16, 16, 80), windows=64)
    for heads in (Heads(8, 4, 256), Heads(8, 1, 512)):
        for shape in ((1, 512, 2048), (1, 1, 4000)):
            yield paged_attention(f"gemma {heads.size}", heads, *shape)
    for shape in ((1, 1), (16, 1), (1, 512)):
        yield delta_rule(*shape)
    yield from other_cases()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--turns", type=positive, default=9, help="for each case (default: 9)")
    parser.add_argument("--no-torch", action="store_true", help="leave PyTorch out")
    args = parser.parse_args()

    native = select_kernels(torch.device("cpu"), torch.bfloat16, "native")
    reference = select_kernels(torch.device("cpu"), torch.float32, "reference")
    probe, probed = rate_probe(), []
    print(f"{native.describe()}\n\n{'':36}{'ms':>9}{'GFLOP/s':>9}{'GB/s':>7}{'of limit':>10}{'torch ms':>10}")
    for case in cases():
        if args.words and not any(word in case.name for word in args.words):
            continue
        turns = measure(case.prepare(native), probe, args.turns)
        probed += [rates for rates, _ in turns]
        seconds = median(seconds for _, seconds in turns)
        share = median(rates.least_time(case) / seconds for rates, seconds in turns)
        speeds = f"{2 * case.multiply_adds / seconds / 1e9:9.1f}{case.bytes / seconds / 1e9:7.1f}{share:10.0%}"
        beside = ""
        if not (args.no_torch or QWEN3_VL.name in case.name):  # as float32, its weights would take 16 GB
            run = case.prepare(reference)
            beside = f"{median(mean_time(run) for _ in range(args.turns)) * 1e3:10.3f}"
        print(f"{case.name:36}{seconds * 1e3:9.3f}{speeds if share else '':26}{beside}", flush=True)
    print()
    for unit, scale, rates in zip(UNITS, (2e-9, 2e-9, 1e-9), zip(*probed, strict=True), strict=False):
        print(f"{unit}: {median(rates) * scale:.0f} ({min(rates) * scale:.0f}-{max(rates) * scale:.0f})")


if __name__ == "__main__":
    main()
