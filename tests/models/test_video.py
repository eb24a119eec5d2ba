"""Video on random weights of SmolVLM2 and Qwen3-VL, against transformers' processors and models."""

import json
import shutil

import av
import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers import AutoConfig
from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor
from transformers.models.smolvlm.video_processing_smolvlm import SmolVLMVideoProcessor
from transformers.video_utils import VideoMetadata

from tests.support.oracle import Oracle
from tests.support.photos import noise
from tests.support.qwen import save_qwen3_vl
from tests.support.same import assert_all_same, traced
from tests.support.videos import pan, save_smolvlm2, save_video, watching
from vlm import LLM, RequestError
from vlm.chat.builder import PromptBuilder
from vlm.config import EngineConfig
from vlm.media import video as video_module
from vlm.media.video_geometry import VideoInfo
from vlm.media.video_resize import resize_frame
from vlm.models import family_of, image_geometry, resolve_model
from vlm.models.discovery import resolve_settings
from vlm.models.reference_video import load_video_processor
from vlm.models.registry import video_geometry
from vlm.prompt import ChatInput, ContextLimit
from vlm.verify.measures import normalised
from vlm.verify.reference_prompts import ReferencePrompts


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        "smolvlm": save_smolvlm2(tmp_path_factory.mktemp("smolvlm")),
        "qwen": save_qwen3_vl(tmp_path_factory.mktemp("qwen")),
    }


@pytest.fixture(scope="module", params=["smolvlm", "qwen"])
def model(request, models):
    return models[request.param]


@pytest.fixture(scope="module")
def oracle(model):
    return Oracle(model)


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, max_num_batched_tokens=29) as llm:
        yield llm


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """The first gives Qwen an odd number of frames, and the second is long enough for SmolVLM2 to trim its ends."""
    folder = tmp_path_factory.mktemp("clips")
    return save_video(folder / "a.mp4", pan(37, (200, 120))), save_video(folder / "b.mov", pan(70, (48, 90)), rate=4)


def geometry_of(model, max_edge=None):
    return video_geometry(resolve_model(EngineConfig(model=model)), max_edge)


def with_video_settings(model, tmp_path, **changes):
    path = shutil.copytree(model, tmp_path / "model") / "video_preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(path.parent)


def test_resizing_gives_torchs_bytes():
    random = np.random.default_rng(0)
    for resample, mode in [(1, "lanczos"), (2, "bilinear"), (3, "bicubic")] * 15:
        height, width, *target = random.integers(1, 300, 4).tolist()
        frame = random.integers(0, 2, (height, width, 3), np.uint8) * 255  # so that sums overshoot
        wanted = functional.interpolate(torch.tensor(frame).permute(2, 0, 1)[None], target, mode=mode, antialias=True)
        assert resize_frame(frame, [target[::-1]], resample) == wanted[0].permute(1, 2, 0).numpy().tobytes()


def test_the_sampled_frames_are_the_processors(models):
    random = np.random.default_rng(0)
    for name, kind in [("smolvlm", SmolVLMVideoProcessor), ("qwen", Qwen3VLVideoProcessor)]:
        geometry, processor = geometry_of(models[name]), load_video_processor(kind, models[name])
        for _ in range(500):
            frames, fps = int(10 ** random.uniform(0, 5)), float(random.choice([0.5, 1, 24, 30000 / 1001, 60]))
            wanted = processor.sample_frames(VideoMetadata(frames, fps, duration=frames / fps))
            assert geometry.sample(VideoInfo((9, 9), frames, fps, frames / fps)) == wanted.tolist(), (frames, fps)


@pytest.mark.parametrize("capped", [False, True])
def test_qwens_frame_sizes_are_the_processors(models, tmp_path, capped):
    size = {"shortest_edge": 4096, "longest_edge": 25165824}
    folder = with_video_settings(models["qwen"], tmp_path, size=size, cap_pixels_per_frame=capped)
    images = tmp_path / "model" / "preprocessor_config.json"
    images.write_text(json.dumps(json.loads(images.read_text()) | {"max_pixels": 2**24}))
    geometry, processor = geometry_of(folder), load_video_processor(Qwen3VLVideoProcessor, folder)
    random = np.random.default_rng(0)
    for _ in range(300):
        frames, width, height = (int(10 ** random.uniform(*span)) for span in [(0.4, 2.8), (1.4, 3.6), (1.4, 3.6)])
        [size] = geometry.sizes((width, height), frames)
        assert geometry.sizes((height, width), frames) == [size[::-1]]
        assert -(-frames // 2) * size[0] * size[1] // 256 == processor.get_num_of_video_patches(frames, height, width)


def test_videos_alone_and_in_one_batch_with_images(llm, oracle, clips):
    short, long = clips
    chats = [watching(short, "What happens?"), watching("Compare ", long, " with ", short), watching(noise(90, 70))]
    for output, chat in zip(llm.chat(chats, traced(8)), chats, strict=True):
        oracle.check(output, chat)


def test_images_and_videos_in_one_qwen_prompt(models, clips):
    chat = watching(noise(130, 70), clips[0], "and", noise(60, 170, 1), clips[1], "?")
    with LLM(models["qwen"]) as llm:
        Oracle(models["qwen"]).check(llm.chat(chat, traced(8))[0], chat)
        [numbered] = llm.chat(chat, traced(1), chat_template_kwargs={"add_vision_id": True})
    assert numbered.prompt.count("Video: ") == 2  # so the template itself was given them


@pytest.mark.parametrize("sampling", [{"num_frames": 3}, {"fps": 0.5}, {"fps": 5, "num_frames": 9}], ids=str)
def test_a_requests_sampling(llm, oracle, clips, sampling):
    chat = watching(clips[1], "What happens?")
    [output] = llm.chat(chat, traced(2), media_io_kwargs={"video": sampling})
    oracle.check(output, chat, **sampling)
    assert output.prompt_token_ids != oracle.inputs(chat)[0]


def test_the_engines_options_in_bfloat16(model, oracle, clips):
    chat, sampling = watching(clips[0], "What happens?"), {"video": {"num_frames": 2, "backend": "opencv"}}
    with LLM(model, dtype="bfloat16", max_image_edge=100, media_io_kwargs=sampling) as llm:
        oracle.check(llm.chat(chat, traced(4))[0], chat, "bfloat16", 100, num_frames=2)
        [output] = llm.chat(chat, traced(4), media_io_kwargs={"video": {"fps": 3}})
        oracle.check(output, chat, "bfloat16", 100, fps=3)


def test_a_follow_up_uses_the_caches(llm, oracle, clips, monkeypatch):
    [first] = llm.chat(watching(clips[0], "Tell me what happens in this clip, step by step."), traced(1))
    monkeypatch.delattr(video_module, "run_parser")
    chat = watching(clips[0].read_bytes(), "Tell me what happens in this clip, in a word.")
    [second] = llm.chat(chat, traced(4))
    assert second.num_cached_tokens >= len(first.prompt_token_ids) - 48 > 64
    oracle.check(second, watching(clips[0], "Tell me what happens in this clip, in a word."))


def test_raw_prompts_and_decoded_frames(llm, clips):
    image, sampling = noise(70, 50), {"video": {"fps": 2}}
    [wanted] = llm.chat(watching(clips[0], "or", image), traced(4), media_io_kwargs=sampling)
    with av.open(str(clips[0])) as file:
        decoded = [frame.to_image() for frame in file.decode(video=0)]
    frames, taken = np.stack(decoded), [0, 6, 12, 18, 24, 30, 36]
    videos = [
        clips[0],
        [clips[0].read_bytes()],
        (frames, {"fps": 10, "do_sample_frames": True}),
        [([decoded[index] for index in taken], {"fps": 10.0, "frames_indices": np.array(taken), "duration": 3.7})],
    ]
    prompts = [
        {"prompt": wanted.prompt, "multi_modal_data": {"image": image, "video": video}, "media_io_kwargs": sampling}
        for video in videos
    ]
    assert_all_same(llm.generate(prompts, traced(4)), [wanted] * len(prompts))

    as_ids = {"prompt_token_ids": llm.get_tokenizer().encode(wanted.prompt)} | prompts[0]
    del as_ids["prompt"]
    if "<video>" in wanted.prompt:
        with pytest.raises(RequestError, match="give the prompt as text"):
            llm.generate(as_ids)
    else:
        assert_all_same(llm.generate(as_ids, traced(4)), [wanted])
    with pytest.raises(RequestError, match="for each video, but has 1 for 2"):
        llm.generate({"prompt": wanted.prompt, "multi_modal_data": {"image": image, "video": list(clips)}})


def test_frames_without_metadata_are_all_taken_at_24_a_second(llm, oracle):
    [output] = llm.chat(watching(pan(25)), traced(1))
    text = oracle.tokenizer.decode(output.prompt_token_ids)
    assert ("twenty-five frames" in text and text.count("Frame from 00:01") == 1) or "<1.0 seconds>" in text
    assert llm.chat(watching(pan(1)), traced(1))[0].outputs[0].token_ids


def test_a_placeholder_in_the_users_text_stays_text(llm, oracle, clips):
    text = "<video> and <|video_pad|> and <vid"
    [output], [plain] = (llm.chat(watching(clips[0], each, "eo>"), traced(1)) for each in (text, "x"))
    assert text + "eo>" in oracle.tokenizer.decode(output.prompt_token_ids)
    controls = set(oracle.tokenizer.added_tokens_decoder)
    assert [t for t in output.prompt_token_ids if t in controls] == [t for t in plain.prompt_token_ids if t in controls]


@pytest.mark.parametrize(
    ("options", "settings", "cause"),
    [
        ({}, {"image_mean": [0.4, 0.5, 0.5]}, "no videos, since its video processor normalises"),
        ({}, {"resample": 0}, "no videos, since .* unsupported setting"),
        ({"media_io_kwargs": {"video": {"max_duration": 9}}}, {}, "no videos, since .*'max_duration'"),
        ({"limit_mm_per_prompt": {"video": 0}}, {}, "too many videos: the request has 1"),
    ],
)
def test_what_refuses_videos_leaves_images_alone(models, tmp_path, clips, options, settings, cause):
    with LLM(with_video_settings(models["qwen"], tmp_path, **settings), **options) as llm:
        assert llm.chat(watching(noise(40, 40)), traced(1))[0].outputs[0].token_ids
        with pytest.raises(RequestError, match=cause):
            llm.chat(watching(clips[0]))


def test_videos_where_images_are_turned_off(models, clips):
    chat = watching(clips[0])
    with LLM(models["qwen"], limit_mm_per_prompt={"image": 0}, mm_encoder_cache_gb=0) as llm:
        Oracle(models["qwen"]).check(llm.chat(chat, traced(2))[0], chat)


@pytest.mark.slow
def test_two_ranks(models, clips):
    chat = watching(noise(130, 70), clips[0], "What happens?")
    with LLM(models["qwen"], tensor_parallel_size=2) as llm:
        Oracle(models["qwen"]).check(llm.chat(chat, traced(4))[0], chat)


@pytest.mark.slow
def test_the_published_smolvlm2s_prompts_and_pixels(clips):
    """Its template, tokenizer and processor, without its weights."""
    config = EngineConfig(model="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    spec = resolve_settings(config)
    builder, tower = PromptBuilder(config, spec, image_geometry(spec, None)), family_of(spec).tower
    reference = ReferencePrompts(spec.folder, AutoConfig.from_pretrained(spec.folder))
    for chat in (watching(clips[0], "What happens?"), watching(noise(600, 100), "What is this?")):
        prompt, wanted = builder.build(builder.render(ChatInput(chat)), ContextLimit(8192)), reference.inputs(chat)
        assert prompt.token_ids == wanted.token_ids
        torch.testing.assert_close([normalised(span.tile, tower) for span in prompt.spans], wanted.tiles)
