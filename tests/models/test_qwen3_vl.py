"""Qwen3-VL on random weights, against transformers."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.oracle import Oracle
from tests.support.photos import noise, user
from tests.support.qwen import IMAGE_SETTINGS, save_qwen3_vl
from tests.support.same import Trace, assert_same, traced
from vlm import LLM
from vlm.config import EngineConfig
from vlm.engine.capacity.planner import measure_rank
from vlm.engine.commands import Loaded, StepPlan
from vlm.engine.executor.ipc import Channel
from vlm.engine.scheduler.budgets import choose_budgets
from vlm.engine.scheduler.scheduler import Scheduler
from vlm.errors import ConfigError
from vlm.kernels import select_kernels
from vlm.models import family_of, image_geometry, qwen3_vl, resolve_model
from vlm.models.dummy import DummyTensors
from vlm.parallel.loader import Loader

WIDE, TALL, SMALL, LARGE = noise(130, 70), noise(60, 170, 1), noise(9, 5, 2), noise(400, 300, 3)
CONVERSATIONS = [
    [user("Compare ", WIDE, TALL, " and ", SMALL, WIDE, ".")],
    [user("No image at all.")],
    [user(LARGE, "What?"), {"role": "assistant", "content": "Noise."}, user("And ", TALL)],
    [user(WIDE)],
]
TIGHT = {"max_num_batched_tokens": 13, "block_size": 4, "num_gpu_blocks_override": 40, "max_model_len": "auto"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_qwen3_vl(tmp_path_factory.mktemp("qwen3_vl"))


@pytest.fixture(scope="module")
def oracle(model):
    return Oracle(model)


def check_all(llm, oracle, tokens=16):
    outputs = llm.chat(CONVERSATIONS, traced(tokens))
    for output, conversation in zip(outputs, CONVERSATIONS, strict=True):
        oracle.check(output, conversation)
    return outputs


def edited(model, tmp_path, file, change):
    path = shutil.copytree(model, tmp_path / "model") / file
    settings = json.loads(path.read_text())
    change(settings)
    path.write_text(json.dumps(settings))
    return str(path.parent)


def geometry_of(model, max_edge=None):
    return image_geometry(resolve_model(EngineConfig(model=model)), max_edge)


@pytest.mark.parametrize("bounds", [{}, {"min_pixels": 1024, "max_pixels": 9000}, {"max_pixels": 4096**2}], ids=str)
def test_pixels_and_grids_are_the_processors(model, tmp_path, bounds):
    folder = edited(model, tmp_path, "preprocessor_config.json", lambda settings: settings.update(bounds))
    geometry, processor = geometry_of(folder), transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    edges = [(1, 1), (48, 80), (112, 144), (16, 16), (64, 64), (192, 192), (193, 209), (3, 600), (2000, 10), (17, 3400)]
    for size in [*edges, *np.random.default_rng(0).integers(3, 500, (40, 2)).tolist()]:
        image = noise(*size)
        expected = processor([image], return_tensors="np", do_rescale=False, do_normalize=False)
        [tile], [slots], [(_, rows, columns)] = geometry.cut(image), geometry.layout(*size), expected.image_grid_thw
        assert (tile.height, tile.width, slots.count) == (16 * rows, 16 * columns, rows * columns // 4), size
        squares = np.frombuffer(tile.pixels, np.uint8).reshape(rows // 2, 2, 16, columns // 2, 2, 16, 3)
        patches = squares.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, 256)
        np.testing.assert_array_equal(patches, expected.pixel_values.reshape(-1, 3, 2, 256)[:, :, 0], str(size))


@pytest.mark.parametrize("size", [(4, 10000), (10000, 4), (1, 100_000), (40, 9000), (300, 200), (5, 5)])
@pytest.mark.parametrize("max_edge", [None, 100, 32, 7])
def test_any_shape_stays_within_the_bounds(model, size, max_edge):
    geometry = geometry_of(model, max_edge)
    [tile], [slots] = geometry.cut(noise(*size)), geometry.layout(*size)
    assert 0 < slots.count * 32**2 == tile.width * tile.height <= IMAGE_SETTINGS["size"]["longest_edge"]
    assert max_edge is None or max(tile.width, tile.height) <= max(32, max_edge)


@pytest.mark.parametrize("kernels", ["native", "reference"])
def test_one_rank(model, oracle, kernels):
    with LLM(model, kernels=kernels, device="cpu") as llm:
        outputs = check_all(llm, oracle, 32)
        [thin] = llm.chat([user(noise(4, 10000), "<|image_pad|> is text here.")], traced(2))
    assert len(set(outputs[0].outputs[0].token_ids)) > 8
    assert thin.prompt_token_ids.count(oracle.model.config.image_token_id) == 36


def test_tied_bfloat16_weights_with_the_large_towers_head_size(tmp_path):
    folder = save_qwen3_vl(tmp_path, tied=True, tower_width=4 * 72, tower_heads=4, dtype=torch.bfloat16)
    oracle = Oracle(folder)
    for dtype in ("float32", "bfloat16"):
        with LLM(folder, dtype=dtype) as llm:
            oracle.check(llm.chat(CONVERSATIONS[0], traced(8))[0], CONVERSATIONS[0], dtype)


def test_fp8_weights_match_their_dequantized_copy(model, tmp_path):
    quantization = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}
    folder = Path(edited(model, tmp_path, "config.json", lambda settings: settings.update(quantization)))
    wide = shutil.copytree(model, tmp_path / "wide")
    stored, dequantized = load_file(folder / "model.safetensors"), load_file(wide / "model.safetensors")
    for name, weight in list(stored.items()):
        if weight.ndim == 2 and "embed" not in name:
            rows, columns = weight.shape
            scales = (
                torch.rand(-(-rows // 32), -(-columns // 32), generator=torch.Generator().manual_seed(0)) / 50 + 0.01
            )
            spread = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)[:rows, :columns]
            stored[name], stored[f"{name}_scale_inv"] = (weight / spread).to(torch.float8_e4m3fn), scales
            dequantized[name] = stored[name].float() * spread
    save_file(stored, folder / "model.safetensors")
    save_file(dequantized, wide / "model.safetensors", {"format": "pt"})
    with LLM(folder) as llm:
        Oracle(wide).check(llm.chat(CONVERSATIONS[0], traced(8))[0], CONVERSATIONS[0])


@pytest.mark.parametrize("chunk", [1, 5])
def test_chunks_that_end_anywhere_in_an_image(model, oracle, chunk):
    """A chunk of one token looks like a decode step, but must not skip the deep-stack features."""
    with LLM(model, max_num_batched_tokens=chunk, max_num_seqs=chunk) as llm:
        check_all(llm, oracle, 4)


def test_cache_hits_that_end_in_and_after_an_image(model, oracle):
    conversation = [user(LARGE, "What is in this picture, and why? " * 3)]
    with LLM(model, block_size=16) as llm:
        llm.chat([user(LARGE)], traced(1))
        outputs = [llm.chat(conversation, traced(8))[0] for _ in range(2)]
    image_end = outputs[0].prompt_token_ids.index(oracle.model.config.vision_end_token_id)
    assert 0 < outputs[0].num_cached_tokens < image_end < outputs[1].num_cached_tokens
    for output in outputs:
        oracle.check(output, conversation)


@pytest.mark.parametrize(
    "layout",
    [
        {},
        pytest.param({"tensor_parallel_size": 3}, marks=pytest.mark.slow),
        pytest.param(
            {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "mm_encoder_tp_mode": "data"},
            marks=pytest.mark.slow,
        ),
        pytest.param({"pipeline_parallel_size": 3}, marks=pytest.mark.slow),
    ],
    ids=lambda layout: "-".join(map(str, layout.values())) or "1",
)
def test_layouts_under_chunks_preemption_and_several_choices(model, oracle, monkeypatch, layout):
    schedulers, given_pixels = set(), set()
    schedule, send = Scheduler.schedule, Channel.send

    def watched_send(channel, message):
        if isinstance(message, StepPlan) and message.encode:
            given_pixels.add(channel)
        send(channel, message)

    monkeypatch.setattr(Scheduler, "schedule", lambda self: schedulers.add(self) or schedule(self))
    monkeypatch.setattr(Channel, "send", watched_send)
    with LLM(model, **TIGHT, **layout) as llm:
        check_all(llm, oracle, 40)
        [output] = llm.chat(CONVERSATIONS[3], traced(8, temperature=1, seed=0, n=2))
    prompt, pixels = oracle.inputs(CONVERSATIONS[3])
    for choice in output.outputs:
        reply = list(choice.token_ids)
        assert_same(choice, Trace(reply, list(oracle.logprobs(prompt, reply[:-1], pixels)[-len(reply) :])))
    assert schedulers.pop().preemptions
    assert len(given_pixels) == (layout.get("tensor_parallel_size", 1) if layout else 0)


def test_the_plan_counts_wide_rows(model):
    config = EngineConfig(model=model, pipeline_parallel_size=2, mm_encoder_cache_gb=0, max_model_len="auto")
    spec, kernels = resolve_model(config), select_kernels(torch.device("cpu"), torch.float32, "reference")
    first, second = (measure_rank(config, spec, DummyTensors(spec, "meta"), kernels, rank) for rank in range(2))
    assert (first.feature_bytes, second.feature_bytes) == (4 * 96 * 4, 0)
    assert second.layers[0] < 3, "the layouts' test needs a deep-stack layer on the second stage"
    free = 10 * first.block_bytes + 36 * first.feature_bytes  # 36 rows are the largest image
    for free_bytes, blocks in [(free, 10), (free - 1, 9)]:
        ranks = [Loaded(first, "cuda", "", free_bytes), Loaded(second, "cuda", "", 2**30)]
        assert choose_budgets(config, family_of(spec), ranks)[0].blocks == blocks


@pytest.mark.parametrize("fault", ["one axis", "swapped axes", "no decode offset", "swapped levels"])
def test_the_comparison_notices(model, oracle, monkeypatch, fault):
    positions, axes, at = qwen3_vl.Qwen3VL.positions, qwen3_vl.interleaved_axes, Loader.at
    swapped = {f"deepstack_merger_list.{level}": f"deepstack_merger_list.{3 - level}" for level in (1, 2)}
    faults = {
        "one axis": (qwen3_vl.Qwen3VL, "positions", lambda *_: None),
        "swapped axes": (qwen3_vl, "interleaved_axes", lambda *given: tuple(-axis % 3 for axis in axes(*given))),
        "no decode offset": (qwen3_vl.Qwen3VL, "positions", lambda *given: replace(positions(*given), offset=0)),
        "swapped levels": (Loader, "at", lambda loader, name: at(loader, swapped.get(name, name))),
    }
    monkeypatch.setattr(*faults[fault])
    with LLM(model) as llm, pytest.raises(AssertionError, match="token"):
        oracle.check(llm.chat(CONVERSATIONS[0], traced(4))[0], CONVERSATIONS[0])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda config: config["vision_config"].update(deepstack_visual_indexes=[0, 9]), "deepstack_visual_indexes"),
        (lambda config: config["vision_config"].update(patch_size=14), "patch_size"),
    ],
)
def test_refusals(model, tmp_path, change, named):
    with pytest.raises(ConfigError, match=named):
        resolve_model(EngineConfig(model=edited(model, tmp_path, "config.json", change)))
