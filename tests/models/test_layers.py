"""A family's own code is enough to give each layer another window and rotary config."""

import math
from typing import ClassVar

import msgspec
import pytest

from tests.support.checkpoints import save_text_model
from tests.support.oracle import Oracle
from tests.support.same import traced
from vlm import LLM
from vlm.models import registry
from vlm.models.config import TextConfig
from vlm.models.llama import Llama

CHAT = [{"role": "user", "content": "Describe the weather in this picture, then compare the two images. " * 3}]


class SmolLM3Config(TextConfig, kw_only=True):
    layer_types: list[str]
    no_rope_layers: list[int]  # 0 where a layer has no rotary positions
    sliding_window: int


class SmolLM3(Llama):
    config_class: ClassVar = SmolLM3Config

    def build_attention(self, loader, index):
        local = self.config.layer_types[index] == "sliding_attention"
        still = msgspec.structs.replace(self.rotary, rope_type="linear", factor=math.inf)
        rotary = self.rotary if self.config.no_rope_layers[index] else still
        return super().build_attention(
            loader, index, window=self.config.sliding_window if local else None, rotary=rotary
        )


@pytest.mark.parametrize("kernels", ["native", "reference"])
def test_layers_that_differ(tmp_path, monkeypatch, kernels):
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    settings = {"layer_types": kinds, "no_rope_layers": [1, 1, 0], "sliding_window": 9, "use_sliding_window": True}
    folder = save_text_model(tmp_path, "smollm3", pad_token_id=0, **settings)
    monkeypatch.setitem(registry.TEXT_FAMILIES, "smollm3", SmolLM3)
    with LLM(folder, kernels=kernels, device="cpu", max_num_batched_tokens=29) as llm:
        [output] = llm.chat(CHAT, traced(16))
    Oracle(folder).check(output, CHAT)
    assert len(set(output.outputs[0].token_ids)) > 4
