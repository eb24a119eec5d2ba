"""`load_format="dummy"` runs a model from a folder that has no weights."""

import math
import shutil

import pytest

from tests.support.photos import noise, user
from tests.support.same import assert_same, traced
from vlm import LLM, ConfigError


@pytest.fixture
def weightless(tiny_vision_model, tmp_path):
    return shutil.copytree(tiny_vision_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))


def reply(folder, seed=0, **options):
    with LLM(folder, load_format="dummy", **options) as llm:
        return llm.chat([user(noise(100, 70, seed), "What?")], traced(8))[0]


def test_it_runs_the_whole_model(weightless):
    with pytest.raises(ConfigError, match=r"has no model\.safetensors"):
        LLM(weightless)
    one, other = (reply(weightless, seed).outputs[0].cumulative_logprob for seed in (0, 1))
    assert math.isfinite(one)
    assert one != other


@pytest.mark.slow
def test_the_weights_do_not_depend_on_the_layout(weightless):
    assert_same(reply(weightless, quantization="fp8", tensor_parallel_size=2), reply(weightless, quantization="fp8"))
