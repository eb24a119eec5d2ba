"""SigLIP: square tiles of one size, with learned positions, and the two ways in which their patches become tokens."""

from collections.abc import Callable, Sequence
from itertools import repeat

import torch
from torch import Tensor

from vlm.architecture import TowerConfig
from vlm.parallel.layers import MLP, AttentionWeights, Norm, Residual, RowParallelLinear, rank_range
from vlm.parallel.loader import Loader
from vlm.prompt import Tile
from vlm.vision.encoder import Encoder, Pass, Tower, finish
from vlm.vision.vit import (
    LAUNCH_MULTIPLY_ADDS,
    MOST_CAPTURED_TILES,
    Block,
    PatchEmbedding,
    average_squares,
    layer_multiply_adds,
)


class SiglipTower(Tower):
    def __init__(self, loader: Loader, config: TowerConfig, side: int, *, bucketed: bool = True) -> None:
        """`side` is the number of patches along a tile's edge. `bucketed` finds positions as Idefics3 does."""
        self.side, self.width = side, config.width
        self._kernels, self._config = loader.kernels, config
        self.patches = PatchEmbedding(loader.at("embeddings.patch_embedding"), config, bias=True)
        table = loader.at("embeddings.position_embedding").floats((side * side, config.width))
        self.positions = loader.keep(table[_position_ids(side)] if bucketed else table)
        self.blocks = [_block(loader.at(f"encoder.layers.{index}"), config) for index in range(config.layers)]
        self.norm = _norm(loader.at("post_layernorm"), config)
        self._captured = self.positions.new_empty(0)  # the graphs' input: [tiles, patches, width]
        self._replay: Callable[[int], Tensor] | None = None

    def __call__(self, tiles: Sequence[Tile]) -> Pass[Tensor]:
        """The result is valid until the next pass."""
        count = len(tiles)
        if self._replay is None or count > len(self._captured):
            return (yield from _layers(self.blocks, self.norm, self._embed(tiles))).flatten(0, 1)
        self._captured[:count].copy_(self._embed(tiles))
        output = self._replay(count)
        yield from repeat(None, len(self.blocks))
        return output.flatten(0, 1)

    def capture(self) -> None:
        """Record the layers for the numbers of tiles that take less time to compute than to launch."""
        patches, width = self.positions.shape
        if most := min(MOST_CAPTURED_TILES, LAUNCH_MULTIPLY_ADDS // layer_multiply_adds(self._config, patches)):
            # The step must not refer to the tower, or a cycle would keep the weights alive.
            inputs, blocks, norm = self.positions.new_zeros(most, patches, width), self.blocks, self.norm
            self._captured = inputs
            self._replay = self._kernels.capture(lambda count: finish(_layers(blocks, norm, inputs[:count])), most)

    def _embed(self, tiles: Sequence[Tile]) -> Tensor:
        return self.patches(tiles, residual=self.positions.repeat(len(tiles), 1)).unflatten(0, (len(tiles), -1))


def _layers(blocks: Sequence[Block], norm: Norm, x: Tensor) -> Pass[Tensor]:
    """`x` and the result are [tiles, patches, width]."""
    residual, (tiles, patches, _) = Residual(x.flatten(0, 1)), x.shape
    del x
    for block in blocks:
        residual = block(residual, [patches] * tiles)
        yield
    return norm.add_and_norm(residual)[1].unflatten(0, (tiles, patches))


def _position_ids(side: int) -> Tensor:
    """Idefics3 finds a patch's row in float32, which can land one short unless `side` is a power of two."""
    fractions = torch.arange(side, dtype=torch.float32) * (1 / torch.tensor(side))
    steps = torch.bucketize(fractions, torch.arange(1 / side, 1.0, 1 / side), right=True)
    return (steps[:, None] * side + steps).flatten()


def _norm(loader: Loader, config: TowerConfig) -> Norm:
    return Norm(loader, config.width, config.norm_eps, centred=True)


def _block(loader: Loader, config: TowerConfig) -> Block:
    return Block(
        loader,
        (_norm(loader.at("layer_norm1"), config), _norm(loader.at("layer_norm2"), config)),
        AttentionWeights(loader.at("self_attn"), config.width, config.heads, bias=True, output="out_proj"),
        MLP(loader.at("mlp"), ("fc1", "fc2"), config.mlp_widths, config.activation, bias=True),
    )


class PixelShuffleEncoder(Encoder):
    """A tower whose patches are joined in squares of `merge` by `merge`, then projected to one token each."""

    def __init__(self, tower: SiglipTower, projector: Loader, merge: int, output_width: int) -> None:
        self._tower, self._merge = tower, merge
        self._merged_width = tower.width * merge**2
        self._columns = rank_range(projector, self._merged_width)
        self._projector = RowParallelLinear(projector, (output_width, self._merged_width), self._columns, bias=False)

    def capture(self) -> None:
        self._tower.capture()

    def start(self, tiles: Sequence[Tile]) -> Pass[Sequence[Tensor]]:
        squares, columns = self._tower.side // self._merge, self._columns
        patches = (yield from self._tower(tiles)).view(len(tiles) * squares, self._merge, squares, -1)
        merged = patches.transpose(1, 2).reshape(-1, self._merged_width)
        return self._projector(merged[:, columns.start : columns.stop].contiguous()).chunk(len(tiles))


class PoolingEncoder(Encoder):
    """A tower whose patches are averaged in squares of `pool` by `pool`, then normed and projected."""

    def __init__(self, tower: SiglipTower, projector: Loader, pool: int, output_width: int, norm_eps: float) -> None:
        self._tower, self._pool, self._kernels = tower, pool, projector.kernels
        self._norm = Norm(projector.at("mm_soft_emb_norm"), tower.width, norm_eps, plus_one=True)
        # It is stored as [in, out], so no quantizer takes it for a linear layer.
        matrix = projector.read("mm_input_projection_weight", (tower.width, output_width)).T
        self._weight = projector.unquantized().pack(matrix)

    def capture(self) -> None:
        self._tower.capture()

    def start(self, tiles: Sequence[Tile]) -> Pass[Sequence[Tensor]]:
        patches = yield from self._tower(tiles)
        pooled = average_squares(patches, self._tower.side, self._pool).to(self._kernels.activation_dtype)
        return self._kernels.linear(self._norm(pooled), self._weight).chunk(len(tiles))
