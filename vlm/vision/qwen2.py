"""The tower of Qwen2-VL and Qwen2.5-VL: images of any shape, with rotary positions, and in 2.5 mostly in windows."""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vlm.architecture import TowerConfig
from vlm.kernels import Rotation
from vlm.kernels.staging import to_device
from vlm.parallel.layers import MLP, AttentionWeights, Norm, Residual
from vlm.parallel.loader import Loader
from vlm.prompt import Tile
from vlm.text.rotary import frequencies
from vlm.vision.encoder import Encoder, Pass
from vlm.vision.padded import PaddedLayers
from vlm.vision.vit import Block, PatchEmbedding


class PatchOrder:
    """Patches as a tower holds them: by tile, then by window, then by the square that becomes a token.

    A window is `window` by `window` tokens, or else the whole tile.
    """

    def __init__(self, grids: Sequence[tuple[int, int]], merge: int, window: int | None, device: torch.device) -> None:
        self.tile_lengths = [rows * columns for rows, columns in grids]
        self.window_lengths: list[int] = []
        tokens, patches, places, start = [], [], [], 0
        for rows, columns in grids:
            edge = window or max(rows, columns)
            window_row, window_column = np.indices((rows // merge, columns // merge)).reshape(2, -1) // edge
            windows = window_row * (window_column[-1] + 1) + window_column
            order = windows.argsort(kind="stable")
            squares = np.arange(rows * columns).reshape(-1, merge, columns // merge, merge).swapaxes(1, 2)
            patch = squares.reshape(-1, merge**2)[order].flatten()
            self.window_lengths += (np.bincount(windows) * merge**2).tolist()
            tokens.append(order.argsort() + start // merge**2)
            patches.append(patch + start)
            places.append(np.stack(divmod(patch, columns), 1))
            start += rows * columns
        # `patches` puts rows of patches in this order, and `tokens` puts the merged rows back in the prompt's.
        self.tokens, self.patches, self._places = (
            to_device(torch.from_numpy(np.concatenate(parts)), device) for parts in (tokens, patches, places)
        )

    def rotation(self, frequencies: Tensor) -> Rotation:
        """A patch's row turns the first half of the pairs, and its column the second."""
        angles = (self._places[:, :, None] * frequencies).flatten(1)
        return Rotation(angles.cos(), angles.sin())


class Qwen2Encoder(Encoder):
    def __init__(
        self,
        loader: Loader,
        config: TowerConfig,
        rope_theta: float,
        mlp_names: Sequence[str],
        *,
        frames: int,
        merge: int,
        output_width: int,
        centred: bool,
        window: int | None = None,
        whole_blocks: Collection[int] = (),
    ) -> None:
        """With a `window`, only `whole_blocks` attend across a tile. Norms are LayerNorms if `centred`."""
        self._config, self._merge, self._window = config, merge, window
        self._frequencies = frequencies(config.heads.size // 2, rope_theta).to(loader.kernels.device)
        self._patches = PatchEmbedding(loader.at("patch_embed.proj"), config, bias=False, frames=frames)
        blocks = [block(loader.at(f"blocks.{i}"), config, mlp_names, centred) for i in range(config.layers)]
        layers = partial(_layers, blocks, whole_blocks)
        self._layers = PaddedLayers(loader.kernels, config, layers, window=window and (window * merge) ** 2)
        self._norm = Norm(loader.at("merger.ln_q"), config.width, config.norm_eps, centred=centred)
        self._joined = joined = config.width * merge**2
        self._mlp = MLP(loader.at("merger.mlp"), ("0", "2"), (joined, joined, output_width), "gelu", bias=True)

    def capture(self) -> None:
        self._layers.capture()

    def start(self, tiles: Sequence[Tile]) -> Pass[Sequence[Tensor]]:
        grids = [self._config.grid(tile) for tile in tiles]
        order = PatchOrder(grids, self._merge, self._window, self._frequencies.device)
        rotation, windows = order.rotation(self._frequencies), [order.window_lengths] if self._window else []
        x = yield from self._layers(
            Residual(self._patches(tiles)[order.patches]), rotation, order.tile_lengths, *windows
        )
        if x.dtype == torch.float16:  # which Qwen2.5-VL-3B's last block overflows on large images
            x.clamp_(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max)
        merged = self._mlp(self._norm(x).view(-1, self._joined))
        return merged[order.tokens].split([length // self._merge**2 for length in order.tile_lengths])


def _layers(
    blocks: Sequence[Block],
    whole_blocks: Collection[int],
    residual: Residual,
    rotation: Rotation,
    tiles: Sequence[int],
    windows: Sequence[int] | None = None,
) -> Pass[Tensor]:
    for index, each in enumerate(blocks):
        residual = each(residual, tiles if windows is None or index in whole_blocks else windows, rotation)
        yield
    return residual.total()


def block(loader: Loader, config: TowerConfig, mlp_names: Sequence[str], centred: bool) -> Block:
    first, second = (Norm(loader.at(n), config.width, config.norm_eps, centred=centred) for n in ("norm1", "norm2"))
    return Block(
        loader,
        (first, second),
        AttentionWeights(loader.at("attn"), config.width, config.heads, bias=True, output="proj", fused="qkv"),
        MLP(loader.at("mlp"), mlp_names, config.mlp_widths, config.activation, bias=True),
    )
