"""What is particular to Qwen2-VL and Qwen2.5-VL, against transformers. test_matrix.py has the rest."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers.video_utils import VideoMetadata

from tests.support import qwen
from tests.support.families import full_only
from tests.support.fp8 import edited
from tests.support.oracle import Oracle
from tests.support.photos import noise
from tests.support.same import traced
from tests.support.videos import pan, save_video, watching
from vlm import LLM, ConfigError
from vlm.checkpoint.tensors import Checkpoint
from vlm.config import EngineConfig, VideoSampling
from vlm.kernels import select_kernels
from vlm.media.video_geometry import VideoInfo
from vlm.models import family_of, resolve_model
from vlm.models.discovery import resolve_settings
from vlm.models.qwen2_vl import reference_video_class
from vlm.models.reference_video import load_video_processor
from vlm.models.registry import video_geometry
from vlm.parallel.group import Group
from vlm.parallel.loader import Loader

CHAT = watching("Compare ", noise(150, 70), noise(60, 170, 1))


@pytest.fixture(scope="module")
def model(saved):
    return saved("qwen2_5_vl")


def geometry_of(model):
    return video_geometry(resolve_model(EngineConfig(model=model)), None)


@pytest.mark.parametrize("kind", [full_only("qwen2_vl"), "qwen2_5_vl"])
def test_the_new_tensor_names_with_a_nested_config_and_a_stored_head(tmp_path, kind):
    folder = qwen.save_qwen2_vl(tmp_path, kind, published=False)
    assert b"model.language_model.layers" in (tmp_path / "model.safetensors").read_bytes()
    with LLM(folder) as llm:
        Oracle(folder).check(llm.chat(CHAT, traced(4))[0], CHAT)


def test_the_published_layout_has_the_old_names(model):
    assert b'"visual.blocks.0.' in Path(model, "model.safetensors").read_bytes()


def test_an_override_reaches_a_decoder_whose_settings_are_stored_twice(model, tmp_path):
    folder = edited(model, tmp_path / "model", text_config=json.loads(Path(model, "config.json").read_text()))
    spec = resolve_settings(EngineConfig(model=str(folder), hf_overrides={"max_position_embeddings": 99}))
    assert family_of(spec).decoder.max_positions == 99


@pytest.mark.parametrize("asked", [{}, {"fps": 0.7}, {"fps": 9, "num_frames": 31}, {"num_frames": 7}], ids=str)
def test_the_sampled_frames_are_the_processors(model, asked):
    geometry = replace(geometry_of(model), asked=VideoSampling(**asked))
    processor, random = load_video_processor(reference_video_class(), model), np.random.default_rng(0)
    by_rate = {"fps": asked.get("fps", 2), "max_frames": asked.get("num_frames")}
    for _ in range(300):
        frames, fps = int(10 ** random.uniform(1, 4)), float(random.choice([0.5, 1, 24, 30000 / 1001, 60]))
        metadata = VideoMetadata(frames, fps, duration=frames / fps)
        wanted = processor.sample_frames(metadata, **asked if list(asked) == ["num_frames"] else by_rate).tolist()
        # Rounding now and then takes the processor one index past the end.
        wanted = [index for index in wanted if index < frames]
        assert geometry.sample(VideoInfo((9, 9), frames, fps, frames / fps)) == wanted, (frames, fps)


@pytest.mark.parametrize("frames", [1, 2, 3])
def test_a_video_of_fewer_frames_than_a_tile_or_than_were_asked_for(model, frames):
    for asked in ({}, {"num_frames": 1}, {"num_frames": 50}):
        geometry = replace(geometry_of(model), asked=VideoSampling(**asked))
        assert geometry.sample(VideoInfo((9, 9), frames, 30, frames / 30)) == [0, 1][:frames]


@pytest.mark.parametrize("capped", [False, True])
def test_frame_sizes_are_the_processors(model, tmp_path, capped, monkeypatch):
    folder, random = edited(model, tmp_path / "model"), np.random.default_rng(0)
    settings = qwen.QWEN2_SETTINGS | {"max_pixels": 12845056, "cap_pixels_per_frame": capped}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    geometry, processor = geometry_of(str(folder)), load_video_processor(reference_video_class(), folder)
    monkeypatch.setattr("vlm.models.reference_video._OnTorchAlone.resize", lambda _, size, **__: size)
    for _ in range(300):
        frames, width, height = (int(10 ** random.uniform(*span)) for span in [(0.4, 2.8), (1.5, 3.7), (1.5, 3.7)])
        video = torch.empty(1, frames, 3, height, width, device="meta")
        wanted = processor.resize(video, processor.size, None, 28, cap_pixels_per_frame=capped)
        assert geometry.sizes((width, height), frames) == [(wanted.width, wanted.height)]


def test_the_same_frames_at_another_rate_have_other_positions_and_other_blocks(model, tmp_path):
    """At the slow rate time runs past the rows and columns, and at the fast one several tiles share a moment."""
    oracle, sampling, frames, cached = Oracle(model), {"num_frames": 12}, pan(12, (84, 56)), []
    lossless = {"qp": "0"}  # so that only the rate differs
    with LLM(model, block_size=4, media_io_kwargs={"video": sampling}) as llm:
        for rate in (10, 3):
            chat = watching(save_video(tmp_path / f"{rate}.mp4", frames, rate=rate, options=lossless), "What happens?")
            [output] = llm.chat(chat, traced(4))
            oracle.check(output, chat, **sampling)
            cached.append(output.num_cached_tokens)
    first_slot = output.prompt_token_ids.index(oracle.model.config.video_token_id)
    assert first_slot < cached[1] <= first_slot + 6  # the first tile, which has no time


@pytest.mark.families
def test_a_last_block_that_overflows_float16(model, tmp_path):
    """As the published 3B's does on large images. Only the GPU's kernels keep activations in float16."""
    pytest.importorskip("triton")
    folder = edited(
        model, tmp_path / "model", lambda tensors: tensors["visual.blocks.2.mlp.down_proj.weight"][0].mul_(2e5)
    )
    family = family_of(resolve_model(EngineConfig(model=str(folder))))
    tiles, device = (
        family.geometry(None).cut(noise(56, 56)),
        torch.device("cuda" if torch.cuda.is_available() else "cpu"),
    )

    def encoded(dtype, kernels):
        loader = Loader(Checkpoint(folder, show_progress=False), select_kernels(device, dtype, kernels), Group())
        return family.load_encoder(loader)(tiles)[0].float()

    wanted = encoded(torch.float32, "reference")
    assert (encoded(torch.float16, "triton") - wanted).norm() < 0.01 * wanted.norm()


def test_calls_are_hermes_though_the_template_has_no_tools(tmp_path):
    folder = qwen.save_qwen2_5_vl(tmp_path, tags=("<tool_call>", "</tool_call>"))
    parameters = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters, "strict": True}}]
    with LLM(folder) as llm:
        params = traced(200, ignore_eos=False)
        [output] = llm.chat(CHAT, params, tools=tools, tool_choice="required", parallel_tool_calls=False)
    [call] = output.outputs[0].tool_calls
    assert call.name == "weather" and json.loads(call.arguments)["unit"] in "CF"
    assert '<tool_call>\n{"name": "NAME"' in output.prompt


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}, "mrope_section .* add up to 8"),
        ({"vision_config": {"out_hidden_size": 256, "window_size": 14}}, "window_size"),
        ({"vision_config": {"out_hidden_size": 64}}, "out_hidden_size"),
        ({"layer_types": ["sliding_attention"] * 3}, "needs use_sliding_window"),
        ({"layer_types": ["full_attention"]}, "lists 1 of 3 layers"),
    ],
)
def test_refusals(model, tmp_path, change, named):
    with pytest.raises(ConfigError, match=named):
        resolve_model(EngineConfig(model=str(edited(model, tmp_path / "model", **change))))
