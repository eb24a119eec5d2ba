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
from vlm.kernels.cpu.capture import CapturedStep, Recording
from vlm.kernels.cpu.library import Library, Program
from vlm.kernels.cpu.memory import LARGE_BYTES, ActivationPool
from vlm.kernels.cpu.ops import ACTIVATIONS, Kind, matrix_shape, pointer
from vlm.kernels.cpu.weights import FLOAT_DTYPES, FORMATS, Packer
from vlm.kernels.formats import Matrix
from vlm.kernels.interface import Draw, Experts, Kernels, KVCache, PagedBatch, Rotation, Weight

_PAGE_KEYS = 16  # see csrc/pages.h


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
        if activation not in ACTIVATIONS:
            raise ValueError(f"unknown activation {activation!r}")
        rows, _ = matrix_shape("x", x)
        out = self._empty(rows, weight.out_features)
        op = ops.Linear(
            Kind.LINEAR,
            self._packer.describe(weight),
            pointer("bias", weight.bias, self._packer.panels_shape(weight.out_features, 1, weight.gated)),
            pointer("x", x, (rows, weight.in_features)),
            rows,
            ACTIVATIONS[activation],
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

    def norm_heads(self, qkv: Tensor, heads: Heads, query_scale: Tensor, key_scale: Tensor, eps: float) -> None:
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
        )
        self._run(op, qkv, query_scale, key_scale)

    def experts(
        self, x: Tensor, scores: Tensor, experts: Experts, chosen: int, activation: Activation, residual: Tensor | None
    ) -> Tensor:
        # The routing decides the shapes, so a captured step cannot hold these products.
        out, grouped = self._empty(*x.shape), super().experts

        def fill() -> None:
            out.copy_(grouped(x, scores, experts, chosen, activation, residual))

        self.call(fill)
        return out

    def packed_attention(self, qkv: Tensor, heads: Heads, lengths: Sequence[int], rotation: Rotation | None) -> Tensor:
        if sum(lengths) != len(qkv) or min(lengths, default=0) < 0:
            raise ValueError(f"lengths {list(lengths)} do not divide {len(qkv)} tokens")
        out = self._empty(len(qkv), heads.widths[0])
        if heads.query:
            starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
            attention = self._attention(qkv, heads, rotation, starts, len(lengths), out)
            self._run(ops.PackedAttention(Kind.PACKED_ATTENTION, attention), qkv, rotation, starts)
        return out

    def paged_attention(
        self, qkv: Tensor, heads: Heads, rotation: Rotation, cache: KVCache, batch: PagedBatch, window: int | None
    ) -> Tensor:
        if window is not None and window < 0:
            raise ValueError(f"window must not be negative, but is {window}")
        tables = batch.block_tables
        sequences, table_width = matrix_shape("block_tables", tables)
        out = self._empty(qkv.shape[0], heads.widths[0])
        if heads.query:
            op = ops.PagedAttention(
                Kind.PAGED_ATTENTION,
                self._attention(qkv, heads, rotation, batch.query_starts, sequences, out),
                self._cache(cache, heads),
                pointer("slots", batch.slots, (qkv.shape[0],), torch.int64),
                pointer("context_lengths", batch.context_lengths, (sequences,), torch.int32),
                pointer("block_tables", tables, (sequences, table_width), torch.int32, spaced_rows=True),
                table_width,
                tables.stride(0),
                window or 0,
            )
            self._run(op, qkv, rotation, cache, batch)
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

    def _empty_cache(self, format: str, blocks: int, block_size: int, heads: Heads) -> Tensor:
        return torch.empty(self._cache_shape(blocks * block_size, heads), dtype=FORMATS[format].dtype, device="cpu")

    def _cache_shape(self, slots: int, heads: Heads) -> tuple[int, int, int]:
        return heads.kv, slots + -slots % _PAGE_KEYS, self.cached_head_size(heads.size)

    def _cache(self, cache: KVCache, heads: Heads) -> ctypes.Structure:
        if cache.block_size < 1:
            raise ValueError(f"block_size must be positive, not {cache.block_size}")
        slots = cache.blocks * cache.block_size
        stored, shape = FORMATS[cache.format], self._cache_shape(slots, heads)
        if (cache.format == "fp8") != (cache.scales is not None):
            raise ValueError("an FP8 cache must have scales, and no other cache may")
        keys = pointer("cache.keys", cache.keys, shape, stored.dtype)
        values = pointer("cache.values", cache.values, shape, stored.dtype)
        scales = pointer("cache.scales", cache.scales, (2, heads.kv))
        return ops.Cache(keys, values, stored.code, slots, cache.block_size, scales)

    def _attention(
        self, qkv: Tensor, heads: Heads, rotation: Rotation | None, starts: Tensor, sequences: int, out: Tensor
    ) -> ctypes.Structure:
        if heads.kv < 1 or heads.query % heads.kv or heads.size < 1 or (rotation and heads.size % 2):
            raise ValueError(f"{heads} needs whole groups of query heads, and an even size if it is rotated")
        tokens = qkv.shape[0]
        return ops.Attention(
            pointer("qkv", qkv, (tokens, sum(heads.widths))),
            tokens,
            heads.query,
            heads.kv,
            heads.size,
            pointer("cos", rotation.cos if rotation else None, (tokens, heads.size // 2)),
            pointer("sin", rotation.sin if rotation else None, (tokens, heads.size // 2)),
            pointer("query_gain", rotation.query_gain if rotation else None, (tokens,)),
            pointer("query_starts", starts, (sequences + 1,), torch.int32),
            sequences,
            self._rounds_attention,
            out.data_ptr(),
        )
