"""Gemma 4's two encoders: a tower with rotary positions on two axes, and the unified models' single projection."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from vlm.architecture import Heads, TowerConfig
from vlm.kernels import Rotation, Weight, join_rows
from vlm.parallel.layers import PROJECTIONS, Norm, Residual, RowParallelLinear, rank_range
from vlm.parallel.loader import Loader
from vlm.parallel.partition import HeadShard, scaled
from vlm.prompt import Tile
from vlm.text.rotary import frequencies
from vlm.text.sandwich import Sandwich
from vlm.vision.encoder import Pass, Tower
from vlm.vision.padded import PaddedLayers
from vlm.vision.vit import Patches, average_squares, run_blocks

_LAYER_NORM_EPS = 1e-5  # PyTorch's default, which the config cannot change
# The 12B's projection of a patch overflows float16. The norm after it ignores scale, so it is made this much smaller.
_SHRINK = 2**-6
Bounds = tuple[float, float] | None


@dataclass(frozen=True)
class Gemma4TowerOptions:
    pool: int  # patches along a token's edge
    table_size: int  # learned positions on each axis
    longest_side: int  # the most of those that a tile uses
    rope_theta: float
    clipped: bool  # whether each linear layer clamps its input and its output to stored bounds
    standardized: bool


class Gemma4Tower(Tower):
    """Gives a row for each square of `pool` by `pool` patches."""

    def __init__(self, loader: Loader, config: TowerConfig, options: Gemma4TowerOptions) -> None:
        self._kernels, self._config, self._pool = loader.kernels, config, options.pool
        embedder, width = loader.at("patch_embedder"), config.width
        self._patches = Patches(config, loader.kernels)
        self._projection = embedder.pack(embedder.at("input_proj").matrix((width, 3 * config.patch_edge**2)))
        table = embedder.read("position_embedding_table", (2, options.table_size, width))
        self._table = embedder.keep(table[:, : options.longest_side])
        self._frequencies = frequencies(config.heads.size // 2, options.rope_theta).to(loader.kernels.device)
        layers = (loader.at(f"encoder.layers.{index}") for index in range(config.layers))
        blocks = [_block(layer, config, options.clipped) for layer in layers]
        self._layers = PaddedLayers(loader.kernels, config, partial(run_blocks, blocks))
        names = ("std_bias", "std_scale") if options.standardized else ()
        self._statistics = [loader.keep(loader.read(name, (width,)), torch.float32) for name in names]

    def __call__(self, tiles: Sequence[Tile]) -> Pass[Tensor]:
        grids = [self._config.grid(tile) for tile in tiles]
        lengths = [rows * columns for rows, columns in grids]
        xs, ys = _coordinates(grids, self._kernels.device)
        angles = torch.cat([xs[:, None] * self._frequencies, ys[:, None] * self._frequencies], 1)
        rotation, positions = Rotation(angles.cos(), angles.sin()), self._table[0, xs] + self._table[1, ys]
        # The model itself takes pixels from 0..1 to -1..1.
        pixels = self._patches.normalised(tiles).mul_(2).sub_(1).to(self._kernels.activation_dtype)
        x = yield from self._layers(
            Residual(self._kernels.linear(pixels, self._projection, residual=positions)), rotation, lengths
        )
        images = zip(x.split(lengths), grids, strict=True)
        pooled = torch.cat([average_squares(image, columns, self._pool) for image, (_, columns) in images])
        pooled *= self._config.width**0.5
        if self._statistics:
            pooled = (pooled - self._statistics[0]) * self._statistics[1]
        return pooled

    def capture(self) -> None:
        self._layers.capture()


class PatchEmbedder(Tower):
    """In place of a tower: a projection of each patch, and a learned position, between layer norms."""

    def __init__(self, loader: Loader, config: TowerConfig, table_size: int) -> None:
        self._kernels, self._config = loader.kernels, config
        self._patches = Patches(config, loader.kernels)
        width, inputs, dense = config.width, 3 * config.patch_edge**2, loader.at("patch_dense")
        matrix = dense.matrix((width, inputs), bias=True)
        self._projection = dense.pack(matrix, dense.read("bias", (width,)) * _SHRINK)
        self._table = loader.keep(loader.read("pos_embedding", (table_size, 2, width)))
        self._norms = [
            Norm(loader.at(name), size, _LAYER_NORM_EPS * scale**2, centred=True)
            for name, size, scale in (("patch_ln1", inputs, 1), ("patch_ln2", width, _SHRINK), ("pos_norm", width, 1))
        ]

    def __call__(self, tiles: Sequence[Tile]) -> Pass[Tensor]:
        yield from ()  # it has no layers to pause after
        before, after, with_position = self._norms
        xs, ys = _coordinates([self._config.grid(tile) for tile in tiles], self._kernels.device)
        pixels = self._patches.normalised(tiles).to(self._kernels.activation_dtype)
        x = after(self._kernels.linear(before(pixels).mul_(_SHRINK), self._projection))
        return with_position.add_and_norm(Residual(x, self._table[xs, 0] + self._table[ys, 1]))[1]


class Projector:
    """An RMSNorm with no scale, then a linear layer. Whole on every rank."""

    def __init__(self, loader: Loader, config: TowerConfig, output_width: int) -> None:
        self._kernels, self._eps = loader.kernels, config.norm_eps
        self._weight = loader.pack(loader.matrix((output_width, config.width)))

    def __call__(self, x: Tensor) -> Tensor:
        # The tower's rows can be too large for float16 until they are normed.
        normed = torch.rms_norm(x.float(), x.shape[1:], eps=self._eps)
        return self._kernels.linear(normed.to(self._kernels.activation_dtype), self._weight)


def _coordinates(grids: Sequence[tuple[int, int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Each patch's column and row."""
    patches = [(torch.arange(rows * columns, device=device), columns) for rows, columns in grids]
    return torch.cat([index % columns for index, columns in patches]), torch.cat([i // n for i, n in patches])


def _block(loader: Loader, config: TowerConfig, clipped: bool) -> Sandwich:
    attention, mlp = _Attention(loader.at("self_attn"), config, clipped), _MLP(loader.at("mlp"), config, clipped)
    return Sandwich(loader, attention, mlp, config.width, config.norm_eps)


class _Attention:
    def __init__(self, loader: Loader, config: TowerConfig, clipped: bool) -> None:
        self._kernels, self._eps, size = loader.kernels, config.norm_eps, config.heads.size
        own = HeadShard.of(config.head_count, config.head_count, loader.group.size, loader.group.rank).query
        self._heads, columns = Heads(len(own), len(own), size), scaled(own, size)
        # A stored head rotates each of its halves within itself. The kernels pair element i with i + size / 2.
        order = torch.arange(size, device="cpu").view(2, 2, -1).transpose(0, 1).flatten()
        rotated = (torch.arange(len(own), device="cpu")[:, None] * size + order).flatten()
        shape = config.width, config.width
        self._qkv = _Inputs(loader, PROJECTIONS, shape, columns, clipped, orders=(rotated, rotated, None))
        self._scales = [loader.keep(loader.read(f"{x}_norm.weight", (size,))[order]) for x in "qk"]
        self._output = _Output(loader.at("o_proj"), shape, columns, clipped)

    def __call__(self, x: Tensor, lengths: Sequence[int], rotation: Rotation) -> Tensor:
        qkv, (query_scale, key_scale) = self._qkv(x), self._scales
        self._kernels.norm_heads(qkv, self._heads, query_scale, key_scale, self._eps, values=True)
        return self._output(self._kernels.packed_attention(qkv, self._heads, lengths, rotation, scale=1.0))


class _MLP:
    def __init__(self, loader: Loader, config: TowerConfig, clipped: bool) -> None:
        self._kernels, self._activation = loader.kernels, config.activation
        columns, shape = rank_range(loader, config.mlp_width), (config.mlp_width, config.width)
        self._gated: Weight | None = None
        if clipped:  # a clamp comes before the activation, so that cannot be fused
            self._both = _Inputs(loader, ("gate_proj", "up_proj"), shape, columns, clipped, orders=(None, None))
        else:
            parts = [loader.at(f"{name}_proj.linear").matrix(shape, columns) for name in ("gate", "up")]
            self._gated = loader.pack(join_rows(parts), gated=True)
        self._down = _Output(loader.at("down_proj"), (config.width, config.mlp_width), columns, clipped)

    def __call__(self, x: Tensor) -> Tensor:
        if self._gated:
            return self._down(self._kernels.linear(x, self._gated, activation=self._activation))
        gates, ups = self._both(x).tensor_split(2, 1)
        return self._down(self._kernels.gate(ups, gates, self._activation))


class _Inputs:
    """This rank's rows of modules that read one input, side by side. Those that clamp it alike share a product."""

    def __init__(
        self,
        loader: Loader,
        names: Sequence[str],
        shape: tuple[int, int],
        rows: range,
        clipped: bool,
        orders: Sequence[Tensor | None],
    ) -> None:
        self._kernels = loader.kernels
        modules = [loader.at(name) for name in names]
        stored = [module.at("linear").matrix(shape, rows) for module in modules]
        matrices = [matrix if order is None else matrix[order] for matrix, order in zip(stored, orders, strict=True)]
        parts = zip([_bounds(module, "input", clipped) for module in modules], matrices, strict=True)
        self._products = [
            (bounds, loader.pack(join_rows([matrix for _, matrix in alike])))
            for bounds, alike in groupby(parts, key=lambda part: part[0])
        ]
        self._output_bounds = [_bounds(module, "output", clipped) for module in modules]

    def __call__(self, x: Tensor) -> Tensor:
        ys = [self._kernels.linear(x.clamp(*bounds) if bounds else x, weight) for bounds, weight in self._products]
        y = torch.cat(ys, 1) if len(ys) > 1 else ys[0]
        for part, bounds in zip(y.tensor_split(len(self._output_bounds), 1), self._output_bounds, strict=True):
            _clamp(part, bounds)
        return y


class _Output:
    def __init__(self, loader: Loader, shape: tuple[int, int], columns: range, clipped: bool) -> None:
        self._linear = RowParallelLinear(loader.at("linear"), shape, columns, bias=False)
        self._before, self._after = _bounds(loader, "input", clipped), _bounds(loader, "output", clipped)

    def __call__(self, x: Tensor) -> Tensor:
        """May overwrite `x`."""
        return _clamp(self._linear(_clamp(x, self._before)), self._after)


def _bounds(module: Loader, side: str, clipped: bool) -> Bounds:
    if not clipped:
        return None
    return module.number(f"{side}_min", (), -math.inf), module.number(f"{side}_max", (), math.inf)


def _clamp(x: Tensor, bounds: Bounds) -> Tensor:
    return x.clamp_(*bounds) if bounds else x
