"""`quantization="int4"` against transformers on the unrounded weights. tests/kernels has the rounding itself."""

import pytest
import torch

from tests.support import checkpoints
from tests.support.families import FAMILIES, full_only, takes_images
from tests.support.fp8 import edited
from tests.support.oracle import Oracle
from tests.support.photos import noise, user
from tests.support.same import assert_same, traced
from vlm import LLM
from vlm.config import EngineConfig
from vlm.engine.capacity.planner import forecast
from vlm.kernels.cpu import choose_isa

TEXT = [{"role": "user", "content": "Describe the weather in this picture, then compare the two images. " * 2}]
IMAGES = [user("Compare ", noise(33, 120, 1), noise(50, 40))]


def reply(folder, chat=TEXT, **options):
    with LLM(str(folder), quantization="int4", **options) as llm:
        return llm.chat(chat, traced(24))[0]


def rounded_plainly(folder):
    """An oracle whose decoder layers are rounded to the nearest of 15 even steps in each group of 128."""
    oracle = Oracle(folder)
    for name, parameter in oracle.model.get_decoder().named_parameters():
        if parameter.ndim > 1 and name.endswith(("proj.weight", "_proj", "embed_tokens.weight")):
            for group in parameter.data.split(128, -1):
                steps = group.abs().amax(-1, keepdim=True) / 7
                group.copy_((group / steps).round() * steps)
    return oracle


def error_ratio(folder, chat=TEXT, **options):
    """The RMS error of a reply's logprobs, over that of plain rounding on the same tokens."""
    choice, oracles = reply(folder, chat, **options).outputs[0], (Oracle(folder), rounded_plainly(folder))
    (prompt, pixels), tokens = oracles[0].inputs(chat), list(choice.token_ids)
    exact, plain = (oracle.logprobs(prompt, tokens[:-1], pixels)[-len(tokens) :] for oracle in oracles)
    errors = [
        (entry.logprob - exact[at, token], plain[at, token] - exact[at, token])
        for at, entries in enumerate(choice.logprobs)
        for token, entry in entries.items()
    ]
    ours, theirs = torch.tensor(errors).square().mean(0).sqrt()
    return float(ours / theirs)


@pytest.mark.parametrize(
    "options", [{"dtype": "bfloat16"}, full_only({"dtype": "float32"}), full_only({"tensor_parallel_size": 2})], ids=str
)
def test_it_is_closer_than_plain_rounding(tiny_idefics3, options):
    assert 0.1 < error_ratio(tiny_idefics3, IMAGES, **options) < 0.9


@pytest.mark.families
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(saved, family):
    """One reply is a small sample, and a rounded layer may send a token to another expert."""
    assert 0.05 < error_ratio(saved(family), IMAGES if takes_images(saved(family)) else TEXT) < 1.5


@pytest.fixture(scope="module")
def lopsided(tmp_path_factory):
    """A few neurons have large inputs and small outputs, as in trained models. Two ranks cut no group."""
    folder = tmp_path_factory.mktemp("lopsided")
    sizes = {"intermediate_size": 256, "head_dim": 32, "mlp_bias": True, "num_hidden_layers": 2}

    def change(tensors):
        for name, tensor in tensors.items():
            if "up_proj" in name:
                tensor[5::50] *= 100
            elif name.endswith("down_proj.weight"):
                tensor[:, 5::50] /= 100
            elif "mlp" not in name and tensor.dim() == 2 and "q_proj" not in name and "lm_head" not in name:
                tensor.copy_(tensor.sign() * tensor.std())  # which any rounding keeps

    return str(edited(checkpoints.save_text_model(folder / "even", **sizes), folder / "model", change))


def test_large_neurons_are_balanced_first(lopsided, monkeypatch):
    balanced = error_ratio(lopsided)
    monkeypatch.setattr("vlm.parallel.layers.balance", lambda both, biases, down, sample: down)
    assert balanced < 0.6 * error_ratio(lopsided)


@pytest.mark.slow
def test_ranks_that_cut_no_group_round_alike(lopsided):
    assert_same(reply(lopsided, kernels="reference", tensor_parallel_size=2), reply(lopsided, kernels="reference"))


@pytest.mark.skipif(not choose_isa(), reason="needs the native kernels")
def test_the_plan_counts_what_is_held_and_only_qkv_and_the_head_have_8_bits(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 384, "num_hidden_layers": 1, "head_dim": 32}
    options = {"model": checkpoints.save_text_model(tmp_path, **sizes), "quantization": "int4", "device": "cpu"}
    with LLM(**options) as llm:
        [held] = llm._frontend.engine.engine.limits.weight_bytes
    assert forecast(EngineConfig(**options)).capacity.ranks[0].weight_bytes == held
    in_eight, in_four, norms = (384 + 384) * (256 + 4), (384 + 256 + 3 * 512) * 256 * (1 / 2 + 2 / 128), 3 * 256 * 4
    assert held == in_eight + in_four + norms
