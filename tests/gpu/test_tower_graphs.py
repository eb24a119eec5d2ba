"""A tower of fixed tiles gives the same rows from its graphs. Without a GPU the graphs' padded shapes run eagerly."""

from pathlib import Path

import pytest
import torch

from tests.support.photos import noise
from vlm.checkpoint.tensors import Checkpoint
from vlm.config import EngineConfig
from vlm.kernels import graphs, select_kernels
from vlm.models import family_of, resolve_model
from vlm.parallel.group import Group
from vlm.parallel.loader import Loader
from vlm.vision.encoder import finish


@pytest.mark.parametrize("family", ["idefics3", "gemma3"])
@torch.inference_mode()
def test_any_number_of_tiles(tiny_idefics3, saved, monkeypatch, family):
    folder = tiny_idefics3 if family == "idefics3" else saved(family)
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    kernels, replays = select_kernels(device, torch.float32, "triton" if device.type == "cuda" else "reference"), []

    def capture(step, most):
        replay = graphs.capture(device, step, most)
        return lambda count: replays.append(count) or replay(count)

    monkeypatch.setattr(kernels, "capture", capture)
    model = family_of(resolve_model(EngineConfig(model=folder)))
    with Checkpoint(Path(folder), show_progress=False) as checkpoint:
        eager, captured = (model.load_encoder(Loader(checkpoint, kernels, Group())) for _ in range(2))
    captured.capture()
    counts = [8, 3, 1, 9, 5, 2, 7, 8]  # more shapes than attention caches work lists for
    for turn, count in enumerate(counts):
        tiles = [model.geometry(None).cut(noise(64, 64, 10 * turn + index))[0] for index in range(count)]
        running = captured.start(tiles)
        for _ in range(model.tower.layers):  # ranks agree on where a pass may pause, with graphs or without
            next(running)
        torch.testing.assert_close(torch.cat(finish(running)), torch.cat(eager(tiles)), atol=1e-4, rtol=1e-4)
    assert replays == [count for count in counts if count <= 8]
