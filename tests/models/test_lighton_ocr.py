"""LightOnOCR's prompts and pixels against transformers' whole processor. test_matrix.py has the rest."""

import json

import numpy as np
import pytest
import torch
import transformers

from tests.support import qwen
from tests.support.fp8 import edited
from tests.support.oracle import Oracle
from tests.support.photos import noise, user
from tests.support.same import traced
from vlm import LLM, ConfigError
from vlm.config import EngineConfig
from vlm.models import family_of, resolve_model
from vlm.verify.measures import normalised


@pytest.mark.parametrize("step", [14, 28])
def test_pixels_and_token_counts_are_the_processors(saved, tmp_path, step):
    """The published files name PixtralProcessor, which would resize in steps of 28, but are loaded with this class."""
    folder = edited(saved("lighton_ocr"), tmp_path / "model")
    images = transformers.PixtralImageProcessorPil(size={"longest_edge": 154}, patch_size=step)
    images.save_pretrained(folder)
    tokens = {"image_token": "<|image_pad|>", "image_break_token": "<|video_pad|>", "image_end_token": "<|vision_end|>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=tokens)
    tokenizer.save_pretrained(folder)
    published = {"processor_class": "PixtralProcessor", "patch_size": 14, "spatial_merge_size": 2}
    (folder / "processor_config.json").write_text(json.dumps(published | {"image_processor": images.to_dict()}))
    processor = transformers.LightOnOcrProcessor.from_pretrained(folder)
    family = family_of(resolve_model(EngineConfig(model=str(folder))))
    for size in [(28, 28), (29, 43), (154, 154), *np.random.default_rng(0).integers(50, 400, (20, 2)).tolist()]:
        geometry, batch = family.geometry(None), processor(images=[noise(*size)], text="<|image_pad|>")
        [tile], [slots] = geometry.cut(noise(*size)), geometry.layout(*size)
        assert batch["input_ids"].tolist() == [[tokenizer.image_token_id] * slots.count], size
        torch.testing.assert_close(normalised(tile, family.tower), batch["pixel_values"][0])


def test_transformers_own_model_type_and_an_image_thinner_than_a_token(tmp_path):
    folder, chat = qwen.save_lighton_ocr(tmp_path, published=False), [user(noise(100, 70))]
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "lighton_ocr"
    with LLM(folder) as llm:
        Oracle(folder).check(llm.chat(chat, traced(4))[0], chat)
        assert llm.chat([user(noise(3, 900))], traced(1))[0].prompt_token_ids.count(5) == 5


def test_another_projector_is_refused(saved, tmp_path):
    with pytest.raises(ConfigError, match="projector_hidden_act"):
        LLM(edited(saved("lighton_ocr"), tmp_path / "model", projector_hidden_act="silu"))
