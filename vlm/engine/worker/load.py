"""Loads one rank's shard of a model: its stage's layers, and on the first stage the encoder."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import repeat
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from vlm.checkpoint.adapters.config import AdapterConfig
from vlm.checkpoint.adapters.merge import AdapterFiles, MergedTensors
from vlm.checkpoint.files import local_folder
from vlm.checkpoint.spec import ModelSpec
from vlm.checkpoint.tensors import Checkpoint, StoredTensors
from vlm.config import EngineConfig
from vlm.engine.commands import RankReport
from vlm.kernels import Kernels
from vlm.models import family_of
from vlm.models.dummy import DummyTensors
from vlm.models.family import Family, VisionFamily
from vlm.parallel.group import Group
from vlm.parallel.loader import Loader, TensorSource
from vlm.parallel.partition import HeadShard, assign_by_cost, stage_layers
from vlm.prompt import Tile
from vlm.text.decoder import PAGED, RECURRENT, WINDOWED, Decoder
from vlm.vision.encoder import Encoder, Pass


@dataclass(frozen=True)
class Shard:
    decoder: Decoder
    encode: Encoder | None  # on the first stage of a vision model
    report: RankReport


def load_shard(
    config: EngineConfig, spec: ModelSpec, source: TensorSource, kernels: Kernels, group: Group, stage: int
) -> Shard:
    family = family_of(spec)
    loader = Loader(
        source,
        kernels,
        group,
        rounding=spec.rounding,
        quantization=spec.quantization,
        adjacent_pairs=spec.weights_format == "mistral",
        fp8_kv_cache=config.kv_cache_dtype != "auto",
    )
    layers = _layers_by_stage(config, family)[stage]
    decoder = Decoder(
        loader,
        family.decoder,
        family.build_layer,
        layers,
        body_names=family.body_names,
        head_names=family.head_names,
        load_layer_inputs=family.load_layer_inputs,
    )
    encode, tower_heads = None, 0
    if isinstance(family, VisionFamily) and stage == 0:
        tower_group = Group() if config.mm_encoder_tp_mode == "data" else group
        encode = family.load_encoder(replace(loader.unquantized("fp8").in_eight_bits(), group=tower_group))
        if tower_group.size < group.size:
            encode = _DataParallelEncoder(encode, kernels, group, family)
        count = family.tower.head_count
        tower_heads = len(HeadShard.of(count, count, tower_group.size, tower_group.rank).query)
    heads = HeadShard.of(family.decoder.heads.query, family.decoder.heads.kv, group.size, group.rank)
    unit_bytes: Counter[int] = Counter()
    for state, pool in decoder.states:
        unit_bytes[pool] += state.unit_bytes(kernels, config.block_size)
    report = RankReport(
        stage=stage,
        layers=(layers.start, layers.stop),
        query_heads=len(heads.query),
        kv_heads=len(heads.kv),
        tower_heads=tower_heads,
        weight_bytes=loader.held_bytes,
        block_bytes=unit_bytes[PAGED],
        window_block_bytes=unit_bytes[WINDOWED],
        state_bytes=unit_bytes[RECURRENT],
        feature_bytes=family.decoder.feature_width * kernels.activation_dtype.itemsize if encode else 0,
    )
    return Shard(decoder, encode, report)


def _layers_by_stage(config: EngineConfig, family: Family) -> list[range]:
    """The tower and the head are weighed in decoder layers, by their multiply-adds for one token or patch."""
    decoder, tower = family.decoder, 0
    layer = decoder.width * (sum(decoder.heads.widths) + decoder.heads.widths[0] + 3 * decoder.mlp_width)
    if isinstance(family, VisionFamily):
        tower = family.tower.layers * family.tower.width * (4 * family.tower.width + 2 * family.tower.mlp_width)
    head = decoder.vocab_size * decoder.width
    uncut = decoder.layers - decoder.max_stages  # these go with the head
    *stages, last = stage_layers(decoder.max_stages, config.pipeline_parallel_size, tower / layer, head / layer + uncut)
    return [*stages, range(last.start, decoder.layers)]


class _DataParallelEncoder(Encoder):
    """Each rank encodes some of the tiles with its own copy of the tower, and every rank gets all the rows."""

    def __init__(self, whole: Encoder, kernels: Kernels, group: Group, family: VisionFamily) -> None:
        self._whole, self._kernels, self._group, self._family = whole, kernels, group, family

    def capture(self) -> None:
        self._whole.capture()

    def start(self, tiles: Sequence[Tile]) -> Pass[Sequence[Tensor]]:
        kernels, group, family = self._kernels, self._group, self._family
        mine = assign_by_cost([tile.width * tile.height for tile in tiles], group.size)[group.rank]
        encodings: Sequence[Tensor] = ()
        if mine:
            encodings = yield from self._whole.start([tiles[index] for index in mine])
        else:  # it must reach the sum in the same step as the others
            yield from repeat(None, family.tower.layers)
        counts = [family.feature_rows(tile) for tile in tiles]  # asking the others would make a GPU's host wait
        shape = sum(counts), family.decoder.feature_width
        rows = torch.zeros(shape, dtype=kernels.activation_dtype, device=kernels.device)
        parts = rows.split(counts)
        for index, encoding in zip(mine, encodings, strict=True):
            parts[index].copy_(encoding)
        group.sum(rows)
        return parts


@contextmanager
def open_weights(
    config: EngineConfig, spec: ModelSpec, *, show_progress: bool
) -> Iterator[Checkpoint | MergedTensors | DummyTensors]:
    if config.load_format == "dummy":
        yield DummyTensors(spec)
        return
    adapter = spec.adapter
    base = msgspec.structs.replace(config, model=adapter.base) if adapter else config
    folder = local_folder(base, spec.folder, spec.weights_format)
    with Checkpoint(folder, spec.weights_format, show_progress=show_progress) as checkpoint, ExitStack() as files:
        if adapter:
            folder = local_folder(msgspec.structs.replace(config, model=adapter.name), adapter.folder, "adapter")
            yield with_adapter(spec, checkpoint, AdapterFiles(folder, files), folder)
        else:
            yield checkpoint


def with_adapter(spec: ModelSpec, base: StoredTensors, adapter: StoredTensors, folder: Path) -> MergedTensors:
    """`folder` has the adapter's config."""
    family = family_of(spec)
    sizes = family.decoder.heads.size, family.tower.heads.size if isinstance(family, VisionFamily) else 0
    return MergedTensors(base, adapter, AdapterConfig.read(folder), spec, tied=family.decoder.tied, head_sizes=sizes)
