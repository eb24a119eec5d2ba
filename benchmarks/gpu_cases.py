"""The back end's operations at real shapes. Each case prepares its inputs for some size, and returns the call."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from vlm.kernels import (
    FP8,
    DeltaHeads,
    DeltaRule,
    Draw,
    Experts,
    Heads,
    Kernels,
    PagedBatch,
    QuantizedMatrix,
    Rotation,
    StateBatch,
    Weight,
)
from vlm.kernels.formats import ENCODINGS
from vlm.kernels.logit_rules import SampledRow, SequenceRules

HIDDEN, MLP, VOCABULARY, HEADS = 5120, 14336, 131072, Heads(32, 8, 128)
BLOCK_SIZE = 16
Call = Callable[[], object]
# The format, the group and the scales' type: as AWQ, GPTQ with activation order, NVFP4 and `--quantization int4`.
FOUR_BIT_FORMS = {
    "int4-zeros": ("int4", 128, torch.float16),
    "int4-ordered": ("int4", 32, torch.float16),
    "fp4": ("fp4", 16, FP8),
    "normal4": ("normal4", 128, torch.bfloat16),
}


@dataclass(frozen=True)
class Case:
    prepare: Callable[[Kernels, int], Call]
    largest: int = 16384  # size: tokens, or sequences for a decode


def random(kernels: Kernels, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    make = torch.empty if kernels.device.type == "meta" else torch.randn
    return make(shape, device=kernels.device, dtype=dtype or kernels.activation_dtype)


@cache
def weight(kernels: Kernels, form: str, rows: int, columns: int, gated: bool = False, bias: bool = False) -> Weight:
    matrix, biases = random(kernels, rows, columns), random(kernels, rows) if bias else None
    if form.startswith("fp8"):
        group = 128 if form == "fp8-block" else 0
        scales = random(kernels, rows, columns // (group or columns), dtype=torch.float32).sigmoid() * columns**-0.5
        return kernels.pack(QuantizedMatrix("fp8", matrix.to(FP8), scales, group), biases, gated=gated)
    if form in FOUR_BIT_FORMS:
        return kernels.pack(four_bit_matrix(kernels, form, rows, columns), biases, gated=gated)
    matrix *= columns**-0.5
    return kernels.pack(QuantizedMatrix.from_floats(form, matrix) if form == "int8" else matrix, biases, gated=gated)


def four_bit_matrix(kernels: Kernels, form: str, rows: int, columns: int) -> QuantizedMatrix:
    format, group, scale_type = FOUR_BIT_FORMS[form]
    codes = partial(torch.randint, 16, device=kernels.device, dtype=torch.uint8)
    scales = random(kernels, rows, columns // group, dtype=torch.float32).sigmoid()
    size = columns**-0.5 / max(ENCODINGS[format].levels)
    if format == "fp4":
        factors = scales.new_full([rows], size)
        return QuantizedMatrix(format, codes((rows, columns)), scales.to(scale_type), group, factors=factors)
    matrix = QuantizedMatrix(format, codes((rows, columns)), (scales * size).to(scale_type), group)
    if form == "int4-ordered":
        matrix = replace(matrix, column_groups=torch.randperm(columns) // group)
    return replace(matrix, zeros=codes(scales.shape).to(torch.int8) - 8) if format == "int4" else matrix


def decoder_linears(form: str, kernels: Kernels, tokens: int) -> Call:
    x, attended, hidden = (random(kernels, tokens, width) for width in (HIDDEN, HEADS.widths[0], MLP))
    return lambda: (
        kernels.linear(x, weight(kernels, form, sum(HEADS.widths), HIDDEN)),
        kernels.linear(attended, weight(kernels, form, HIDDEN, HEADS.widths[0])),
        kernels.linear(x, weight(kernels, form, 2 * MLP, HIDDEN, gated=True), activation="silu"),
        kernels.linear(hidden, weight(kernels, form, HIDDEN, MLP)),
    )


def fp8_fusions(kernels: Kernels, tokens: int) -> Call:
    """The MLP's width as in Pixtral, in a tower, and past one block of the gate's kernel."""
    x, update, scale = random(kernels, tokens, HIDDEN), random(kernels, tokens, HIDDEN), random(kernels, HIDDEN)
    pairs = [
        (weight(kernels, "fp8-row", 2 * inner, HIDDEN, gated=True), weight(kernels, "fp8-row", HIDDEN, inner))
        for inner in (MLP, 4096, 25600)
    ]

    def run() -> tuple[Tensor, ...]:
        normed = [kernels.norm_for(pairs[0][0], x, added, scale, None, 1e-5)[1] for added in (None, update)]
        return *normed, *(kernels.mlp(normed[1], up, down, "silu") for up, down in pairs)

    return run


def tower_linears(kernels: Kernels, tokens: int) -> Call:
    x = random(kernels, tokens, 1024)
    return lambda: (
        kernels.linear(x, weight(kernels, "bf16", 8192, 1024, gated=True), activation="silu"),
        kernels.linear(x, weight(kernels, "bf16", HIDDEN, 1024, bias=True), activation="gelu"),
        kernels.linear(x, weight(kernels, "bf16", 4304, 1024, bias=True), activation="gelu_tanh"),
        kernels.linear(x, weight(kernels, "bf16", 1024, 1024, bias=True), residual=x),
    )


def lookup(form: str, kernels: Kernels, tokens: int) -> Call:
    rows = torch.randint(VOCABULARY, (tokens,)).to(kernels.device)
    return partial(kernels.lookup, weight(kernels, form, VOCABULARY, HIDDEN), rows)


def norm(width: int, shifted: bool, kernels: Kernels, tokens: int) -> Call:
    x, update, scale = random(kernels, tokens, width), random(kernels, tokens, width), random(kernels, width)
    settings = scale, scale if shifted else None, 1e-5
    return lambda: (kernels.norm(x, *settings), *kernels.add_norm(x, update, *settings))


def norm_heads(kernels: Kernels, tokens: int) -> Call:
    qkv, scale = random(kernels, tokens, sum(HEADS.widths)), random(kernels, HEADS.size)
    return lambda: kernels.norm_heads(qkv, HEADS, scale, scale, 1e-5) or qkv


@cache
def mixtral(kernels: Kernels, form: str) -> Experts:
    fresh = partial(weight.__wrapped__, kernels, form)
    return Experts([fresh(2 * MLP, 4096, gated=True) for _ in range(8)], [fresh(4096, MLP) for _ in range(8)])


def experts(form: str, kernels: Kernels, tokens: int) -> Call:
    x = random(kernels, tokens, 4096)
    scores = random(kernels, tokens, 8).argsort(1).to(x.dtype)  # with no ties
    return partial(kernels.experts, x, scores, mixtral(kernels, form), 2, "silu", x)


def rotation(kernels: Kernels, tokens: int, size: int) -> Rotation:
    angles = random(kernels, tokens, size // 2, dtype=torch.float32)
    return Rotation(angles, angles) if angles.is_meta else Rotation(angles.cos(), angles.sin())


def tower_attention(size: int, rotary: bool, kernels: Kernels, tokens: int) -> Call:
    heads, lengths = Heads(16, 16, size), [min(4096, tokens - start) for start in range(0, tokens, 4096)]
    qkv, angles = random(kernels, tokens, sum(heads.widths)), rotation(kernels, tokens, size) if rotary else None
    return partial(kernels.packed_attention, qkv, heads, lengths, angles)


def paged_batch(device: torch.device, queries: list[int], contexts: list[int]) -> tuple[PagedBatch, int]:
    """A batch whose blocks are scattered over a pool, and the number of blocks in that pool."""
    width = -(-max(contexts) // BLOCK_SIZE)
    tables = torch.randperm(len(contexts) * width, generator=torch.Generator().manual_seed(0)).view(-1, width)
    counts, lengths = torch.tensor(queries), torch.tensor(contexts)
    starts = torch.tensor([0, *queries]).cumsum(0)
    owners = torch.arange(len(queries)).repeat_interleave(counts)
    positions = torch.arange(len(owners)) + (lengths - starts[1:])[owners]
    slots = tables[owners, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
    parts = (slots, starts.int(), lengths.int(), tables.int())
    return PagedBatch(*(part.to(device) for part in parts)), tables.numel()


def paged_attention(decode: bool, fp8: bool, window: int | None, kernels: Kernels, size: int) -> Call:
    # The context and the number of prompts vary with the size too.
    if decode:
        queries, contexts = [1] * size, [1 + size * 7919 % 9000] * size
    else:
        queries = [size + 1] + [1] * (size % 5)
        contexts = [count + size * 7919 % 3000 for count in queries]
    batch, _ = paged_batch(kernels.device, queries, contexts)
    scales = torch.ones(2, HEADS.kv, device=kernels.device) if fp8 else None
    pool = kernels.new_kv_cache(2**18, BLOCK_SIZE, HEADS, scales)  # past 32-bit offsets
    qkv, angles = random(kernels, sum(queries), sum(HEADS.widths)), rotation(kernels, sum(queries), HEADS.size)
    return partial(kernels.paged_attention, qkv, HEADS, angles, pool, batch, window)


def wide_attention(heads: Heads, pairs: int, window: int | None, kernels: Kernels, size: int) -> Call:
    """A prompt beside a decode. With a window its tokens see each other, as an image's do in Gemma."""
    batch, blocks = paged_batch(kernels.device, [size + 1, 1], [size + 1, 1])
    batch = replace(batch, last_visible=torch.tensor([size] * (size + 1) + [0]).int().to(kernels.device))
    pool, angles = kernels.new_kv_cache(blocks, BLOCK_SIZE, heads), rotation(kernels, size + 2, 2 * pairs)
    qkv, scale = random(kernels, size + 2, sum(heads.widths)), random(kernels, heads.size)

    def run() -> Tensor:
        kernels.norm_heads(qkv, heads, scale, scale, 1e-6, values=True)
        return kernels.paged_attention(qkv, heads, angles, pool, batch, window, bidirectional=bool(window))

    return run


def delta_rule(kernels: Kernels, tokens: int) -> Call:
    heads, floats = DeltaHeads(16, 32, 128, 128, 4), partial(random, kernels, dtype=torch.float32)
    rule = DeltaRule(heads, floats(4, heads.channels), floats(32).exp(), floats(32), floats(128), 1e-6)
    x, steps = random(kernels, tokens, sum(heads.widths)), random(kernels, tokens, 2 * heads.value)
    slots = [0, tokens // 2, tokens], [-1, 0], [-1] * (tokens - 1) + [0]
    batch = StateBatch(*(torch.tensor(part).int().to(kernels.device) for part in slots))
    return partial(kernels.delta_rule, x, steps, rule, floats(2, heads.state_size), batch)


def elementwise(kernels: Kernels, tokens: int) -> Call:
    x, y = random(kernels, tokens, HIDDEN), random(kernels, tokens, HIDDEN)
    return lambda: (kernels.add(x, y, 0.5), kernels.gate(x, y, "sigmoid"), kernels.soft_cap(x.float(), 30))


def sample(kernels: Kernels, rows: int) -> Call:
    logits = random(kernels, rows, VOCABULARY, dtype=torch.float32)
    kinds = Draw(0, 0, 1, 0, 0), Draw(0.7, 0, 1, 0, 1), Draw(0.7, 50, 0.9, 0.05, 2)
    return lambda: [kernels.sample(logits, [draw] * rows) for draw in kinds]


def logit_rules(kernels: Kernels, rows: int) -> Call:
    rows = min(rows, 512)
    logits, tokens = random(kernels, rows, VOCABULARY, dtype=torch.float32), torch.arange(rows).to(kernels.device)
    sampled = [SampledRow(row, row, 3, (), [b"\xff" * (VOCABULARY // 8)] * (row % 2), ()) for row in range(rows)]

    def run(suppressed: list[int]) -> Tensor:
        rules, adjusted = kernels.logit_rules(rows, VOCABULARY, suppressed), logits.clone()
        rules.add([SequenceRules(row, {7: 1}, (), 0, [1, 2, row], 2, 1.2, 0.5, 0.5) for row in range(rows)])
        rules.adjust(adjusted, sampled)
        rules.count(tokens, sampled)
        return adjusted.clamp(min=-100)  # so that a banned token does not hide the rest

    return lambda: (run([]), run([9]))


FORMS = "bf16", "fp8-row", "fp8-block", "int8", *FOUR_BIT_FORMS
CASES = {
    **{f"linear {form}": Case(partial(decoder_linears, form)) for form in FORMS},
    "fp8 fusions": Case(fp8_fusions),
    "linear tower": Case(tower_linears),
    **{f"lookup {form}": Case(partial(lookup, form)) for form in ("bf16", "int8", "normal4")},
    "norm rms": Case(partial(norm, HIDDEN, False)),
    "norm layer": Case(partial(norm, 1152, True)),
    "norm heads": Case(norm_heads),
    **{f"experts {form}": Case(partial(experts, form)) for form in ("bf16", "fp8-row", "int4-ordered")},
    "attention tower 64": Case(partial(tower_attention, 64, True)),
    "attention tower 72": Case(partial(tower_attention, 72, False)),
    "attention decode": Case(partial(paged_attention, True, False, None), 512),
    "attention prefill": Case(partial(paged_attention, False, False, None)),
    "attention decode fp8-kv window": Case(partial(paged_attention, True, True, 4096), 512),
    "attention prefill fp8-kv window": Case(partial(paged_attention, False, True, 4096)),
    "attention 256": Case(partial(wide_attention, Heads(16, 4, 256), 32, 1024)),
    "attention 512": Case(partial(wide_attention, Heads(16, 2, 512), 256, None)),
    "delta rule": Case(delta_rule),
    "elementwise": Case(elementwise),
    "sample": Case(sample, 512),
    "logit rules": Case(logit_rules, 512),
}
