"""`quantization="int8"` against transformers with the same rounded weights, and across layouts."""

from functools import cache

import pytest
import torch

from tests.support import checkpoints
from tests.support.oracle import Oracle
from tests.support.photos import noise, user
from tests.support.same import assert_same, traced
from vlm import LLM

CONVERSATION = [user("Compare ", noise(33, 120, 1), noise(100, 70))]


@cache
def rounded_oracle(folder):
    oracle = Oracle(folder)
    for name, parameter in oracle.model.named_parameters():
        if parameter.ndim > 1 and "position_embedding" not in name:
            rows = parameter.data.flatten(1)
            steps = rows.abs().amax(1, keepdim=True) / 127
            parameter.data = ((rows / steps).round() * steps).view_as(parameter)
    return oracle


def reply(folder, conversation=CONVERSATION, **options):
    with LLM(folder, dtype="float32", **{"quantization": "int8"} | options) as llm:
        return llm.chat(conversation, traced())[0]


@pytest.fixture(scope="module")
def one_rank_reply(tiny_vision_model):
    return reply(tiny_vision_model)


@pytest.mark.parametrize(("kernels", "narrowest"), [("native", "int16"), ("reference", "float32")])
def test_it_is_the_model_with_rounded_weights(tiny_vision_model, kernels, narrowest):
    rounded_oracle(tiny_vision_model).check(reply(tiny_vision_model, kernels=kernels), CONVERSATION, narrowest)


def test_the_tolerance_would_notice_other_weights(tiny_vision_model, one_rank_reply):
    with pytest.raises(AssertionError):
        assert_same(one_rank_reply, reply(tiny_vision_model, quantization=None), "int16")


def test_tied_embeddings(tmp_path):
    folder = checkpoints.save_text_model(tmp_path, dtype=torch.bfloat16, tie_word_embeddings=True)
    conversation = [{"role": "user", "content": "Describe the weather."}]
    rounded_oracle(folder).check(reply(folder, conversation), conversation, "int16")


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_the_weights_do_not_depend_on_the_ranks(tiny_vision_model, one_rank_reply, ranks):
    assert_same(reply(tiny_vision_model, tensor_parallel_size=ranks), one_rank_reply, "int16")


@pytest.mark.slow
def test_a_rank_may_own_no_columns(tmp_path):
    folder = checkpoints.save_idefics3(tmp_path, tower_heads=2, query_heads=3, kv_heads=1)
    rounded_oracle(folder).check(reply(folder, tensor_parallel_size=3), CONVERSATION, "int16")
