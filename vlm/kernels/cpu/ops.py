"""The structures of `csrc/api.h`, field for field, and the checks on the tensors that they point to."""

from ctypes import Structure, c_double, c_int64, c_uint64, c_void_p
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

ACTIVATIONS = {None: 0, "silu": 1, "gelu": 2, "gelu_tanh": 3, "quick_gelu": 4, "sigmoid": 5}


class Kind(IntEnum):
    PACK = 0
    LOOKUP = 1
    LINEAR = 2
    NORM = 3
    PACKED_ATTENTION = 4
    PAGED_ATTENTION = 5
    SAMPLE = 6
    NORM_HEADS = 7
    ELEMENTWISE = 8
    EXPERTS = 9
    DELTA_RULE = 10


class Function(IntEnum):
    ADD = 0
    GATE = 1
    SOFT_CAP = 2


def _structure(name: str, /, **fields: Any) -> type[Structure]:
    return type(name, (Structure,), {"_fields_": list(fields.items())})


Int, Pointer = c_int64, c_void_p

Codebook = _structure(
    "Codebook",
    levels=Pointer,
    columns=Int,
    order=Pointer,
    group_size=Int,
    scales=Pointer,
    scale_format=Int,
    zeros=Pointer,
    digits=Int,
)
Matrix = _structure(
    "Matrix",
    data=Pointer,
    format=Int,
    out_features=Int,
    in_features=Int,
    gated=Int,
    scales=Pointer,
    group_size=Int,
    group_offset=Int,
    rotated=Int,
    codebook=Codebook,
)
Pack = _structure(
    "Pack", kind=Int, source=Pointer, format=Int, row_stride=Int, column_stride=Int, matrix=Matrix, found_nan=Pointer
)
Lookup = _structure("Lookup", kind=Int, matrix=Matrix, rows=Pointer, count=Int, out=Pointer)
Linear = _structure(
    "Linear", kind=Int, matrix=Matrix, bias=Pointer, x=Pointer, rows=Int, activation=Int, residual=Pointer, out=Pointer
)
Projection = _structure("Projection", matrix=Matrix, bias=Pointer)
Experts = _structure(
    "Experts",
    kind=Int,
    up=Pointer,
    down=Pointer,
    count=Int,
    chosen=Int,
    gains=Pointer,
    x=Pointer,
    scores=Pointer,
    rows=Int,
    activation=Int,
    residual=Pointer,
    out=Pointer,
)
Elementwise = _structure(
    "Elementwise",
    kind=Int,
    function=Int,
    x=Pointer,
    y=Pointer,
    rows=Int,
    width=Int,
    y_width=Int,
    x_stride=Int,
    y_stride=Int,
    activation=Int,
    factor=c_double,
    out=Pointer,
)
Norm = _structure(
    "Norm", kind=Int, x=Pointer, rows=Int, width=Int, scale=Pointer, shift=Pointer, eps=c_double, out=Pointer
)
NormHeads = _structure(
    "NormHeads",
    kind=Int,
    qkv=Pointer,
    tokens=Int,
    query_heads=Int,
    kv_heads=Int,
    head_size=Int,
    query_scale=Pointer,
    key_scale=Pointer,
    eps=c_double,
    norms_values=Int,
)
Attention = _structure(
    "Attention",
    qkv=Pointer,
    tokens=Int,
    query_heads=Int,
    kv_heads=Int,
    head_size=Int,
    cos=Pointer,
    sin=Pointer,
    query_gain=Pointer,
    pairs=Int,
    scale=c_double,
    only_queries=Int,
    starts=Pointer,
    sequences=Int,
    rounded=Int,
    out=Pointer,
)
PackedAttention = _structure("PackedAttention", kind=Int, attention=Attention)
Cache = _structure("Cache", keys=Pointer, values=Pointer, format=Int, slots=Int, block_size=Int, scales=Pointer)
PagedAttention = _structure(
    "PagedAttention",
    kind=Int,
    attention=Attention,
    cache=Cache,
    slots=Pointer,
    context_lengths=Pointer,
    block_tables=Pointer,
    table_width=Int,
    table_stride=Int,
    window=Int,
    last_visible=Pointer,
)
DeltaRule = _structure(
    "DeltaRule",
    kind=Int,
    x=Pointer,
    steps=Pointer,
    tokens=Int,
    key_heads=Int,
    value_heads=Int,
    key_size=Int,
    value_size=Int,
    taps=Int,
    convolution=Pointer,
    decay_rates=Pointer,
    time_bias=Pointer,
    norm_scale=Pointer,
    norm_eps=c_double,
    states=Pointer,
    slots=Int,
    starts=Pointer,
    read_slots=Pointer,
    write_slots=Pointer,
    sequences=Int,
    out=Pointer,
)
Draw = _structure("Draw", temperature=c_double, top_k=Int, top_p=c_double, min_p=c_double, key=c_uint64)
Sample = _structure("Sample", kind=Int, logits=Pointer, rows=Int, vocabulary=Int, draws=Pointer, out=Pointer)


def activation_code(name: str | None) -> int:
    if name not in ACTIVATIONS:
        raise ValueError(f"unknown activation {name!r}")
    return ACTIVATIONS[name]


def matrix_shape(name: str, tensor: Tensor) -> torch.Size:
    if tensor.dim() != 2:
        raise ValueError(f"{name} must have two dimensions, not shape {tuple(tensor.shape)}")
    return tensor.shape


def pointer(
    name: str,
    tensor: Tensor | None,
    shape: tuple[int, ...],
    dtype: torch.dtype = torch.float32,
    *,
    spaced_rows: bool = False,
) -> int | None:
    """The address of a tensor, after checking that it has the shape, type and strides that the library assumes."""
    if tensor is None:
        return None
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {tuple(tensor.shape)}")
    if tensor.dtype != dtype or not tensor.is_cpu:
        raise ValueError(f"{name} must be {dtype} on the CPU, not {tensor.dtype} on {tensor.device}")
    if not (tensor.is_contiguous() or (spaced_rows and tensor.stride(-1) == 1)):
        raise ValueError(f"{name} must be contiguous, but has strides {tensor.stride()}")
    return tensor.data_ptr()
