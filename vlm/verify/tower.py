"""This engine's image embeddings. Its workers never hand those out, so ranks are started for the purpose."""

import queue
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from pathlib import Path

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from vlm.checkpoint.spec import ModelSpec
from vlm.config import EngineConfig
from vlm.engine.commands import Load, Placement
from vlm.engine.executor.ipc import Channel, Child
from vlm.engine.executor.launch import LOOPBACK
from vlm.engine.worker.device import claim_device
from vlm.engine.worker.load import load_shard, open_weights
from vlm.kernels import select_kernels
from vlm.models import family_of
from vlm.parallel.mesh import Mesh
from vlm.prompt import Prompt, Tile

_TILES_AT_ONCE = 4  # enough to pack several and to share them out, in little memory


class Encode(msgspec.Struct, tag=True):
    load: Load
    batches: list[list[Tile]]


class Encoded(msgspec.Struct, tag=True):
    tiles: dict[bytes, tuple[int, bytes]]  # by key: the number of rows, and their float32 values


Incoming = Encode


def engine_embeddings(config: EngineConfig, spec: ModelSpec, prompts: list[Prompt]) -> dict[bytes, Tensor]:
    """By tile key. A cluster's layout may not fit this machine, so with Ray the tower runs on one local rank."""
    if config.distributed_executor_backend == "ray":
        config = replace(config, tensor_parallel_size=1, device="cpu" if config.device == "cpu" else "auto")
    tiles = list({span.tile.key: span.tile for prompt in prompts for span in prompt.spans}.values())
    batches = [tiles[start : start + _TILES_AT_ONCE] for start in range(0, len(tiles), _TILES_AT_ONCE)]
    if config.tensor_parallel_size == 1:
        encoded = encode(Encode(Load(config, spec, 0, Placement("", 0, 1)), batches))
    else:
        encoded = _on_ranks(config, spec, batches)
    return {
        key: torch.frombuffer(bytearray(values), dtype=torch.float32).view(rows, -1)
        for key, (rows, values) in encoded.tiles.items()
    }


def _on_ranks(config: EngineConfig, spec: ModelSpec, batches: list[list[Tile]]) -> Encoded:
    size = config.tensor_parallel_size
    with tempfile.TemporaryDirectory(prefix="vlm-") as folder, ThreadPoolExecutor(size) as pool, ExitStack() as stack:
        ranks = []
        for rank in range(size):
            ranks.append(Child(f"tower rank {rank}", encode.__module__, Encoded, config.rank_timeout, LOOPBACK))
            stack.callback(ranks[-1].close)
            stack.callback(ranks[-1].kill)
        for rank, child in enumerate(ranks):
            child.send(
                Encode(Load(config, spec, rank, Placement(str(Path(folder, "rendezvous")), rank, size)), batches)
            )
        answers = [pool.submit(child.receive) for child in ranks]
        for answer in as_completed(answers):  # if one fails, the others wait for it for ever
            answer.result()
        return answers[0].result()


@torch.inference_mode()
def encode(job: Encode) -> Encoded:
    config, spec, placement = job.load.config, job.load.spec, job.load.placement
    device = claim_device(config, placement)
    group = Mesh(job.load.rank, config.tensor_parallel_size, 1, placement.rendezvous, device).group
    kernels = select_kernels(device, getattr(torch, spec.dtype), config.kernels)
    # The first of as many stages as there can be holds the tower, and next to none of the decoder.
    thinnest = replace(config, pipeline_parallel_size=family_of(spec).decoder.max_stages)
    with open_weights(config, spec, show_progress=False) as checkpoint:
        encoder = load_shard(thinnest, spec, checkpoint, kernels, group, 0).encode
    assert encoder
    return Encoded(
        {
            tile.key: (len(rows), rows.float().cpu().numpy().tobytes())
            for batch in job.batches
            for tile, rows in zip(batch, encoder(batch), strict=True)
        }
    )


def serve(inbox: queue.SimpleQueue[Encode], channel: Channel) -> None:
    while True:
        channel.send(encode(inbox.get()))
