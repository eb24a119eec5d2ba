"""The interface over the native library: each operation's tensors are checked, then described in a C structure."""

import ctypes
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import accumulate

import torch
from torch import Tensor

from vlm.architecture import Activation, Heads
from vlm.errors import ConfigError
from vlm.kernels.cpu import ops
from vlm.kernels.cpu.attention import cache_shape, describe_attention, describe_cache, describe_delta_rule
from vlm.kernels.cpu.capture import CapturedStep, Recording
from vlm.kernels.cpu.library import Library, Program
from vlm.kernels.cpu.memory import LARGE_BYTES, ActivationPool
from vlm.kernels.cpu.ops import Function, Kind, activation_code, matrix_shape, pointer
from vlm.kernels.cpu.weights import FLOAT_DTYPES, FORMATS, Packer
from vlm.kernels.formats import Matrix
from vlm.kernels.interface import (
    DeltaRule,
    Draw,
    Experts,
    GateActivation,
    Kernels,
    KVCache,
    PagedBatch,
    Rotation,
    StateBatch,
    Weight,
)


class CpuKernels(Kernels):
    def __init__(self, dtype: torch.dtype, isa: str) -> None:
        if dtype not in FLOAT_DTYPES:
            raise ConfigError(f"the native CPU kernels take float32, bfloat16 or float16, not {dtype}")
        self.device = torch.device("cpu")
        self.dtype = dtype
        self.activation_dtype = torch.float32
        self._isa = isa
        self._library = Library(isa)
        self._packer = Packer(self._library, dtype)
        self._rounds_attention = dtype == torch.bfloat16 and self._library.has_bfloat16_dot
        self._activations = ActivationPool()
        self._recording: ContextVar[Recording | None] = ContextVar("recording", default=None)

    def describe(self) -> str:
        threads = self._library.threads
        return f"native CPU kernels ({self._isa}, {threads} thread{'s' * (threads != 1)})"

    def pack(self, matrix: Matrix, bias: Tensor | None = None, *, gated: bool = False) -> Weight:
        return self._packer.pack(matrix, bias, gated)

    def packed_bytes(self, matrix: Matrix) -> int:
        return self._packer.packed_bytes(matrix)

    def cached_head_size(self, size: int) -> int:
        return size + -size % (2 * self._library.lanes)

    def lookup(self, weight: Weight, rows: Tensor) -> Tensor:
        if weight.gated:
            raise ValueError("a gated matrix has no rows to look up")
        count = rows.numel()
        indices = pointer("rows", rows, (count,), torch.int64)
        out = self._empty(count, weight.in_features)
        self._run(ops.Lookup(Kind.LOOKUP, self._packer.describe(weight), indices, count, out.data_ptr()), weight, rows)
        return out

    def linear(
        self, x: Tensor, weight: Weight, *, activation: Activation | None = None, residual: Tensor | None = None
    ) -> Tensor:
        rows, _ = matrix_shape("x", x)
        out = self._empty(rows, weight.out_features)
        op = ops.Linear(
            Kind.LINEAR,
            self._packer.describe(weight),
            self._packer.bias_of(weight),
            pointer("x", x, (rows, weight.in_features)),
            rows,
            activation_code(activation),
            pointer("residual", residual, (rows, weight.out_features)),
            out.data_ptr(),
        )
        self._run(op, weight, x, residual)
        return out

    def norm(self, x: Tensor, scale: Tensor, shift: Tensor | None, eps: float) -> Tensor:
        rows, width = matrix_shape("x", x)
        out = self._empty(rows, width)
        vectors = pointer("scale", scale, (width,)), pointer("shift", shift, (width,))
        op = ops.Norm(Kind.NORM, pointer("x", x, (rows, width)), rows, width, *vectors, eps, out.data_ptr())
        self._run(op, x, scale, shift)
        return out

    def norm_heads(
        self, qkv: Tensor, heads: Heads, query_scale: Tensor, key_scale: Tensor, eps: float, *, values: bool = False
    ) -> None:
        tokens, _ = matrix_shape("qkv", qkv)
        op = ops.NormHeads(
            Kind.NORM_HEADS,
            pointer("qkv", qkv, (tokens, sum(heads.widths))),
            tokens,
            heads.query,
            heads.kv,
            heads.size,
            pointer("query_scale", query_scale, (heads.size,)),
            pointer("key_scale", key_scale, (heads.size,)),
            eps,
            values,
        )
        self._run(op, qkv, query_scale, key_scale)

    def add(self, x: Tensor, y: Tensor | None, scale: float = 1.0) -> Tensor:
        return self._elementwise(Function.ADD, x, y, factor=scale)

    def gate(self, x: Tensor, gates: Tensor, activation: GateActivation | None) -> Tensor:
        return self._elementwise(Function.GATE, x, gates, activation)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return self._elementwise(Function.SOFT_CAP, x, None, factor=cap)

    def experts(
        self, x: Tensor, scores: Tensor, experts: Experts, chosen: int, activation: Activation, residual: Tensor | None
    ) -> Tensor:
        count, (rows, _) = len(experts.up), matrix_shape("x", x)
        if not 1 <= chosen <= count:
            raise ValueError(f"cannot choose {chosen} of {count} experts")
        matrices, shape = self._packer.describe_experts(experts), (rows, experts.up[0].in_features)
        out = self._empty(*shape)
        op = ops.Experts(
            Kind.EXPERTS,
            ctypes.addressof(matrices),
            ctypes.addressof(matrices[count]),
            count,
            chosen,
            pointer("gains", experts.gains, (count,)),
            pointer("x", x, shape),
            pointer("scores", scores, (rows, count)),
            rows,
            activation_code(activation),
            pointer("residual", residual, shape),
            out.data_ptr(),
        )
        self._run(op, experts, matrices, x, scores, residual)
        return out

    def packed_attention(
        self,
        qkv: Tensor,
        heads: Heads,
        lengths: Sequence[int],
        rotation: Rotation | None,
        *,
        scale: float | None = None,
    ) -> Tensor:
        if sum(lengths) != len(qkv) or min(lengths, default=0) < 0:
            raise ValueError(f"lengths {list(lengths)} do not divide {len(qkv)} tokens")
        out = self._empty(len(qkv), heads.widths[0])
        if heads.query:
            starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
            attention = describe_attention(
                qkv, heads, rotation, starts, len(lengths), scale, self._rounds_attention, out
            )
            self._run(ops.PackedAttention(Kind.PACKED_ATTENTION, attention), qkv, rotation, starts)
        return out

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
        if window is not None and window < 0:
            raise ValueError(f"window must not be negative, but is {window}")
        tables = batch.block_tables
        sequences, table_width = matrix_shape("block_tables", tables)
        out = self._empty(qkv.shape[0], heads.widths[0])
        if heads.query:
            op = ops.PagedAttention(
                Kind.PAGED_ATTENTION,
                describe_attention(
                    qkv, heads, rotation, batch.query_starts, sequences, scale, self._rounds_attention, out, read_only
                ),
                describe_cache(cache, heads, self.cached_head_size(heads.size)),
                pointer("slots", batch.slots, (qkv.shape[0],), torch.int64),
                pointer("context_lengths", batch.context_lengths, (sequences,), torch.int32),
                pointer("block_tables", tables, (sequences, table_width), torch.int32, spaced_rows=True),
                table_width,
                tables.stride(0),
                window or 0,
                pointer("last_visible", batch.last_visible if bidirectional else None, (qkv.shape[0],), torch.int32),
            )
            self._run(op, qkv, rotation, cache, batch)
        return out

    def delta_rule(self, x: Tensor, steps: Tensor, rule: DeltaRule, states: Tensor, batch: StateBatch) -> Tensor:
        out = self._empty(len(x), rule.heads.widths[2])
        if rule.heads.value:
            self._run(describe_delta_rule(x, steps, rule, states, batch, out), x, steps, rule, states, batch)
        return out

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        rows, (_, vocabulary) = len(draws), matrix_shape("logits", logits)
        if vocabulary == 0:
            raise ValueError("logits have no tokens to choose from")
        scores = pointer("logits", logits, (rows, vocabulary))
        fields = [ops.Draw(d.temperature, min(d.top_k, vocabulary), d.top_p, d.min_p, d.key) for d in draws]
        native = (ops.Draw * rows)(*fields)
        out = torch.empty(rows, dtype=torch.int64, device="cpu")
        op = ops.Sample(Kind.SAMPLE, scores, rows, vocabulary, ctypes.addressof(native), out.data_ptr())
        self._run(op, logits, native, out)
        return out

    def capture(self, step: Callable[[int], Tensor], max_rows: int) -> Callable[[int], Tensor]:
        return CapturedStep(step, max_rows, self._library, self._recording)

    def call(self, in_place: Callable[[], None]) -> None:
        if recording := self._recording.get():
            recording.call(in_place)
        else:
            in_place()

    def release_large_scratch(self) -> None:
        self._activations.release_large()
        self._library.native.vlm_release_workspace(LARGE_BYTES)

    def _empty(self, rows: int, width: int) -> Tensor:
        return (self._recording.get() or self._activations).empty(rows, width)

    def _run(self, op: ctypes.Structure, *operands: object) -> None:
        """`operands` own the memory that `op` points to."""
        if recording := self._recording.get():
            recording.add(op, operands)
        else:
            self._library.run(Program([op]))

    def _elementwise(
        self,
        function: Function,
        x: Tensor,
        y: Tensor | None,
        activation: GateActivation | None = None,
        factor: float = 1,
    ) -> Tensor:
        rows, width = matrix_shape("x", x)
        y_width = 0 if y is None else 1 if function == Function.GATE and y.shape[-1] == 1 else width
        out = self._empty(rows, width)
        op = ops.Elementwise(
            Kind.ELEMENTWISE,
            function,
            pointer("x", x, (rows, width), spaced_rows=True),
            pointer("the second operand", y, (rows, y_width), spaced_rows=True),
            rows,
            width,
            y_width,
            x.stride(0),
            0 if y is None else y.stride(0),
            activation_code(activation),
            factor,
            out.data_ptr(),
        )
        self._run(op, x, y)
        return out

    def _empty_cache(self, format: str, blocks: int, block_size: int, heads: Heads) -> Tensor:
        shape = cache_shape(blocks * block_size, heads, self.cached_head_size(heads.size))
        return torch.empty(shape, dtype=FORMATS[format].dtype, device="cpu")
