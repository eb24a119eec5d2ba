"""One rank of the tower, built as the engine builds it. Also the program of such a rank's process."""

import queue

import msgspec
import torch
from msgspec.structs import replace

from vlm.engine.commands import Load
from vlm.engine.executor.ipc import Channel
from vlm.engine.worker.device import claim_device
from vlm.engine.worker.load import load_shard, open_weights
from vlm.kernels import select_kernels
from vlm.models import family_of
from vlm.parallel.mesh import Mesh
from vlm.prompt import Tile


class Encode(msgspec.Struct, tag=True):
    load: Load
    batches: list[list[Tile]]


class Encoded(msgspec.Struct, tag=True):
    tiles: dict[bytes, tuple[int, bytes]]  # by key: the number of rows, and their float32 values


Incoming = Encode


@torch.inference_mode()
def encode(job: Encode) -> Encoded:
    config, spec, place = job.load.config, job.load.spec, job.load.place
    device = claim_device(config, place)
    group = Mesh(job.load.rank, config.tensor_parallel_size, 1, place.rendezvous, device).group
    kernels = select_kernels(device, getattr(torch, spec.dtype), config.kernels)
    # The first of as many stages as there are layers holds the tower, and next to none of the decoder.
    thinnest = replace(config, pipeline_parallel_size=family_of(spec).decoder.layers)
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
