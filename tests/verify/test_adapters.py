"""`vlm verify` compares a merged adapter with peft's model."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import transformers

from tests.support import checkpoints
from tests.support.adapters import save_adapter
from tests.support.families import full_only
from vlm.cli import main

SMALL = "--max-image-edge", 100, "--limit-mm-per-prompt", "image=1"


def test_an_adapter_with_its_own_template_and_processor(verify, tiny_pixtral, tmp_path):
    base, adapter = Path(tiny_pixtral), Path(save_adapter(tiny_pixtral, tmp_path, use_dora=True))
    template = (base / "chat_template.jinja").read_text().replace("[INST]", "[INST] Tuned: ")
    (adapter / "chat_template.jinja").write_text(template)
    images = transformers.PixtralImageProcessorPil.from_pretrained(base, image_mean=[0.3, 0.4, 0.5])
    images.save_pretrained(adapter)
    report = verify(adapter, *SMALL)
    assert [stage["status"] for stage in report["stages"]] == ["ok"] * 4
    assert "unmerged, by peft" in " ".join(report["notes"])


def test_vllms_flags(verify, tiny_llama, tmp_path):
    flags = "--enable-lora", "--lora-modules", f"tuned={save_adapter(tiny_llama, tmp_path / 'adapter')}"
    report = verify(tiny_llama, *flags)
    assert report["first_difference"] is None and "peft" in " ".join(report["notes"])
    base = shutil.copytree(tiny_llama, tmp_path / "base")
    assert verify(tiny_llama, *flags, "--reference", base)["first_difference"] == "logits"


@pytest.mark.families
def test_an_adapter_beside_the_weights_is_applied_once(verify, tiny_llama, tmp_path):
    shutil.copytree(tiny_llama, save_adapter(tiny_llama, tmp_path), dirs_exist_ok=True)
    assert verify(tmp_path)["first_difference"] is None


@pytest.mark.families
def test_added_tokens(verify, tiny_llama, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_llama)
    tokenizer.add_tokens(["ferry"])
    size = json.loads(Path(tiny_llama, "config.json").read_text())["vocab_size"] + 8
    tokenizer.save_pretrained(save_adapter(tiny_llama, tmp_path, tokens=size))
    assert verify(tmp_path)["first_difference"] is None


@pytest.mark.parametrize(
    ("quantization", "options"),
    [
        ("int4", {"target_modules": ["v_proj", "lm_head"]}),
        full_only("int4", {"target_modules": ["v_proj", "embed_tokens"]}),
        full_only("int4", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}),
        full_only("int4", {}),
        full_only("int8", {"target_modules": ["v_proj", "lm_head"]}),
        full_only("fp8", {"use_dora": True}),
    ],
    ids=str,
)
def test_both_sides_merge_before_they_round(verify, tmp_path, quantization, options):
    base = checkpoints.save_text_model(tmp_path / "base", tie_word_embeddings=True)
    adapter = save_adapter(base, tmp_path / "adapter", **options)
    assert verify(adapter, "--quantization", quantization, "--kernels", "reference")["first_difference"] is None


def test_without_peft(tiny_llama, tmp_path, monkeypatch, capsys):
    adapter = save_adapter(tiny_llama, tmp_path)
    monkeypatch.setitem(sys.modules, "peft", None)
    assert main(["verify", adapter]) == 2
    assert "pip install peft" in capsys.readouterr().err
