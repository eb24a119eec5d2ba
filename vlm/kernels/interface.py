"""The operations that models are written in. A back end chooses storage layouts; callers never look inside them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from vlm.architecture import Activation, Heads
from vlm.kernels.formats import Matrix, dtype_name
from vlm.kernels.logit_rules import LogitRules, RowByRow

GateActivation = Activation | Literal["sigmoid"]


@dataclass(frozen=True)
class Weight:
    """A matrix in a back end's own layout, beside its logical shape."""

    format: str  # such as "bfloat16" or "int8": a row of the back end's table of formats
    out_features: int  # for a gated weight, the width after gating
    in_features: int
    gated: bool  # whether it holds an MLP's gate and up projections together
    data: Tensor
    bias: Tensor | None = None
    scales: Tensor | None = None  # these three belong to a quantized format, as in QuantizedMatrix
    group_size: int = 0
    group_offset: int = 0
    zeros: Tensor | None = None  # these three belong to a 4-bit format
    factors: Tensor | None = None
    order: Tensor | None = None  # from `in_whole_groups`
    block_scales: Tensor | None = None  # FP8 `scales` again, once for each 128 rows, if cuBLAS takes them so

    @property
    def nbytes(self) -> int:
        parts = self.data, self.bias, self.scales, self.zeros, self.factors, self.order, self.block_scales
        return sum(part.nbytes for part in parts if part is not None)


@dataclass(frozen=True, eq=False)
class Experts:
    """The experts of a mixture, all of one shape. Each is an MLP of a gated `up` and a plain `down`."""

    up: Sequence[Weight]
    down: Sequence[Weight]
    gains: Tensor | None = None  # float32 [experts], which multiplies each expert's output


@dataclass(frozen=True)
class Rotation:
    """Each token's rotary angles. Element `i` of a head pairs with `i + pairs`; any after those stay as they are."""

    cos: Tensor  # float32 [tokens, pairs]
    sin: Tensor
    query_gain: Tensor | None = None  # float32 [tokens], which multiplies each token's queries


@dataclass(frozen=True)
class KVCache:
    """One layer's keys and values, in a back end's own layout. Slots not yet written hold garbage."""

    format: str  # "fp8", or the name of the back end's `dtype`
    keys: Tensor
    values: Tensor
    blocks: int
    block_size: int
    # Float32 [2, KV heads] for an FP8 cache, which holds each key and value divided by its scale, and clamped.
    scales: Tensor | None = None


@dataclass(frozen=True)
class PagedBatch:
    """Where a step's tokens sit. Each sequence's tokens are adjacent, and are the last of its context."""

    slots: Tensor  # int64 [tokens]: block * block_size + offset
    query_starts: Tensor  # int32 [sequences + 1]
    context_lengths: Tensor  # int32 [sequences], this step's tokens included
    # int32 [sequences, blocks]. Entries past the context hold garbage, as may those before every token's window.
    block_tables: Tensor
    # int32 [tokens]: the last position that a token sees in a bidirectional layer, such as its image's last.
    # It lies between the token's own and the end of the context, and never falls along a sequence.
    last_visible: Tensor | None = None


@dataclass(frozen=True)
class DeltaHeads:
    """The shape of a gated delta-net. Each head of queries and keys serves `value / key` adjacent value heads."""

    key: int
    value: int
    key_size: int
    value_size: int
    taps: int  # the width of the convolution

    @property
    def widths(self) -> tuple[int, int, int, int]:
        """How a fused row divides: queries, keys, values and output gates (z)."""
        keys, values = self.key * self.key_size, self.value * self.value_size
        return keys, keys, values, values

    @property
    def channels(self) -> int:
        """The columns that are convolved: queries, keys and values."""
        return sum(self.widths[:3])

    @property
    def state_size(self) -> int:
        """The floats that a sequence keeps: a matrix for each value head, then the convolution's last inputs."""
        return self.value * self.key_size * self.value_size + (self.taps - 1) * self.channels


@dataclass(frozen=True)
class DeltaRule:
    """A gated delta-net's parameters, apart from its projections. All are contiguous float32."""

    heads: DeltaHeads
    convolution: Tensor  # [taps, channels]; the last row multiplies the token itself
    decay_rates: Tensor  # [value heads]: exp(A_log)
    time_bias: Tensor  # [value heads]: dt_bias
    norm_scale: Tensor  # [value_size]
    norm_eps: float


@dataclass(frozen=True)
class StateBatch:
    """Where a step's sequences find and leave their recurrent states.

    Any token's state can be kept: a chunk's last, an image's last for a later prefix hit, or each draft's.
    A step writes a slot at most once, and no other sequence reads that slot in the same step.
    """

    query_starts: Tensor  # int32 [sequences + 1]; a sequence may be empty
    read_slots: Tensor  # int32 [sequences]: the state before its first token, or -1 for a sequence's start
    write_slots: Tensor  # int32 [tokens]: where the state after this token goes, or -1 for nowhere


@dataclass(frozen=True)
class Draw:
    """The sampling settings of one row of logits. Filters apply in the order top-k, top-p, min-p, and keep ties."""

    temperature: float  # 0 takes the first largest logit
    top_k: int  # 0 keeps all
    top_p: float
    min_p: float
    key: int  # 64 bits that seed the row's Gumbel noise


class Kernels(ABC):
    """A back end. Activations are contiguous [tokens, width] tensors of `activation_dtype`.

    Any width or head count may be zero: a rank can own no part of a layer.
    """

    device: torch.device
    dtype: torch.dtype  # the KV cache's type, and the widest that a weight is kept in
    activation_dtype: torch.dtype
    adds_in_norm = False  # whether adding the residual is cheaper in `add_norm` than in `linear`
    fits_graphs = False  # whether its launches depend only on shapes, so that a CUDA graph can hold a step
    pads_lengths = False  # whether `packed_attention` reads `PaddedLengths` on the device, as a tower's graph needs

    @property
    def may_fall_back(self) -> bool:
        """Whether something slower may replace a kernel or a graph that fails at start-up."""
        return True

    @abstractmethod
    def describe(self) -> str:
        """A few words for the start-up log."""

    @abstractmethod
    def pack(self, matrix: Matrix, bias: Tensor | None = None, *, gated: bool = False) -> Weight:
        """Copy an [out, in] matrix of any type and stride. A gated one has its gate rows, then its up rows.

        Floats are rounded to `dtype`. A QuantizedMatrix keeps the exact values that it stands for, unless it is
        `unrounded` and the back end has a better way to round it.
        """

    @abstractmethod
    def packed_bytes(self, matrix: Matrix) -> int:
        """The memory that `pack` would give a matrix, apart from rows of padding. It may be on the meta device."""

    def new_kv_cache(self, blocks: int, block_size: int, heads: Heads, scales: Tensor | None = None) -> KVCache:
        """Reserve a layer's cache without touching its memory. Giving `scales` asks for an FP8 cache."""
        format = dtype_name(self.dtype) if scales is None else "fp8"
        keys = self._empty_cache(format, blocks, block_size, heads)
        scales = None if scales is None else scales.to(self.device, torch.float32).contiguous()
        return KVCache(format, keys, torch.empty_like(keys), blocks, block_size, scales)

    def cached_head_size(self, size: int) -> int:
        """The elements that the KV cache keeps for a head of this size, padding included."""
        return size

    @abstractmethod
    def _empty_cache(self, format: str, blocks: int, block_size: int, heads: Heads) -> Tensor:
        """Uninitialised memory for one layer's keys, or for its values."""

    @abstractmethod
    def lookup(self, weight: Weight, rows: Tensor) -> Tensor:
        """The given int64 rows of an ungated matrix, as activations."""

    @abstractmethod
    def linear(
        self, x: Tensor, weight: Weight, *, activation: Activation | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """`activation(x @ weight.T + bias) + residual`; for a gated weight, `activation(gate) * up + residual`."""

    @abstractmethod
    def norm(self, x: Tensor, scale: Tensor, shift: Tensor | None, eps: float) -> Tensor:
        """LayerNorm with a `shift`, RMSNorm without. Both vectors are of `activation_dtype`."""

    def add_norm(
        self, x: Tensor, update: Tensor, scale: Tensor, shift: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        """`x + update`, and its norm. May overwrite `update`."""
        total = self.add(x, update)
        return total, self.norm(total, scale, shift, eps)

    def rounds_inputs(self, weight: Weight) -> bool:
        """Whether `linear` rounds this matrix's inputs to FP8. Then the next two are faster than their parts."""
        return False

    def norm_for(
        self, reader: Weight, x: Tensor, update: Tensor | None, scale: Tensor, shift: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        """As `add_norm`, with or without an update, when the norm is multiplied by `reader` and is never changed."""
        return (x, self.norm(x, scale, shift, eps)) if update is None else self.add_norm(x, update, scale, shift, eps)

    def mlp(self, x: Tensor, up: Weight, down: Weight, activation: Activation) -> Tensor:
        """`linear` by `up` with the activation, then by `down`."""
        return self.linear(self.linear(x, up, activation=activation), down)

    @abstractmethod
    def norm_heads(
        self, qkv: Tensor, heads: Heads, query_scale: Tensor, key_scale: Tensor, eps: float, *, values: bool = False
    ) -> None:
        """RMSNorm on each head of queries and keys, in place. With `values`, on those too, without a scale."""

    @abstractmethod
    def add(self, x: Tensor, y: Tensor | None, scale: float = 1.0) -> Tensor:
        """`(x + y) * scale`. Here and in the next two, an input may be a slice of a wider tensor's columns."""

    @abstractmethod
    def gate(self, x: Tensor, gates: Tensor, activation: GateActivation | None) -> Tensor:
        """`x * activation(gates)`. `gates` is as wide as `x`, or has one column."""

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """`cap * tanh(x / cap)`, in the type of `x`, which may also be float32."""

    def experts(
        self, x: Tensor, scores: Tensor, experts: Experts, chosen: int, activation: Activation, residual: Tensor | None
    ) -> Tensor:
        """Each token's `chosen` best-scoring experts, weighted by the softmax of their scores, plus `residual`.

        Every expert runs once, on all of its tokens.
        """
        best, choices = scores.float().topk(chosen, dim=1)
        weights, order = best.softmax(1).flatten(), choices.flatten().argsort(stable=True)
        if experts.gains is not None:
            weights = weights * experts.gains[choices.flatten()]
        total = torch.zeros_like(x, dtype=torch.float32)
        counts = choices.flatten().bincount(minlength=len(experts.up)).tolist()
        for up, down, pairs in zip(experts.up, experts.down, order.split(counts), strict=True):
            if len(pairs):
                tokens = pairs // chosen
                y = self.linear(self.linear(x[tokens], up, activation=activation), down)
                total.index_add_(0, tokens, y * weights[pairs, None])
        return (total if residual is None else total.add_(residual)).to(x.dtype)

    @abstractmethod
    def packed_attention(
        self,
        qkv: Tensor,
        heads: Heads,
        lengths: Sequence[int],
        rotation: Rotation | None,
        *,
        scale: float | None = None,
    ) -> Tensor:
        """Bidirectional attention inside each sequence, laid end to end with these `lengths`. May overwrite `qkv`.

        `scale` multiplies the scores, and is `size ** -0.5` by default.
        """

    @abstractmethod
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
        """Rotate, write keys and values to the cache, then attend causally over it. May overwrite `qkv`.

        With a `window`, a token sees back over that many tokens, itself included. In a `bidirectional` layer it also
        sees ahead to `batch.last_visible`, if there is one. A `read_only` layer's `qkv` holds only queries, and an
        earlier layer has written this step's keys and values.
        """

    @abstractmethod
    def delta_rule(self, x: Tensor, steps: Tensor, rule: DeltaRule, states: Tensor, batch: StateBatch) -> Tensor:
        """A gated delta-net between its projections, a token at a time. May overwrite `x` and `steps`.

        Rows of `x` divide as `rule.heads.widths`. Those of `steps` hold each value head's write strength (b), then its
        time step (a); they are apart because checkpoints leave their projections unquantized.

        Queries, keys and values pass a causal convolution and SiLU; queries
        and keys are scaled to unit length; each head's matrix decays, learns its value and is queried; and the answer
        gets an RMSNorm, times SiLU of its gate. `states` is float32 [slots, state_size], and a row may be copied.
        """

    def logit_rules(self, batch_rows: int, vocab_size: int, suppressed: Sequence[int]) -> LogitRules:
        """What adjusts logits before `sample`. The `suppressed` tokens are banned in every row."""
        return RowByRow(self.device, vocab_size, suppressed)

    @abstractmethod
    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        """One int64 token for each row of float32 logits. Every back end draws the same noise from a key."""

    def self_check(self, run: Callable[[], object], largest: Callable[[Tensor], None]) -> None:  # noqa: B027
        """Compare each operation that `run` calls with the reference, and replace any that fails. Call it once.

        It may clear `fits_graphs` and `pads_lengths`. `run` must capture nothing, and what it leaves in caches is void.
        `largest` replaces a tensor with its maximum over the ranks that must choose alike. A back end that is built
        ahead does nothing.
        """

    def capture(self, step: Callable[[int], Tensor], max_rows: int) -> Callable[[int], Tensor]:
        """A faster `step(rows)`, replayed from a recording or a CUDA graph. A result is valid until the next call.

        `step` must read its inputs from the leading rows of tensors that never move.

        The native back end records only calls to this object. It may trace `step` twice, on outputs that hold no values
        yet, so all other work goes inside `call`. Other back ends replay torch's operations too, and may pad the rows.
        """
        return step

    def call(self, in_place: Callable[[], None]) -> None:
        """Run work that is not a kernel, such as a collective, so that a captured step repeats it."""
        in_place()

    def release_large_scratch(self) -> None:  # noqa: B027
        """Give back the memory that was kept for reuse after unusually large activations."""
