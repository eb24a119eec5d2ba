"""What each rank of a tensor-parallel group holds and reports. Ranks are real processes."""

import logging
import re
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support import checkpoints
from tests.support.oracle import Oracle
from tests.support.photos import noise, user
from tests.support.processes import forked_ranks
from tests.support.same import traced
from vlm import LLM
from vlm.config import EngineConfig
from vlm.engine.client import InlineEngine
from vlm.errors import ConfigError
from vlm.models import resolve_model

pytestmark = pytest.mark.slow

CONVERSATION = [user(noise(100, 70), "What is this?")]


@pytest.fixture(scope="module", autouse=True)
def quick_ranks():
    with forked_ranks():
        yield


@pytest.mark.parametrize("ranks", [2, 4])
def test_each_rank_holds_only_its_share(tiny_pixtral, ranks):
    tensors = load_file(Path(tiny_pixtral, "model.safetensors"))
    whole = sum(tensor.nbytes for name, tensor in tensors.items() if tensor.ndim == 1 or "patch_conv" in name)
    divided = sum(tensor.nbytes for tensor in tensors.values()) - whole
    tower = sum(tensor.nbytes for name, tensor in tensors.items() if "vision_tower.transformer" in name)
    assert 0.3 < tower / divided < 0.7  # so that a whole copy of either tower or decoder would show
    # The reference stores weights without padding.
    config = EngineConfig(model=tiny_pixtral, tensor_parallel_size=ranks, kernels="reference")
    engine = InlineEngine()
    engine.load(config, resolve_model(config))
    held = engine.wait_ready().weight_bytes
    engine.close()
    assert sum(held) == pytest.approx(divided + ranks * whole, rel=0.005)
    assert max(held) < 1.15 * divided / ranks + whole


def test_as_many_ranks_as_query_heads_and_more_than_tower_heads(tmp_path, caplog):
    folder = checkpoints.save_idefics3(tmp_path, tower_heads=2, query_heads=3, kv_heads=1)
    with caplog.at_level(logging.INFO, "vlm"), LLM(folder, tensor_parallel_size=3) as llm:
        [output] = llm.chat(CONVERSATION, traced())
    Oracle(folder).check(output, CONVERSATION)
    assert re.search(r"Kernels: .+\nRank .+ Weights +KV cache\n(.+iB\n){3}KV cache: ", caplog.text)


def test_an_error_on_a_rank_reaches_the_caller(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(ConfigError, match=r"model\.safetensors"):
        LLM(folder, tensor_parallel_size=2)
