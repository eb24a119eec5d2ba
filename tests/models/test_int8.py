"""`quantization="int8"` against transformers, and across layouts.

The reference kernels, like the GPU's, round only the weights, so they must match transformers given the same weights.
The native ones round inputs too, in a rotated basis, so their error is compared with what rounding the weights costs.
"""

from functools import cache

import pytest
import torch

from tests.support import checkpoints
from tests.support.oracle import Oracle
from tests.support.photos import noise, user
from tests.support.same import traced
from vlm import LLM

CONVERSATION = [user("Compare ", noise(33, 120, 1), noise(100, 70))]

exact_oracle = cache(Oracle)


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
    with LLM(folder, dtype="float32", quantization="int8", **options) as llm:
        return llm.chat(conversation, traced())[0]


def error(folder, output, conversation, logprobs=None):
    """The RMS error of a reply's logprobs, or of those that another oracle gives for the same tokens."""
    choice, (prompt, pixels) = output.outputs[0], exact_oracle(folder).inputs(conversation)
    tokens, errors = list(choice.token_ids), []
    exact = exact_oracle(folder).logprobs(prompt, tokens[:-1], pixels)[-len(tokens) :]
    other = logprobs(prompt, tokens[:-1], pixels)[-len(tokens) :] if logprobs else None
    for at, entries in enumerate(choice.logprobs):
        errors += [(other[at, token] if logprobs else e.logprob) - exact[at, token] for token, e in entries.items()]
    return torch.stack(errors).square().mean().sqrt()


def assert_costs_about_what_rounded_weights_do(folder, conversation=CONVERSATION, **options):
    """Rounding both sides of a product should cost 1.4 times as much as rounding one."""
    output = reply(folder, conversation, kernels="native", **options)
    ratio = error(folder, output, conversation) / error(folder, output, conversation, rounded_oracle(folder).logprobs)
    assert 0.5 < ratio < 2.5


def test_the_reference_kernels_give_the_model_with_rounded_weights(tiny_vision_model):
    output = reply(tiny_vision_model, kernels="reference")
    rounded_oracle(tiny_vision_model).check(output, CONVERSATION)
    with pytest.raises(AssertionError, match="differ by"):
        exact_oracle(tiny_vision_model).check(output, CONVERSATION)


def test_the_native_kernels_stay_as_close_as_8_bits_allow(tiny_vision_model):
    assert_costs_about_what_rounded_weights_do(tiny_vision_model)


def test_tied_embeddings(tmp_path):
    folder = checkpoints.save_text_model(tmp_path, dtype=torch.bfloat16, tie_word_embeddings=True)
    conversation = [{"role": "user", "content": "Describe the weather."}]
    rounded_oracle(folder).check(reply(folder, conversation, kernels="reference"), conversation)
    assert_costs_about_what_rounded_weights_do(folder, conversation)


@pytest.mark.slow
def test_ranks_agree_on_the_scale_of_a_row(tiny_vision_model):
    output = reply(tiny_vision_model, kernels="reference", tensor_parallel_size=3)
    rounded_oracle(tiny_vision_model).check(output, CONVERSATION)


@pytest.mark.slow
def test_each_rank_may_round_its_own_columns(tiny_vision_model):
    assert_costs_about_what_rounded_weights_do(tiny_vision_model, tensor_parallel_size=2)


@pytest.mark.slow
def test_a_rank_may_own_no_columns(tmp_path):
    folder = checkpoints.save_idefics3(tmp_path, tower_heads=2, query_heads=3, kv_heads=1)
    assert_costs_about_what_rounded_weights_do(folder, tensor_parallel_size=3)
