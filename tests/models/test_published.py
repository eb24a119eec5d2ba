"""Quirks of published checkpoints that the random ones lack."""

import json

import pytest

from vlm.checkpoint.tensors import Entry, StoredTensors
from vlm.config import EngineConfig
from vlm.models.discovery import resolve_settings
from vlm.models.dummy import DummyTensors


def test_only_the_zero_points_of_activations_may_go_unread():
    spare = ["q_zero_point", "k_zero_point", "v_zero_point", "o_proj.input_zero_point"]
    names = [f"model.layers.0.self_attn.{name}" for name in [*spare, "o_proj.weight_zero_point"]]
    stored = StoredTensors([Entry("model.safetensors", name, (1,), "F8_E4M3") for name in names])
    assert stored.unread == {names[-1]}


@pytest.mark.parametrize(("tying", "has_head"), [({}, True), ({"tie_word_embeddings": True}, False)])
def test_a_dummy_mistral3_has_a_head_unless_its_decoder_is_tied(tmp_path, tying, has_head):
    config = {"model_type": "mistral3", "text_config": {"model_type": "mistral"} | tying}
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec = resolve_settings(EngineConfig(model=str(tmp_path)))
    assert ("language_model.lm_head" in DummyTensors(spec)) == has_head
