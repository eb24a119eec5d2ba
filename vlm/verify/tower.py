"""This engine's image embeddings. Its workers never hand those out, so ranks are started for the purpose."""

import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from pathlib import Path

import torch
from msgspec.structs import replace
from torch import Tensor

from vlm.checkpoint.spec import ModelSpec
from vlm.config import EngineConfig
from vlm.engine.commands import Load, Placement
from vlm.engine.executor.ipc import Child
from vlm.engine.executor.launch import LOOPBACK
from vlm.prompt import Prompt, Tile
from vlm.verify.tower_rank import Encode, Encoded, encode

_TILES_AT_ONCE = 4  # enough to pack several and to share them out, in little memory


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
