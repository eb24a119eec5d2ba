"""What is particular to Gemma. test_matrix.py compares its logits with transformers' under each layout."""

import json
import random
import shutil
from fractions import Fraction
from pathlib import Path

import jsonschema
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

from tests.support import gemma
from tests.support.families import full_only
from tests.support.oracle import Oracle
from tests.support.photos import noise
from tests.support.same import traced
from tests.support.videos import pan, save_video, watching
from vlm import LLM, ConfigError, RequestError, SamplingParams
from vlm.chat.builder import PromptBuilder
from vlm.config import EngineConfig, VideoSampling
from vlm.media.gemma_geometry import TOKEN_BUDGETS, TokenBudget
from vlm.models import family_of
from vlm.models.discovery import resolve_settings
from vlm.models.registry import image_geometry
from vlm.prompt import ChatInput, ContextLimit, ImageSpan, Prompt, RawInput
from vlm.verify.measures import PIXELS, normalised, pixels_gap
from vlm.verify.reference_model import reference_settings
from vlm.verify.reference_prompts import ReferencePrompts
from vlm.verify.tower import engine_embeddings

CHAT = watching(noise(150, 70), "What is in this picture?")


def prompt_of(model, given, **options):
    config = EngineConfig(model=str(model), **options)
    spec = resolve_settings(config)
    builder = PromptBuilder(config, spec, image_geometry(spec, config.max_image_edge))
    prompt = builder.build(builder.render(given), ContextLimit(10**6))
    return prompt.token_ids, [normalised(span.tile, family_of(spec).tower) for span in prompt.spans]


def assert_same_inputs(ours, model, chat, max_edge=None, **sampling):
    theirs = ReferencePrompts(str(model), reference_settings(str(model))).inputs(
        chat, max_edge, VideoSampling(**sampling)
    )
    assert ours[0] == theirs.token_ids and pixels_gap(ours[1], theirs.tiles).size <= PIXELS


def with_file(model, folder, name, change):
    """A copy of the model, with one of its JSON files changed in place by `change`."""
    path = Path(shutil.copytree(model, folder / "copy"), name)
    change(stored := json.loads(path.read_text()))
    path.write_text(json.dumps(stored))
    return path.parent


@pytest.mark.parametrize("max_edge", [None, full_only(100)])
def test_pan_and_scan(saved, tmp_path, max_edge):
    settings = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 30, "pan_and_scan_max_num_crops": 3}
    cropping = with_file(saved("gemma3"), tmp_path, "preprocessor_config.json", lambda it: it.update(settings))
    sizes = [(301, 70), (50, 125), (119, 100), (120, 100), (200, 29), (1, 1)]
    chat = watching("See ", *(noise(*size) for size in sizes), "\nand more")
    ours = prompt_of(saved("gemma3"), ChatInput(chat, mm_processor_kwargs=settings), max_image_edge=max_edge)
    assert len(ours[1]) > len(sizes)
    assert_same_inputs(ours, cropping, chat, max_edge)
    assert prompt_of(cropping, ChatInput(chat), max_image_edge=max_edge)[0] == ours[0]


def test_sizes_within_a_budget_are_transformers():
    rng = random.Random(0)
    for _ in range(20_000):
        width, height, tokens = *(int(2 ** rng.uniform(0, 13)) for _ in "wh"), rng.choice(TOKEN_BUDGETS)
        ours = TokenBudget(tokens=tokens, token_edge=48, longest_edge=2**20, resample=3).fit(width, height)
        assert ours[::-1] == get_aspect_ratio_preserving_size(height, width, 16, 9 * tokens, 3)


@pytest.mark.parametrize("family", ["gemma4_small", full_only("gemma4_unified")])
@pytest.mark.parametrize(("max_edge", "sampling"), [(None, {"num_frames": 40}), (100, {"fps": 0.05})])
def test_budgets_and_frames(saved, tmp_path, family, max_edge, sampling):
    def raise_budgets(stored):
        for part in stored.values():
            part["max_soft_tokens"] = 140

    larger = with_file(saved(family), tmp_path, "processor_config.json", raise_budgets)
    chat = watching(noise(900, 5), save_video(tmp_path / "clip.mp4", pan(7, (90, 60)), rate=Fraction(1, 11)), "And?")
    given = ChatInput(chat, mm_processor_kwargs={"max_soft_tokens": 140}, media_io_kwargs={"video": sampling})
    assert_same_inputs(prompt_of(saved(family), given, max_image_edge=max_edge), larger, chat, max_edge, **sampling)


@pytest.mark.parametrize(
    ("family", "given", "cause"),
    [
        ("gemma3", ChatInput(CHAT, mm_processor_kwargs={"pan_and_scan_max_num_crops": 17}), "from 1 to 16"),
        ("gemma3", ChatInput(CHAT, mm_processor_kwargs={"do_pan_and_scan": "yes"}), "true or false"),
        ("gemma4_small", ChatInput(CHAT, mm_processor_kwargs={"max_soft_tokens": 100}), "one of 70, 140"),
        ("gemma4_small", ChatInput(CHAT, mm_processor_kwargs={"max_soft_tokens": [70]}), "one of 70, 140"),
        *(
            ("gemma4_small", ChatInput([{"role": "user", "content": [{"type": kind}]}]), "audio is not supported")
            for kind in ("input_audio", "audio_url", "audio")
        ),
        ("gemma4_small", RawInput({"prompt": "<|audio|>", "multi_modal_data": {"audio": [0]}}), "audio"),
        (
            "gemma3",
            RawInput({"prompt": "<image_soft_token><start_of_image>", "multi_modal_data": {"image": noise(9, 9)}}),
            "may not itself hold <image_soft_token>",
        ),
    ],
)
def test_bad_requests_are_refused(saved, family, given, cause):
    with pytest.raises(RequestError, match=cause):
        prompt_of(saved(family), given)


@pytest.mark.parametrize(
    ("family", "overrides", "cause"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"mm_tokens_per_image": 25}, "equal squares"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"num_hidden_layers": 5}, "layer_types must have an entry for each of 5"),
        ("gemma4_small", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_small", {"num_kv_shared_layers": 6}, "must leave a layer of each type"),
        ("gemma4_small", {"vision_config": None}, "needs a vision_config"),
        ("gemma4_small", {"enable_moe_block": True}, "needs moe_intermediate_size"),
    ],
)
def test_bad_configs_are_refused(saved, family, overrides, cause):
    with pytest.raises(ConfigError, match=cause):
        resolve_settings(EngineConfig(model=saved(family), hf_overrides=overrides))


def test_rope_scaling_stretches_only_the_full_layers(saved):
    config = EngineConfig(model=saved("gemma3_text"), rope_scaling={"rope_type": "linear", "factor": 4.0})
    rotaries = family_of(resolve_settings(config)).rotaries
    assert [(each.rope_type, each.rope_theta) for each in rotaries.values()] == [("default", 1e4), ("linear", 1e6)]


def _renamed(*pairs):
    def change(tensors):
        for old, new in pairs:
            assert any(name.startswith(old) for name in tensors), old
            tensors = {(new + n.removeprefix(old) if n.startswith(old) else n): t for n, t in tensors.items()}
        return tensors

    return change


def _with_idle_projections(tensors):
    """The published E2B stores keys and values for the layers that share another's."""
    idle = ("k_proj.weight", "v_proj.weight", "k_norm.weight")
    return tensors | {f"model.language_model.layers.7.self_attn.{name}": torch.ones(1) for name in idle}


_TOWER, _EMBEDDER = "model.vision_tower.", "model.embed_vision."
OTHER_NAMES = {
    "gemma3 as published": (
        lambda folder: gemma.save_gemma3(folder, head=True, save_original_format=False),
        _renamed(
            ("model.language_model.", "language_model.model."),
            (_TOWER, "vision_tower.vision_model."),
            ("model.multi_modal", "multi_modal"),
        ),
    ),
    "gemma3 of transformers 4.52": (
        lambda folder: gemma.save_gemma3(folder, save_original_format=False),
        _renamed((_TOWER, _TOWER + "vision_model.")),
    ),
    "gemma3 as in memory": (lambda folder: gemma.save_gemma3(folder, save_original_format=False), dict),
    "gemma4 as published": (gemma.save_gemma4_small, _with_idle_projections),
    "unified as in memory": (lambda folder: gemma.save_gemma4_unified(folder, save_original_format=False), dict),
}


@pytest.mark.parametrize("form", [name if "as published" in name else full_only(name) for name in OTHER_NAMES])
def test_other_tensor_names(form, tmp_path):
    save, change = OTHER_NAMES[form]
    oracle, path = Oracle(save(tmp_path)), tmp_path / "model.safetensors"
    tensors = change({name: tensor.clone() for name, tensor in load_file(path).items()})
    path.unlink()  # the oracle may still map it
    save_file(tensors, path)
    with LLM(tmp_path) as llm:
        oracle.check(llm.chat(CHAT, traced(2))[0], CHAT)


@pytest.mark.families
def test_gemma_3_is_refused_where_activations_would_be_float16(saved):
    pytest.importorskip("triton")
    with pytest.raises(ConfigError, match="overflow in float16"):
        LLM(saved("gemma3_text"), kernels="triton", dtype="float16")


@pytest.mark.families
def test_heads_of_the_published_sizes_over_an_image_of_the_usual_budget(tmp_path):
    model = gemma.save_gemma4_unified(tmp_path, changes=gemma.PUBLISHED_HEADS)
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": {"patch_size": 4}}))
    with LLM(model) as llm:
        [output] = llm.chat(CHAT, traced(8))
    assert output.image_tokens[0] > 250
    Oracle(model).check(output, CHAT)


@pytest.mark.parametrize("family", [full_only("gemma3"), "gemma4_small"])
def test_a_forced_call_and_its_result(saved, family):
    schema = {"properties": {"unit": {"enum": ["C", "F"]}, "city": {"type": "string", "maxLength": 4}}}
    schema["required"] = ["unit", "city"]
    options = {"tools": [{"type": "function", "function": {"name": "get", "parameters": schema}}]}
    options |= {"tool_choice": "required", "parallel_tool_calls": False, "enable_thinking": family != "gemma3"}
    params = SamplingParams(temperature=0, max_tokens=100, thinking_token_budget=3)
    with LLM(saved(family)) as llm:
        [call] = llm.chat(CHAT, params, **options)[0].outputs[0].tool_calls
        turn = {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
        result = {"role": "tool", "tool_call_id": call.id, "content": CHAT[0]["content"]}
        [second] = llm.chat([*CHAT, {"role": "assistant", "tool_calls": [turn]}, result], params, **options)
    for each in (call, *second.outputs[0].tool_calls):
        jsonschema.validate(json.loads(each.arguments), schema)
    assert len(second.image_tokens) == 2 and second.outputs[0].finish_reason == "tool_calls"


@pytest.mark.families
def test_a_projection_of_patches_beyond_float16(tmp_path):
    pytest.importorskip("triton")
    path = Path(gemma.save_gemma4_unified(tmp_path), "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for name in ("patch_ln1.weight", "patch_dense.weight"):
        tensors[f"model.vision_embedder.{name}"] *= 400
    save_file(tensors, path)
    config = EngineConfig(model=str(tmp_path), kernels="triton", dtype="float16")
    spec, reference = resolve_settings(config), Oracle(tmp_path)
    tiles = image_geometry(spec, 48).cut(image := noise(60, 40))
    [ours] = engine_embeddings(config, spec, [Prompt([], [ImageSpan(tiles[0], [])])]).values()
    with torch.no_grad():
        [theirs] = reference.model.model.get_image_features(**reference.inputs(watching(image), 48)[1]).pooler_output
    assert (ours - theirs).norm() < 0.01 * theirs.norm()


@pytest.mark.families
@pytest.mark.parametrize("family", ["gemma4_small", "gemma4_moe", "gemma4_unified"])
def test_a_small_image_on_the_triton_kernels(saved, family):
    pytest.importorskip("triton")
    chat, limits = watching(noise(60, 40)), {"max_image_edge": 24, "max_model_len": 64, "max_num_seqs": 1}
    with LLM(saved(family), kernels="triton", dtype="float32", **limits) as llm:
        Oracle(saved(family)).check(llm.chat(chat, traced(1))[0], chat, max_edge=24)
