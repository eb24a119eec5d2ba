"""Mistral 3 and Ministral 3, on random weights, against transformers."""

import json

import pytest
import torch

from tests.support.mistral import TRAINED_LENGTH, YARN_PARAMS, save_mistral3, save_mistral_layout
from tests.support.oracle import Oracle
from tests.support.photos import noise, user
from tests.support.same import traced
from vlm import LLM

IMAGES = [noise(*size, seed=seed) for seed, size in enumerate([(100, 70), (20, 20), (57, 300), (140, 140)])]
CHAT = [user("Compare ", *IMAGES, " the images.")]


@pytest.fixture(scope="module")
def ministral(tmp_path_factory):
    folder = save_mistral3(tmp_path_factory.mktemp("ministral3"), ministral=True)
    return folder, Oracle(folder)


def check(folder, oracle, **options):
    with LLM(folder, max_num_batched_tokens=29, **options) as llm:
        [output] = llm.chat(CHAT, traced(24))
    oracle.check(output, CHAT)
    return output


@pytest.mark.parametrize("old_names", [True, False])
def test_mistral_small(tmp_path, old_names):
    folder = save_mistral3(tmp_path, save_original_format=old_names)
    assert (b'"model.vision_tower' not in (tmp_path / "model.safetensors").read_bytes()) == old_names
    assert len(set(check(folder, Oracle(folder)).outputs[0].token_ids)) > 8


@pytest.mark.parametrize("kernels", ["native", "reference"])
def test_ministral_past_its_trained_length(ministral, kernels):
    assert len(check(*ministral, kernels=kernels, device="cpu").prompt_token_ids) > 2 * TRAINED_LENGTH


@pytest.mark.slow
def test_two_stages(ministral):
    check(*ministral, pipeline_parallel_size=2, device="cpu")


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_mistrals_layout(ministral, tmp_path, ranks):
    folder, oracle = ministral
    save_mistral_layout(oracle.model, folder, tmp_path, **YARN_PARAMS)
    check(tmp_path, oracle, tensor_parallel_size=ranks, device="cpu")


@pytest.mark.parametrize("fault", ["query growth", "amplitude", "order of merged patches"])
def test_the_comparison_notices_a_wrong(ministral, tmp_path, fault):
    folder, oracle = ministral
    params, model = json.loads(json.dumps(YARN_PARAMS)), Oracle(folder).model
    if fault == "query growth":
        del params["llama_4_scaling"]
    elif fault == "amplitude":
        params["yarn"]["apply_scale"] = True
    else:
        weight = model.model.multi_modal_projector.patch_merger.merging_layer.weight
        weight.data = torch.flatten(weight.data.unflatten(1, (-1, 2, 2)).mT, 1)
    save_mistral_layout(model, folder, tmp_path, **params)
    with pytest.raises(AssertionError, match="token"):
        check(tmp_path, oracle)
