"""The layers that towers, projectors and decoders are made of. Each loads only its rank's slice."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from vlm.kernels import Activation, Heads, Kernels, Matrix, Weight, join_rows
from vlm.kernels.formats import as_floats
from vlm.parallel.balance import SAMPLE, balance
from vlm.parallel.group import Group
from vlm.parallel.loader import Loader
from vlm.parallel.partition import HeadShard, scaled, share

# Column and row cuts fall on whole vectors of the widest CPU.
_CUT = 16
PROJECTIONS = ("q_proj", "k_proj", "v_proj")


def rank_range(loader: Loader, total: int) -> range:
    """This rank's part of `total` rows or columns."""
    return share(total, loader.group.size, loader.group.rank, _CUT)


Rows = tuple[Loader, int, range]  # a module, its number of outputs, and the chosen ones


def stack_rows(parts: Sequence[Rows], width: int, *, bias: bool, gated: bool = False) -> Weight:
    """One weight from rows of modules that read the same input."""
    matrix, biases = _joined(parts, width, bias)
    return parts[0][0].pack(matrix, biases, gated=gated)


def _joined(parts: Sequence[Rows], width: int, bias: bool) -> tuple[Matrix, Tensor | None]:
    matrices = [module.matrix((total, width), rows, bias=bias) for module, total, rows in parts]
    matrix = join_rows(matrices)
    if isinstance(matrix, Tensor) and not all(isinstance(part, Tensor) for part in matrices):
        names = " and ".join(dict.fromkeys(module.prefix[:-1] for module, _, _ in parts))
        _warn_once(re.sub(r"\.\d+\.", ".*.", names))
    return matrix, torch.cat([module.read("bias", (total,), rows) for module, total, rows in parts]) if bias else None


@cache
def _warn_once(modules: str) -> None:
    logging.getLogger("vlm").warning("%s are not quantized alike in some layers, and are held as floats there", modules)


def sections(loader: Loader, names: Sequence[str], totals: Sequence[int], chosen: Sequence[range]) -> list[Rows]:
    """A name that is repeated is one module, which holds those sections one after another."""
    if len(set(names)) == len(names):
        return list(zip(map(loader.at, names), totals, chosen, strict=True))
    starts = zip(accumulate(totals, initial=0), chosen, strict=False)
    return [(loader.at(names[0]), sum(totals), range(at + rows.start, at + rows.stop)) for at, rows in starts]


def all_reduce(y: Tensor, kernels: Kernels, group: Group) -> Tensor:
    """The sum of every rank's `y`, in place."""
    if group.size > 1:
        kernels.call(lambda: group.sum(y))
    return y


@dataclass(frozen=True)
class Residual:
    """The residual stream. A layer's output may be kept as `update`, for the next norm to add. Read it only once."""

    base: Tensor
    update: Tensor | None = None

    def total(self) -> Tensor:
        return self.base if self.update is None else self.base + self.update


class Norm:
    """RMSNorm, or LayerNorm when `centred`. With `plus_one` it scales by 1 + its weight. Whole on every rank."""

    def __init__(
        self, loader: Loader, width: int, eps: float, *, centred: bool = False, plus_one: bool = False
    ) -> None:
        self._kernels = loader.kernels
        self._scale = loader.norm_scale("weight", width, plus_one)
        self._shift = loader.keep(loader.read("bias", (width,))) if centred else None
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.norm(x, self._scale, self._shift, self._eps)

    def add_and_norm(self, residual: Residual, reader: Weight | None = None) -> tuple[Tensor, Tensor]:
        """The residual with its update added, and the norm of that. If given, `reader` will multiply the norm."""
        if reader and self._kernels.rounds_inputs(reader):
            return self._kernels.norm_for(reader, residual.base, residual.update, self._scale, self._shift, self._eps)
        if residual.update is None:
            return residual.base, self(residual.base)
        return self._kernels.add_norm(residual.base, residual.update, self._scale, self._shift, self._eps)


class RowParallelLinear:
    """A linear layer of which each rank holds some input columns. Every rank gets the whole output."""

    def __init__(
        self, loader: Loader, shape: tuple[int, int], columns: range, bias: bool, matrix: Matrix | None = None
    ) -> None:
        """`matrix` stands in for the stored columns."""
        self._kernels, self._group = loader.kernels, loader.group
        matrix = loader.matrix(shape, columns=columns, bias=bias) if matrix is None else matrix
        biases = loader.read("bias", shape[:1]) if bias else None
        # The leader alone adds the bias and the residual, so the sum has each once.
        self.weight = loader.pack(matrix, biases if self._group.leads else None, columns=columns)

    def __call__(self, x: Tensor) -> Tensor:
        return all_reduce(self._kernels.linear(x, self.weight), self._kernels, self._group)

    def add_to(self, residual: Tensor, x: Tensor) -> Residual:
        if self._kernels.adds_in_norm:
            return Residual(residual, self(x))
        return Residual(all_reduce(self.term(residual, x), self._kernels, self._group))

    def term(self, residual: Tensor, x: Tensor) -> Tensor:
        """What this rank adds to the sum of the residual and the output."""
        return self._kernels.linear(x, self.weight, residual=residual if self._group.leads else None)


class AttentionWeights:
    """The projections around attention, for this rank's heads."""

    def __init__(
        self,
        loader: Loader,
        width: int,
        heads: Heads,
        *,
        bias: bool,
        output: str = "o_proj",
        output_bias: bool | None = None,
        fused: str | None = None,
        inputs: Sequence[str] = PROJECTIONS,
        gated: bool = False,
    ) -> None:
        """`inputs` names the modules of q, k and v, or of q alone. `fused` names one module that holds all three.

        `output_bias` is `bias` by default. If `gated`, each head of queries is stored with a gate for its output.
        """
        self.shard = shard = HeadShard.of(heads.query, heads.kv, loader.group.size, loader.group.rank)
        self.heads = Heads(len(shard.query), len(shard.kv), heads.size)
        queries, keys = (scaled(part, heads.size) for part in (shard.query, shard.kv))
        if fused:
            parts = sections(loader, [fused] * 3, heads.widths, (queries, keys, keys))
        else:
            parts = list(zip(map(loader.at, inputs), heads.widths, (queries, keys, keys), strict=False))
        self.gate: Weight | None = None
        if gated:
            parts[0] = parts[0][0], 2 * heads.widths[0], scaled(queries, 2)
        matrix, biases = _joined(parts, width, bias)
        if gated:
            rows = torch.arange(matrix.shape[0], device="cpu")
            query_rows, gate_rows = rows[: 2 * len(queries)].view(-1, 2, heads.size).transpose(0, 1).flatten(1)
            self.gate = loader.pack(*_picked(matrix, biases, gate_rows))
            matrix, biases = _picked(matrix, biases, torch.cat([query_rows, rows[2 * len(queries) :]]))
        if loader.adjacent_pairs:
            matrix, biases = _picked(matrix, biases, _even_rows_first(self.heads))
        self.qkv = loader.in_eight_bits().pack(matrix, biases)
        output_bias = bias if output_bias is None else output_bias
        self.output = RowParallelLinear(loader.at(output), (width, heads.widths[0]), queries, output_bias)


def _picked(matrix: Matrix, biases: Tensor | None, rows: Tensor) -> tuple[Matrix, Tensor | None]:
    return matrix[rows], None if biases is None else biases[rows]


def _even_rows_first(heads: Heads) -> Tensor:
    """Within each head of queries and keys, which puts a rotary pair half a head apart."""
    rotated, values = torch.arange(sum(heads.widths)).split([sum(heads.widths[:2]), heads.widths[2]])
    return torch.cat([rotated.view(heads.query + heads.kv, heads.size // 2, 2).transpose(1, 2).flatten(), values])


class MLP:
    """Two layers, or three when `names` has a gate first. Each rank holds some of the inner columns."""

    def __init__(
        self, loader: Loader, names: Sequence[str], widths: tuple[int, int, int], activation: Activation, *, bias: bool
    ) -> None:
        width, inner, output = widths
        columns = rank_range(loader, inner)
        *ups, down = names
        self._kernels, self._group = loader.kernels, loader.group
        self._activation = activation

        def rows_of(neurons: range) -> tuple[Matrix, Tensor | None]:
            return _joined(sections(loader, ups, [inner] * len(ups), [neurons] * len(ups)), width, bias)

        (up, biases), gated, last = rows_of(columns), len(ups) == 2, loader.at(down)
        stored = None
        if loader.rounding == "int4" and gated and isinstance(up, Tensor) and not up.is_meta:
            sample = up if len(columns) == inner else rows_of(range(min(SAMPLE, inner)))[0]
            stored = last.matrix((output, inner), columns=columns, bias=bias)
            if isinstance(stored, Tensor):
                stored = balance(up, biases, stored, as_floats(sample))
        self.up = loader.pack(up, biases, gated=gated)
        del up  # a large layer's copy, which should not stay beside the next
        self._down = RowParallelLinear(last, (output, inner), columns, bias, stored)
        self._fused = all(map(self._kernels.rounds_inputs, (self.up, self._down.weight)))

    def __call__(self, x: Tensor) -> Tensor:
        if not self._fused:
            return self._down(self._inner(x))
        return all_reduce(
            self._kernels.mlp(x, self.up, self._down.weight, self._activation), self._kernels, self._group
        )

    def add_to(self, residual: Tensor, x: Tensor) -> Residual:
        return Residual(residual, self(x)) if self._fused else self._down.add_to(residual, self._inner(x))

    def gated_term(self, residual: Tensor, x: Tensor, gates: Tensor) -> Tensor:
        """What this rank adds to the sum of the residual and `sigmoid(gates)` times an output that has no bias."""
        return self._down.term(residual, self._kernels.gate(self._inner(x), gates, "sigmoid"))

    def _inner(self, x: Tensor) -> Tensor:
        return self._kernels.linear(x, self.up, activation=self._activation)


class VocabParallelEmbedding:
    """A matrix with a row for each token: the embedding, the output head, or both. Each rank holds some rows."""

    def __init__(self, loader: Loader, tokens: int, width: int) -> None:
        self._kernels, self._group = loader.kernels, loader.group
        self._counts = [len(share(tokens, self._group.size, rank)) for rank in range(self._group.size)]
        self._rows = share(tokens, self._group.size, self._group.rank)
        self._weight = loader.unquantized("fp8").pack(loader.matrix((tokens, width), self._rows))

    def embed(self, token_ids: Tensor) -> Tensor:
        if self._group.size == 1:
            return self._kernels.lookup(self._weight, token_ids)
        local = token_ids - self._rows.start
        nearest = local.clamp(0, len(self._rows) - 1)
        rows = self._kernels.lookup(self._weight, nearest).masked_fill((local != nearest)[:, None], 0)
        self._group.sum(rows)
        return rows

    def logits(self, hidden: Tensor) -> Tensor | None:
        """Float32 logits on the leader, and nothing on the other ranks."""
        logits = self._group.gather_columns(self._kernels.linear(hidden, self._weight), self._counts)
        return None if logits is None else logits.float()
