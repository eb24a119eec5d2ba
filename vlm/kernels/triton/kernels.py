"""The `Kernels` interface over Triton kernels and cuBLAS."""

import os
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from vlm.architecture import Activation, Heads
from vlm.errors import ConfigError
from vlm.kernels import graphs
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
from vlm.kernels.logit_rules import LogitRules
from vlm.kernels.triton import four_bit, rotary, sampling, scaled_mm, weights
from vlm.kernels.triton.check.fallback import FallbackKernels
from vlm.kernels.triton.check.selection import Choice, Selection
from vlm.kernels.triton.delta_rule import delta_rule
from vlm.kernels.triton.elementwise import elementwise
from vlm.kernels.triton.experts import fused_experts
from vlm.kernels.triton.linear import fp8_mlp, linear
from vlm.kernels.triton.logit_rules import BatchedRules
from vlm.kernels.triton.norm import norm
from vlm.kernels.triton.packed_attention import attend_packed
from vlm.kernels.triton.paged_attention import attend_paged
from vlm.kernels.triton.sdpa import FusedAttention
from vlm.kernels.triton.target import Target


class TritonKernels(Kernels):
    adds_in_norm = True  # cuBLAS would first copy a residual to its output
    fits_graphs = True
    pads_lengths = True

    def __init__(self, device: torch.device, dtype: torch.dtype, target: Target | None = None) -> None:
        if device.type == "cpu" and dtype == torch.bfloat16:
            raise ConfigError("Triton's interpreter computes bfloat16 wrongly; use dtype float32 or float16")
        self.device = device
        self.dtype = self.activation_dtype = dtype
        self.target = target or Target.of(device)
        # Whether the inputs of FP8 matrices are rounded to FP8 too (W8A8), at every batch size.
        self.fp8_activations = self.target.has_fp8 and _is_on("VLM_FP8_ACTIVATIONS")
        self._fast_accumulation = _is_on("VLM_FP8_FAST_ACCUMULATION", default="0")
        self._sdpa = FusedAttention.of(self.target, device, dtype)
        self._replaced: list[str] = []
        if device.type == "cuda" and dtype == torch.float32:
            torch.set_float32_matmul_precision("highest")  # the host program may have allowed TF32

    @property
    def may_fall_back(self) -> bool:
        return _is_on("VLM_KERNEL_FALLBACK")

    def describe(self) -> str:
        name = f"Triton on {self.device}" if self.device.type == "cuda" else "Triton's interpreter"
        return f"{name} (instead of what failed its check: {', '.join(self._replaced)})" if self._replaced else name

    def self_check(self, run: Callable[[], object], largest: Callable[[Tensor], None]) -> None:
        if self.device.type == "meta":  # it has no values to compare
            return
        choices = {
            Choice.USUAL: copy(self),
            Choice.NO_SDPA: self._without_sdpa(self.target),
            Choice.LESS_MEMORY: self._without_sdpa(replace(self.target, shared_bytes=self.target.shared_bytes // 2)),
            Choice.CAUTIOUS: self._without_sdpa(replace(self.target, cautious=True)),
            Choice.PYTORCH: FallbackKernels(self.device, self.dtype),
        }
        selection = Selection(self, choices, may_fall_back=self.may_fall_back)
        selection.check(run, largest)
        self.fits_graphs, self.pads_lengths = selection.allows_graphs, selection.pads_lengths
        self._replaced = selection.describe()

    def pack(self, matrix: Matrix, bias: Tensor | None = None, *, gated: bool = False) -> Weight:
        weight = weights.pack(self.device, self.dtype, matrix, bias, gated)
        return scaled_mm.with_block_scales(self.target, weight) if self.rounds_inputs(weight) else weight

    def packed_bytes(self, matrix: Matrix) -> int:
        return weights.packed_bytes(self.dtype, matrix)

    def lookup(self, weight: Weight, rows: Tensor) -> Tensor:
        if weights.FORMATS[weight.format].four_bit:
            return four_bit.lookup(self.target, weight, rows, self.dtype)
        return weights.lookup(weight, rows, self.dtype)

    def linear(
        self, x: Tensor, weight: Weight, *, activation: Activation | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return linear(self.target, x, weight, self.fp8_activations, activation, residual, self._fast_accumulation)

    def norm(self, x: Tensor, scale: Tensor, shift: Tensor | None, eps: float) -> Tensor:
        return norm(self.target, x, None, scale, shift, eps)[1]

    def add_norm(
        self, x: Tensor, update: Tensor, scale: Tensor, shift: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        return norm(self.target, x, update, scale, shift, eps)

    def rounds_inputs(self, weight: Weight) -> bool:
        return self.fp8_activations and weights.FORMATS[weight.format].fp8_inputs and weight.data.numel() > 0

    def norm_for(
        self, reader: Weight, x: Tensor, update: Tensor | None, scale: Tensor, shift: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        return norm(self.target, x, update, scale, shift, eps, reader if self.rounds_inputs(reader) else None)

    def mlp(self, x: Tensor, up: Weight, down: Weight, activation: Activation) -> Tensor:
        if self.target.cautious or not (len(x) and self.rounds_inputs(up) and self.rounds_inputs(down)):
            return super().mlp(x, up, down, activation)
        return fp8_mlp(self.target, x, up, down, activation, self._fast_accumulation)

    def norm_heads(
        self, qkv: Tensor, heads: Heads, query_scale: Tensor, key_scale: Tensor, eps: float, *, values: bool = False
    ) -> None:
        if qkv.numel():
            rotary.norm_heads(qkv, heads, query_scale, key_scale, eps, values)

    def add(self, x: Tensor, y: Tensor | None, scale: float = 1.0) -> Tensor:
        return elementwise(self.target, "add", x, y, factor=scale)

    def gate(self, x: Tensor, gates: Tensor, activation: GateActivation | None) -> Tensor:
        return elementwise(self.target, "gate", x, gates, activation)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return elementwise(self.target, "soft_cap", x, None, factor=cap)

    def experts(
        self, x: Tensor, scores: Tensor, experts: Experts, chosen: int, activation: Activation, residual: Tensor | None
    ) -> Tensor:
        return fused_experts(self.target, x, scores, experts, chosen, self.fp8_activations, activation, residual)

    def packed_attention(
        self,
        qkv: Tensor,
        heads: Heads,
        lengths: Sequence[int],
        rotation: Rotation | None,
        *,
        scale: float | None = None,
    ) -> Tensor:
        out = qkv.new_empty(qkv.shape[0], heads.query * heads.size)
        if out.numel():
            if rotation is not None:
                rotary.rotate(self.target, qkv, heads, rotation)
            done = self._sdpa.attend(qkv, out, heads, lengths, scale) if self._sdpa else frozenset()
            attend_packed(self.target, qkv, out, heads, lengths, scale, done)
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
        out = qkv.new_empty(qkv.shape[0], heads.query * heads.size)
        if out.numel():
            if read_only:
                rotary.rotate(self.target, qkv, replace(heads, kv=0), rotation)
            else:
                rotary.rotate(self.target, qkv, heads, rotation, cache, batch.slots)
            if batch.last_visible is not None and not bidirectional:
                batch = replace(batch, last_visible=None)
            attend_paged(self.target, qkv, out, heads, cache, batch, window, scale)
        return out

    def delta_rule(self, x: Tensor, steps: Tensor, rule: DeltaRule, states: Tensor, batch: StateBatch) -> Tensor:
        return delta_rule(x, steps, rule, states, batch)

    def logit_rules(self, batch_rows: int, vocab_size: int, suppressed: Sequence[int]) -> LogitRules:
        return BatchedRules(self.device, batch_rows, vocab_size, suppressed)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        return sampling.sample(self.target, logits, draws)

    def capture(self, step: Callable[[int], Tensor], max_rows: int) -> Callable[[int], Tensor]:
        return graphs.capture(self.device, step, max_rows)

    def _without_sdpa(self, target: Target) -> "TritonKernels":
        other = copy(self)
        other.target, other._sdpa = target, None
        return other

    def _empty_cache(self, format: str, blocks: int, block_size: int, heads: Heads) -> Tensor:
        """Each head's part of a block is contiguous."""
        stored = weights.FORMATS[format]
        shape = blocks, heads.kv, block_size, heads.size
        return torch.empty(shape, dtype=stored.raw_dtype or stored.dtype, device=self.device)


def _is_on(variable: str, default: str = "1") -> bool:
    setting = os.environ.get(variable) or default
    if setting not in ("0", "1"):
        raise ConfigError(f"{variable} must be 0 or 1, not {setting!r}")
    return setting == "1"
