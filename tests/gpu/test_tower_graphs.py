"""A tower gives the same rows from its graphs. Without a GPU they are replayed on the CPU, or run eagerly."""

import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

from tests.support import checkpoints
from tests.support.families import full_only
from tests.support.graphs import replay_on_the_cpu
from tests.support.oracle import Oracle
from tests.support.photos import noise, user
from tests.support.processes import forked_ranks
from tests.support.same import traced
from vlm import LLM
from vlm.architecture import Heads
from vlm.checkpoint.tensors import Checkpoint
from vlm.config import EngineConfig
from vlm.engine.worker.worker import Worker
from vlm.kernels import graphs, select_kernels
from vlm.kernels.lengths import PaddedLengths
from vlm.kernels.reference import ReferenceKernels
from vlm.kernels.triton import packed_attention, sdpa
from vlm.models import family_of, resolve_model
from vlm.parallel.group import Group
from vlm.parallel.loader import Loader
from vlm.prompt import Tile
from vlm.vision import padded
from vlm.vision.encoder import finish


@pytest.mark.parametrize("family", ["idefics3", full_only("gemma3")])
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


# Few heads and layers, since the interpreter runs one program at a time.
_TWO_HEADS = {"num_attention_heads": 2, "hidden_size": 32, "head_dim": 16}
SLIM = {
    "pixtral": _TWO_HEADS | {"num_attention_heads": 1, "head_dim": 32},
    "lighton_ocr": _TWO_HEADS,
    "qwen2_vl": {"depth": 2, "num_heads": 1, "embed_dim": 32},
    "qwen2_5_vl": {"depth": 2, "num_heads": 1, "hidden_size": 32},
    "qwen3_vl": {"depth": 2, "num_heads": 1, "hidden_size": 32, "deepstack_visual_indexes": [0]},
    "gemma4_small": _TWO_HEADS | {"num_key_value_heads": 2},
}


@pytest.fixture
def slim(family, tiny_pixtral, saved, tmp_path):
    folder = shutil.copytree(tiny_pixtral if family == "pixtral" else saved(family), tmp_path / "model")
    config = transformers.AutoConfig.from_pretrained(folder)
    config.vision_config.update(SLIM[family])
    return checkpoints._save(transformers.AutoModelForImageTextToText.from_config(config), folder)


@pytest.mark.parametrize("family", [name if name == "qwen2_5_vl" else full_only(name) for name in SLIM])
@torch.inference_mode()
def test_images_of_any_shape(slim, family, device, monkeypatch):
    model, replays, replay = family_of(resolve_model(EngineConfig(model=slim))), [], graphs._Graphs.__call__
    side = {"pixtral": 1, "gemma4_small": 3}.get(family, 2)  # of a token, in patches
    monkeypatch.setattr(padded, "_STEP", 10 * side**2)
    monkeypatch.setattr(padded, "_MOST_PATCHES", 20 * side**2)
    monkeypatch.setattr(graphs._Graphs, "__call__", lambda self, shape: replays.append(shape) or replay(self, shape))
    if device.type == "cpu":
        replay_on_the_cpu(monkeypatch)
    with Checkpoint(Path(slim), show_progress=False) as checkpoint:
        reference, captured = (
            model.load_encoder(Loader(checkpoint, select_kernels(where, torch.float32, kernels), Group()))
            for where, kernels in ((torch.device("cpu"), "reference"), (device, "triton"))
        )
    captured.capture()
    # Rows and columns of tokens, and whether a graph holds them. Those that share one differ in lengths or positions.
    passes = [([(4, 5)], True), ([(3, 4)], True), ([(4, 3)], True), ([(2, 3), (3, 2)], True), ([(3, 7)], False)]
    passes += [([(1, 1)] * 8, True), ([(1, 1)] * 9, False), ([(1, 2)], True)]
    for turn, (grids, fits) in enumerate(passes):
        sizes = [[count * side * model.tower.patch_edge for count in grid] for grid in grids]
        images = [noise(width, height, 10 * turn + index) for index, (height, width) in enumerate(sizes)]
        tiles = [Tile.of(*image.size, image.tobytes()) for image in images]
        replays.clear()
        running = captured.start(tiles)
        for _ in range(model.tower.layers):
            next(running)
        torch.testing.assert_close([rows.cpu() for rows in finish(running)], [*reference(tiles)], atol=1e-4, rtol=1e-4)
        assert len(replays) == fits


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_padding_changes_no_bit_of_attention(device, monkeypatch):
    """Nor do the lengths that came before, and PyTorch's fused attention takes no part in a graph."""
    kernels, heads, tokens = select_kernels(device, torch.float16, "triton"), Heads(1, 1, 16), 256
    qkv, lengths = torch.randn(tokens, 48, device=device).half(), PaddedLengths(tokens, 3, device)
    alone = [kernels.packed_attention(part, heads, [len(part)], None) for part in qkv[:140].split([9, 131])]
    monkeypatch.setattr(sdpa, "LONG", 8)
    assert kernels.packed_attention(qkv, heads, lengths, None).isfinite().all()
    lengths.fill([1, 1, 129])
    lengths.fill([9, 131])
    assert kernels.packed_attention(qkv, heads, lengths, None).isfinite().all()
    qkv[140:] = torch.nan
    assert torch.equal(kernels.packed_attention(qkv, heads, lengths, None)[:140], torch.cat(alone))


CHAT = [user(noise(40, 70), noise(50, 20, 1), "What?")]
ON_CPU = {"max_num_seqs": 2, "max_num_batched_tokens": 64, "max_model_len": 128, "num_gpu_blocks_override": 16}
ON_CPU |= {"dtype": "float32", "device": "cpu", "kernels": "reference"}


@contextmanager
def as_on_a_gpu(fills):
    """The reference kernels in a GPU's shapes. Each padded pass adds its lengths to the file `fills`."""
    fill = PaddedLengths.fill

    def noted(self, lengths):
        with fills.open("a") as file:
            print(*lengths, file=file)
        fill(self, lengths)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(ReferenceKernels, "pads_lengths", True)
        monkeypatch.setattr(Worker, "on_gpu", property(lambda _: True, lambda *_: None), raising=False)
        monkeypatch.setattr(PaddedLengths, "fill", noted)
        yield


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "lengths"), [("weights", ["15 8", "15 8"]), full_only("data", ["15", "8"])])
def test_ranks_pad_alike(tiny_pixtral, tmp_path, mode, lengths):
    fills, layout = tmp_path / "fills", {"tensor_parallel_size": 2, "mm_encoder_tp_mode": mode}
    with forked_ranks(as_on_a_gpu, fills), LLM(tiny_pixtral, **layout, **ON_CPU) as llm:
        fills.write_text("")
        Oracle(tiny_pixtral).check(llm.chat(CHAT, traced(3))[0], CHAT)
    assert sorted(fills.read_text().splitlines()) == lengths


@pytest.mark.parametrize(
    ("options", "captured"),
    [({"language_model_only": True}, False), full_only({"enforce_eager": True}, False), full_only({}, True)],
)
def test_graphs_that_would_never_run_are_not_captured(tiny_pixtral, tmp_path, options, captured):
    with as_on_a_gpu(tmp_path / "fills"), mock.patch.object(padded.PaddedLayers, "capture") as capture:
        LLM(tiny_pixtral, **ON_CPU | options).close()
    assert capture.called == captured


@pytest.mark.parametrize("family", ["pixtral"])
@torch.inference_mode()
def test_every_rank_stays_eager_if_one_replaces_its_attention(slim, device, monkeypatch, caplog):
    """PyTorch's reads the lengths on the host. The second rank has no heads, and so finds no fault of its own."""
    monkeypatch.setenv("VLM_KERNEL_FALLBACK", "1")
    monkeypatch.setattr(sdpa, "LONG", 70)
    monkeypatch.setattr(packed_attention, "_packed_attention", None)  # so that it cannot be launched
    monkeypatch.setattr(graphs, "capture_shapes", lambda *_: pytest.fail("a rank has captured its tower"))
    ranks, votes = [select_kernels(device, torch.float32, "triton") for _ in range(2)], []
    qkv = torch.ones(1, 48, device=device)
    ranks[0].self_check(lambda: ranks[0].packed_attention(qkv, Heads(1, 1, 16), [1], None), votes.append)
    ranks[1].self_check(lambda: None, lambda choices: choices.copy_(votes[-1]))
    assert caplog.text.count("follows its images runs without CUDA graphs") == 2
    model, tiles = family_of(resolve_model(EngineConfig(model=slim))), [Tile.of(32, 16, noise(32, 16).tobytes())]
    with Checkpoint(Path(slim), show_progress=False) as checkpoint:
        reference, *encoders = (
            model.load_encoder(Loader(checkpoint, kernels, Group()))
            for kernels in (select_kernels(torch.device("cpu"), torch.float32, "reference"), *ranks)
        )
    for encoder in encoders:
        encoder.capture()
        torch.testing.assert_close(encoder(tiles)[0].cpu(), reference(tiles)[0], atol=1e-4, rtol=1e-4)
    assert all(kernels.fits_graphs for kernels in ranks)  # the decoder keeps its own
