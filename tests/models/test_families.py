"""Random weights, with the real head counts, against transformers."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import checkpoints
from tests.support.oracle import Oracle
from tests.support.photos import noise, user
from tests.support.same import assert_same, traced
from vlm import LLM

SIZES = [(100, 70), (16, 16), (33, 200), (128, 128), (5, 40)]
IMAGES = [noise(*size, seed=seed) for seed, size in enumerate(SIZES)]
TEXT = [{"role": "user", "content": "Describe the weather in this picture, then compare the two images. " * 3}]


@pytest.fixture(scope="module", params=["native", "reference"])
def llm(tiny_vision_model, request):
    with LLM(tiny_vision_model, kernels=request.param, device="cpu") as llm:
        yield llm


@pytest.fixture(scope="module")
def oracle(tiny_vision_model):
    return Oracle(tiny_vision_model)


@pytest.mark.parametrize("count", [0, 1, 2, 3, 4, 5])
def test_images_of_different_sizes(llm, oracle, count):
    conversation = [user("Compare ", *IMAGES[:count], " the images.")]
    oracle.check(llm.chat(conversation, traced(32))[0], conversation)


def test_several_turns(llm, oracle):
    conversation = [user(IMAGES[0], "What?"), {"role": "assistant", "content": "Noise."}, user("And ", IMAGES[2])]
    oracle.check(llm.chat(conversation, traced(32))[0], conversation)


def test_the_reply_depends_on_images_and_their_order(llm):
    first, second = noise(48, 32, seed=1), noise(48, 32, seed=2)
    orders = [(first, second), (second, first), (first, first)]
    usual, *others = llm.chat([[user(*images, "Compare.")] for images in orders], traced(32))
    assert len(set(usual.outputs[0].token_ids)) > 8
    for other in others:
        assert other.prompt_token_ids == usual.prompt_token_ids
        assert other.outputs[0].token_ids != usual.outputs[0].token_ids
        with pytest.raises(AssertionError):
            assert_same(other, usual)


def test_the_reply_depends_on_where_patches_are(llm):
    image = noise(64, 64)
    moved = image.copy()
    moved.paste(image.crop((0, 0, 64, 16)), (0, 48))
    moved.paste(image.crop((0, 48, 64, 64)), (0, 0))
    usual, other = llm.chat([[user(image)], [user(moved)]], traced())
    with pytest.raises(AssertionError):
        assert_same(other, usual)


@pytest.mark.parametrize("part", ["vision", "text_model|language_model"])
def test_the_comparison_notices_a_wrong_head_order(tiny_vision_model, oracle, tmp_path, part):
    folder = shutil.copytree(tiny_vision_model, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    name = next(
        name for name in tensors if "0." in name and "q_proj.weight" in name and any(p in name for p in part.split("|"))
    )
    tensors[name] = tensors[name].roll(16, 0)
    save_file(tensors, folder / "model.safetensors")
    with LLM(folder) as llm, pytest.raises(AssertionError, match="token"):
        oracle.check(llm.chat([user(IMAGES[0])], traced())[0], [user(IMAGES[0])])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_formats_stay_close(tiny_vision_model, oracle, dtype):
    with LLM(tiny_vision_model, dtype=dtype) as llm:
        oracle.check(llm.chat([user(IMAGES[0], "What?")], traced())[0], [user(IMAGES[0], "What?")], dtype)


def test_max_image_edge_is_the_processors_longest_edge(tiny_vision_model, oracle):
    conversation = [user(noise(300, 200))]
    with LLM(tiny_vision_model, max_image_edge=96) as llm:
        [output] = llm.chat(conversation, traced(8))
    oracle.check(output, conversation, max_edge=96)
    assert len(output.prompt_token_ids) < len(oracle.inputs(conversation)[0])


def test_pixtral_with_new_tensor_names_in_several_files(tmp_path):
    folder = checkpoints.save_pixtral(tmp_path, save_original_format=False, max_shard_size="1MB")
    assert "model.vision_tower" in (tmp_path / "model.safetensors.index.json").read_text()
    with LLM(folder) as llm:
        Oracle(folder).check(llm.chat([user(IMAGES[0])], traced())[0], [user(IMAGES[0])])


def test_idefics3_with_the_patch_grid_of_its_large_model(tmp_path):
    folder = checkpoints.save_idefics3(tmp_path, tile_edge=26 * 16)
    with LLM(folder, max_image_edge=416) as llm:
        Oracle(folder).check(llm.chat([user(IMAGES[0])], traced(4))[0], [user(IMAGES[0])], max_edge=416)


LLAMA3_ROTARY = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
TEXT_MODELS = {
    "llama": {},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "no grouped queries": {"query_heads": 4, "kv_heads": 4},
    "stored in bfloat16": {"dtype": torch.bfloat16},
    "linear rotary": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    "llama3 rotary": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 1e4, **LLAMA3_ROTARY}},
    "mistral past its window": {"kind": "mistral", "sliding_window": 21},
}


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_text_models(tmp_path, name):
    folder = checkpoints.save_text_model(tmp_path, **TEXT_MODELS[name])
    with LLM(folder, dtype="float32", max_num_batched_tokens=29) as llm:
        [output] = llm.chat(TEXT, traced(32))
    Oracle(folder).check(output, TEXT)
    assert len(set(output.outputs[0].token_ids)) > 4
