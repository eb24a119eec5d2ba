"""Checks each operation's tensors, and describes it to the library."""

import ctypes
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from vlm.architecture import Activation, Heads
from vlm.errors import ConfigError
from vlm.kernels.cpu import ops
from vlm.kernels.cpu.capture import CapturedStep, Recording
from vlm.kernels.cpu.library import Library, Program
from vlm.kernels.cpu.memory import ActivationPool, WeightArena
from vlm.kernels.cpu.ops import ACTIVATIONS, ALL_FORMATS, BFLOAT16_TWINS, FORMATS, INT8_TWINS, Kind
from vlm.kernels.formats import FP8, Fp8Matrix, Matrix
from vlm.kernels.interface import Draw, Experts, Kernels, KVCache, PagedBatch, Rotation, Weight


class CpuKernels(Kernels):
    def __init__(self, dtype: torch.dtype, isa: str) -> None:
        if dtype not in FORMATS:
            raise ConfigError(f"the native CPU kernels take float32, bfloat16 or float16, not {dtype}")
        self.device = torch.device("cpu")
        self.dtype = dtype
        self.activation_dtype = torch.float32
        self._isa = isa
        self._library = Library(isa)
        self._weights = WeightArena()
        self._activations = ActivationPool()
        self._recording: ContextVar[Recording | None] = ContextVar("recording", default=None)

    def describe(self) -> str:
        threads = self._library.threads
        return f"native CPU kernels ({self._isa}, {threads} thread{'s' * (threads != 1)})"

    def pack(
        self, matrix: Matrix, bias: Tensor | None = None, *, gated: bool = False, scales: Tensor | None = None
    ) -> Weight:
        rows, _ = _matrix_shape("matrix", matrix.values if isinstance(matrix, Fp8Matrix) else matrix)
        if gated and rows % 2:
            raise ValueError(f"a gated matrix must have an even number of rows, not {rows}")

        def pack_vector(name: str, vector: Tensor) -> Tensor:
            if vector.shape != (rows,):
                raise ValueError(f"{name} must have shape {(rows,)}, not {tuple(vector.shape)}")
            return self._pack(vector[:, None], torch.float32, gated).data

        bias = None if bias is None else pack_vector("bias", bias.to(self.dtype))
        if isinstance(matrix, Fp8Matrix):
            return replace(self._pack_fp8(matrix, gated), bias=bias)
        if scales is not None:
            return replace(self._pack(matrix, INT8_TWINS, gated, pack_vector("scales", scales)), bias=bias)
        storage = self.dtype
        if self.dtype == torch.float32 and matrix.dtype in FORMATS:
            storage = matrix.dtype  # which widens exactly
        elif self.dtype == torch.bfloat16 and self._library.multiplies_bfloat16:
            storage = BFLOAT16_TWINS
        return replace(self._pack(matrix, storage, gated), bias=bias)

    def new_kv_cache(self, blocks: int, block_size: int, heads: Heads, scales: Tensor | None = None) -> KVCache:
        dtype = self.dtype if scales is None else FP8
        keys = torch.empty(self._cache_shape(blocks * block_size, heads), dtype=dtype, device="cpu")
        scales = None if scales is None else scales.to("cpu", torch.float32).contiguous()
        return KVCache(keys, torch.empty_like(keys), block_size, scales)

    def lookup(self, weight: Weight, rows: Tensor) -> Tensor:
        if weight.gated:
            raise ValueError("a gated matrix has no rows to look up")
        count = rows.numel()
        indices = _pointer("rows", rows, (count,), torch.int64)
        out = self._empty(count, weight.in_features)
        self._run(ops.Lookup(Kind.LOOKUP, self._matrix(weight), indices, count, out.data_ptr()), weight, rows)
        return out

    def linear(
        self, x: Tensor, weight: Weight, *, activation: Activation | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if activation not in ACTIVATIONS:
            raise ValueError(f"unknown activation {activation!r}")
        rows, _ = _matrix_shape("x", x)
        out = self._empty(rows, weight.out_features)
        op = ops.Linear(
            Kind.LINEAR,
            self._matrix(weight),
            _pointer("bias", weight.bias, self._panels_shape(weight.out_features, 1, weight.gated)),
            _pointer("x", x, (rows, weight.in_features)),
            rows,
            ACTIVATIONS[activation],
            _pointer("residual", residual, (rows, weight.out_features)),
            out.data_ptr(),
        )
        self._run(op, weight, x, residual)
        return out

    def norm(self, x: Tensor, scale: Tensor, shift: Tensor | None, eps: float) -> Tensor:
        rows, width = _matrix_shape("x", x)
        out = self._empty(rows, width)
        vectors = _pointer("scale", scale, (width,)), _pointer("shift", shift, (width,))
        op = ops.Norm(Kind.NORM, _pointer("x", x, (rows, width)), rows, width, *vectors, eps, out.data_ptr())
        self._run(op, x, scale, shift)
        return out

    def norm_heads(self, qkv: Tensor, heads: Heads, query_scale: Tensor, key_scale: Tensor, eps: float) -> None:
        tokens, _ = _matrix_shape("qkv", qkv)
        op = ops.NormHeads(
            Kind.NORM_HEADS,
            _pointer("qkv", qkv, (tokens, sum(heads.widths))),
            tokens,
            heads.query,
            heads.kv,
            heads.size,
            _pointer("query_scale", query_scale, (heads.size,)),
            _pointer("key_scale", key_scale, (heads.size,)),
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
            attention = _attention(qkv, heads, rotation, starts, len(lengths), out)
            self._run(ops.PackedAttention(Kind.PACKED_ATTENTION, attention), qkv, rotation, starts)
        return out

    def paged_attention(
        self, qkv: Tensor, heads: Heads, rotation: Rotation, cache: KVCache, batch: PagedBatch, window: int | None
    ) -> Tensor:
        if window is not None and window < 0:
            raise ValueError(f"window must not be negative, but is {window}")
        tables = batch.block_tables
        sequences, table_width = _matrix_shape("block_tables", tables)
        out = self._empty(qkv.shape[0], heads.widths[0])
        if heads.query:
            op = ops.PagedAttention(
                Kind.PAGED_ATTENTION,
                _attention(qkv, heads, rotation, batch.query_starts, sequences, out),
                self._cache(cache, heads),
                _pointer("slots", batch.slots, (qkv.shape[0],), torch.int64),
                _pointer("context_lengths", batch.context_lengths, (sequences,), torch.int32),
                _pointer("block_tables", tables, (sequences, table_width), torch.int32, spaced_rows=True),
                table_width,
                tables.stride(0),
                window or 0,
            )
            self._run(op, qkv, rotation, cache, batch)
        return out

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        rows, (_, vocabulary) = len(draws), _matrix_shape("logits", logits)
        if vocabulary == 0:
            raise ValueError("logits have no tokens to choose from")
        pointer = _pointer("logits", logits, (rows, vocabulary))
        fields = [ops.Draw(d.temperature, min(d.top_k, vocabulary), d.top_p, d.min_p, d.key) for d in draws]
        native = (ops.Draw * rows)(*fields)
        out = torch.empty(rows, dtype=torch.int64, device="cpu")
        op = ops.Sample(Kind.SAMPLE, pointer, rows, vocabulary, ctypes.addressof(native), out.data_ptr())
        self._run(op, logits, native, out)
        return out

    def capture(self, step: Callable[[int], Tensor], max_rows: int) -> Callable[[int], Tensor]:
        return CapturedStep(step, max_rows, self._library, self._recording)

    def call(self, in_place: Callable[[], None]) -> None:
        if recording := self._recording.get():
            recording.call(in_place)
        else:
            in_place()

    def _empty(self, rows: int, width: int) -> Tensor:
        return (self._recording.get() or self._activations).empty(rows, width)

    def _run(self, op: ctypes.Structure, *operands: object) -> None:
        """`operands` own the memory that `op` points to."""
        if recording := self._recording.get():
            recording.add(op, operands)
        else:
            self._library.run(Program([op]))

    def _pack(self, matrix: Tensor, dtype: torch.dtype, gated: bool, scales: Tensor | None = None) -> Weight:
        source = matrix.to("cpu", matrix.dtype if matrix.dtype in FORMATS or dtype == FP8 else torch.float32)
        out_features, in_features = len(source) // (1 + gated), source.shape[1]
        data = self._weights.empty(self._panels_shape(out_features, in_features, gated, dtype), dtype)
        weight, found_nan = Weight(out_features, in_features, gated, data, None, scales), ctypes.c_int64()
        layout = ALL_FORMATS[source.dtype], *source.stride()
        op = ops.Pack(Kind.PACK, source.data_ptr(), *layout, self._matrix(weight), ctypes.addressof(found_nan))
        self._library.run(Program([op]))
        if found_nan:
            raise ConfigError(f"an FP8 matrix of shape {tuple(matrix.shape)} holds NaN")
        return weight

    def _pack_fp8(self, matrix: Fp8Matrix, gated: bool) -> Weight:
        (rows, columns), group = matrix.shape, matrix.group
        if matrix.values.dtype != FP8 or group < 0 or matrix.offset < 0:
            raise ValueError(f"an FP8 matrix must be {FP8}, with no negative group or offset")
        skipped, offset = divmod(matrix.offset, group) if group and columns else (0, 0)
        groups = _group_count(columns, group, offset)
        scales = matrix.scales[..., skipped : skipped + groups] if group else matrix.scales
        if scales.shape != (rows, groups):
            raise ValueError(f"scales must have shape {(rows, skipped + groups)}, not {tuple(matrix.scales.shape)}")
        packed = self._pack(scales, torch.float32, gated).data
        return replace(self._pack(matrix.values, FP8, gated), scales=packed, group=group, offset=offset)

    def _panels_shape(
        self, out_features: int, in_features: int, gated: bool, dtype: torch.dtype = torch.float32
    ) -> tuple[int, int, int]:
        width = 2 * self._library.lanes
        steps = -(-in_features // 2) if dtype in (INT8_TWINS, BFLOAT16_TWINS) else in_features
        return -(-out_features * (1 + gated) // width), steps, width

    def _matrix(self, weight: Weight) -> ctypes.Structure:
        dtype = weight.data.dtype
        if weight.scales is not None and dtype != FP8:
            dtype = INT8_TWINS
        elif dtype not in FORMATS and dtype != FP8:
            dtype = BFLOAT16_TWINS if self._library.multiplies_bfloat16 else self.dtype
        shape = weight.out_features, weight.in_features, weight.gated
        data = _pointer("weight", weight.data, self._panels_shape(*shape, dtype), dtype)
        groups = _group_count(weight.in_features, weight.group, weight.offset)
        scales = _pointer("scales", weight.scales, self._panels_shape(weight.out_features, groups, weight.gated))
        return ops.Matrix(data, ALL_FORMATS[dtype], *shape, scales, weight.group, weight.offset)

    def _cache_shape(self, slots: int, heads: Heads) -> tuple[int, int, int]:
        return heads.kv, slots, heads.size + -heads.size % (2 * self._library.lanes)

    def _cache(self, cache: KVCache, heads: Heads) -> ctypes.Structure:
        if cache.block_size < 1:
            raise ValueError(f"block_size must be positive, not {cache.block_size}")
        shape = self._cache_shape(cache.keys.shape[1], heads)
        dtype = self.dtype if cache.scales is None else FP8
        keys = _pointer("cache.keys", cache.keys, shape, dtype)
        values = _pointer("cache.values", cache.values, shape, dtype)
        scales = _pointer("cache.scales", cache.scales, (2, heads.kv))
        return ops.Cache(keys, values, ALL_FORMATS[dtype], shape[1], cache.block_size, scales)


def _group_count(columns: int, group: int, offset: int) -> int:
    return -(-(columns + offset) // group) if group else 1


def _attention(
    qkv: Tensor, heads: Heads, rotation: Rotation | None, starts: Tensor, sequences: int, out: Tensor
) -> ctypes.Structure:
    if heads.kv < 1 or heads.query % heads.kv or heads.size < 1 or (rotation and heads.size % 2):
        raise ValueError(f"{heads} needs whole groups of query heads, and an even size if it is rotated")
    tokens = qkv.shape[0]
    return ops.Attention(
        _pointer("qkv", qkv, (tokens, sum(heads.widths))),
        tokens,
        heads.query,
        heads.kv,
        heads.size,
        _pointer("cos", rotation.cos if rotation else None, (tokens, heads.size // 2)),
        _pointer("sin", rotation.sin if rotation else None, (tokens, heads.size // 2)),
        _pointer("query_gain", rotation.query_gain if rotation else None, (tokens,)),
        _pointer("query_starts", starts, (sequences + 1,), torch.int32),
        sequences,
        out.data_ptr(),
    )


def _matrix_shape(name: str, tensor: Tensor) -> torch.Size:
    if tensor.dim() != 2:
        raise ValueError(f"{name} must have two dimensions, not shape {tuple(tensor.shape)}")
    return tensor.shape


def _pointer(
    name: str,
    tensor: Tensor | None,
    shape: tuple[int, ...],
    dtype: torch.dtype = torch.float32,
    *,
    spaced_rows: bool = False,
) -> int | None:
    """The address of a tensor, once it is known to be what the library will take it for."""
    if tensor is None:
        return None
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {tuple(tensor.shape)}")
    if tensor.dtype != dtype or not tensor.is_cpu:
        raise ValueError(f"{name} must be {dtype} on the CPU, not {tensor.dtype} on {tensor.device}")
    if not (tensor.is_contiguous() or (spaced_rows and tensor.stride(-1) == 1)):
        raise ValueError(f"{name} must be contiguous, but has strides {tensor.stride()}")
    return tensor.data_ptr()
