"""For each operation, small random inputs with the shapes and formats of a real call.

A probe is given `Inputs`, then the call's own arguments. It runs `inputs.kernels`' operation and yields matrices of
results. Of the real activations and caches it may read only the shapes.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from vlm.architecture import Activation, Heads
from vlm.kernels.interface import (
    DeltaRule,
    Draw,
    Experts,
    Kernels,
    KVCache,
    PagedBatch,
    Rotation,
    StateBatch,
    Weight,
)
from vlm.kernels.logit_rules import SampledRow, SequenceRules
from vlm.kernels.triton import sdpa

ROWS = (5, 37, 133)  # one for each tile of a product, and none of them whole
CONTEXT = 600  # enough keys to go round a pipeline's buffers, and to split a decode
_FEW_ROWS = 19
Results = Iterator[Tensor]


class Inputs:
    """Seeded, so that every back end gets the same."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self._generator = torch.Generator(kernels.device).manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(shape, generator=self._generator, device=self.kernels.device)
        return values.to(dtype or self.kernels.activation_dtype)

    def integers(self, stop: int, *shape: int) -> Tensor:
        return torch.randint(stop, shape, generator=self._generator, device=self.kernels.device)

    def powers(self, rows: int, width: int) -> Tensor:
        """Signed powers of two, in rows of unlike sizes. Rounding them to FP8 changes nothing."""
        sizes = torch.exp2(-(self.integers(3, rows, width) + self.integers(2, rows, 1)).float())
        return (sizes * (2 * self.integers(2, rows, width) - 1)).to(self.kernels.activation_dtype)

    def like(self, real: Any, rows: int = _FEW_ROWS) -> Any:
        """A vector or rows as wide as `real`'s, and as far apart. What is no tensor stays as it is."""
        if not isinstance(real, Tensor):
            return real
        if real.dim() == 1:
            return 1 + self.normal(len(real), dtype=real.dtype) / 4
        return self.normal(rows, max(real.shape[1], real.stride(0)), dtype=real.dtype)[:, : real.shape[1]]

    def indices(self, values: Sequence[Any], dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.kernels.device)

    def attended(self, tokens: int, width: int, heads: Heads, scale: float | None) -> Tensor:
        """Queries, keys and values whose scores pick a few keys, since an even mean would hide a wrong one."""
        qkv = self.normal(tokens, width, dtype=torch.bfloat16).to(self.kernels.activation_dtype)  # see `rotation`
        qkv[:, : heads.widths[0]] *= 2 / (1 if scale is None else scale * heads.size**0.5)
        return qkv

    def rotation(self, real: Rotation, tokens: int) -> Rotation:
        """Coarse enough to be exact, as a last bit could decide how an FP8 cache rounds a key."""
        angles = 3 * self.normal(tokens, real.cos.shape[1], dtype=torch.float32)
        cos, sin = ((8 * part).round() / 8 for part in (angles.cos(), angles.sin()))
        return Rotation(cos, sin, None if real.query_gain is None else 0.5 + self.integers(2, tokens) / 2)


def _row_by_row(operation: str) -> Callable[..., Results]:
    def probe(inputs: Inputs, *arguments: Any, **options: Any) -> Results:
        copies = [inputs.like(argument) for argument in arguments]
        result = getattr(inputs.kernels, operation)(*copies, **options)
        yield from [copies[0]] if result is None else result if isinstance(result, tuple) else [result]

    return probe


def _soft_cap(inputs: Inputs, x: Tensor, cap: float) -> Results:
    yield inputs.kernels.soft_cap(inputs.like(x) * cap, cap)  # far under the cap, doing nothing would pass


def _lookup(inputs: Inputs, weight: Weight, rows: Tensor) -> Results:
    yield inputs.kernels.lookup(weight, inputs.integers(weight.out_features, _FEW_ROWS)).T


def _linear(
    inputs: Inputs, x: Tensor, weight: Weight, *, activation: Activation | None = None, residual: Tensor | None = None
) -> Results:
    def product(rows: int) -> Tensor:
        added = None if residual is None else inputs.powers(rows, weight.out_features)
        return inputs.kernels.linear(
            inputs.powers(rows, weight.in_features), weight, activation=activation, residual=added
        )

    yield torch.cat([product(rows) for rows in ROWS])


def _norm_for(inputs: Inputs, reader: Weight, *arguments: Any) -> Results:
    total, normed = inputs.kernels.norm_for(reader, *map(inputs.like, arguments))
    yield from (total, normed)
    if rounded := vars(normed).get("rounded"):
        normed = rounded.values.float() * rounded.copies[:, : len(normed)].mean(0)[:, None]
    yield normed.float()


def _mlp(inputs: Inputs, x: Tensor, up: Weight, down: Weight, activation: Activation) -> Results:
    yield torch.cat([inputs.kernels.mlp(inputs.powers(rows, up.in_features), up, down, activation) for rows in ROWS])


def _experts(
    inputs: Inputs, x: Tensor, scores: Tensor, experts: Experts, chosen: int, activation: Activation, residual: Any
) -> Results:
    def mixture(tokens: int) -> Tensor:
        ranks = inputs.normal(tokens, len(experts.up), dtype=torch.float32).argsort(1)
        distinct = (-ranks / 4).to(scores.dtype)  # the best few cannot tie
        added = None if residual is None else inputs.powers(tokens, x.shape[1]) / 1024  # or it would hide the rest
        return inputs.kernels.experts(inputs.powers(tokens, x.shape[1]), distinct, experts, chosen, activation, added)

    yield torch.cat([mixture(rows * len(experts.up) // chosen) for rows in ROWS])


def _packed_attention(
    inputs: Inputs, qkv: Tensor, heads: Heads, lengths: Sequence[int], rotation: Rotation | None, **options: Any
) -> Results:
    lengths = [5, sdpa.LONG + 12, CONTEXT, 64]
    qkv = inputs.attended(sum(lengths), qkv.shape[1], heads, options.get("scale"))
    yield inputs.kernels.packed_attention(
        qkv, heads, lengths, rotation and inputs.rotation(rotation, len(qkv)), **options
    )


def _paged_attention(
    inputs: Inputs,
    qkv: Tensor,
    heads: Heads,
    rotation: Rotation,
    cache: KVCache,
    batch: PagedBatch,
    window: int | None,
    *,
    read_only: bool = False,
    **options: Any,
) -> Results:
    """Prompts; a later chunk beside decodes; decodes alone. A `read_only` layer follows one that writes."""
    kernels, size, steps = inputs.kernels, cache.block_size, ([CONTEXT, 1, 21], [1, 35, 1], [1, 1, 1])
    blocks = -(-(CONTEXT + 40) // size)
    tables = inputs.normal(3 * blocks, dtype=torch.float32).argsort().view(3, blocks)
    scales = None if cache.scales is None else torch.exp2(-inputs.integers(3, 2, heads.kv).float())
    cache, done, outputs = kernels.new_kv_cache(3 * blocks, size, heads, scales), [0, 0, 0], []
    window = window and min(window, CONTEXT * 3 // 4)  # so that some keys fall out of it
    for counts in steps:
        places = [(row, done[row] + token) for row, count in enumerate(counts) for token in range(count)]
        done = [before + count for before, count in zip(done, counts, strict=True)]
        rows, positions = inputs.indices(places, torch.int64).unbind(1)
        last = [min(position | 15, done[row] - 1) for row, position in places]
        step = PagedBatch(
            tables[rows, positions // size] * size + positions % size,
            inputs.indices([0, *accumulate(counts)]),
            inputs.indices(done),
            tables.int(),
            None if batch.last_visible is None else inputs.indices(last),
        )
        fused = inputs.attended(len(places), sum(heads.widths), heads, options.get("scale"))
        queries = fused[:, : heads.widths[0]].clone(memory_format=torch.contiguous_format)
        shared = heads, inputs.rotation(rotation, len(places)), cache, step, window
        outputs.append(kernels.paged_attention(fused, *shared, **options))
        if read_only:
            outputs.append(kernels.paged_attention(queries, *shared, read_only=True, **options))
    yield torch.cat(outputs)


def _delta_rule(
    inputs: Inputs, x: Tensor, steps: Tensor, rule: DeltaRule, states: Tensor, batch: StateBatch
) -> Results:
    """Two sequences, and a second step that reads the states of the first."""
    states, outputs = inputs.normal(4, rule.heads.state_size, dtype=torch.float32), []
    for starts, reads, writes in (
        ([0, 9, 11], [-1, -1], [-1] * 8 + [1, -1, 0]),
        ([0, 1, 6], [1, 0], [2] + [-1] * 4 + [3]),
    ):
        step = StateBatch(*map(inputs.indices, (starts, reads, writes)))
        x, steps = (inputs.normal(starts[-1], real.shape[1]) for real in (x, steps))
        outputs.append(inputs.kernels.delta_rule(x, steps, rule, states, step))
    yield torch.cat(outputs)


def _logit_rules(inputs: Inputs, batch_rows: int, vocab_size: int, suppressed: Sequence[int]) -> Results:
    """A step with a draft, and one that reads what it counted."""
    rules = inputs.kernels.logit_rules(2, vocab_size, suppressed)
    a, b, c, d = (vocab_size * part // 5 for part in range(1, 5))
    penalised = SequenceRules(1, {a: 2.5}, [d], 6, [a, b, c, c, b], 2, 1.5, 0.5, 0.25, 2.0, 2, [c, b])
    rules.add([SequenceRules(0, {}, [], 0, [], 3), penalised])
    mask = b"\xb7" * -(-vocab_size // 8)
    for position, drafts in (5, [a]), (7, []):
        sampled = [SampledRow(0, 0, position, [], [mask], [[c]]), SampledRow(1, 1, position, drafts, [], [])]
        logits = inputs.normal(2 + len(drafts), vocab_size, dtype=torch.float32)
        rules.adjust(logits, sampled)
        rules.count(inputs.indices([b, a, d][: len(logits)], torch.int64), sampled)
        yield logits.clamp(min=-20).masked_fill(logits.isneginf(), -30)


def _sample(inputs: Inputs, logits: Tensor, draws: Sequence[Draw]) -> Results:
    filters = [(0, 0, 1, 0), (1, 0, 1, 0), (4, 5, 1, 0), (1, 0, 0.5, 0), (2, 0, 1, 0.3), (1.5, 50, 0.7, 0.01)]
    draws = [Draw(*settings, key=0x123456789 * (row + 1)) for row, settings in enumerate(filters)]
    yield inputs.kernels.sample(3 * inputs.normal(len(draws), logits.shape[1], dtype=torch.float32), draws)


PROBES: dict[str, Callable[..., Results]] = {
    **{name: _row_by_row(name) for name in ("norm", "add_norm", "norm_heads", "add", "gate")},
    "soft_cap": _soft_cap,
    "lookup": _lookup,
    "linear": _linear,
    "norm_for": _norm_for,
    "mlp": _mlp,
    "experts": _experts,
    "packed_attention": _packed_attention,
    "paged_attention": _paged_attention,
    "delta_rule": _delta_rule,
    "logit_rules": _logit_rules,
    "sample": _sample,
}
