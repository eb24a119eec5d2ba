"""`vlm verify` passes where nothing is wrong."""

import os

import pytest
import torch

from tests.support import checkpoints, fp8, mistral, tekken
from tests.support.oracle import Oracle
from tests.support.photos import photo
from tests.support.qwen import save_qwen3_vl
from tests.support.videos import save_smolvlm2, save_video

ALL, TEXT_ONLY = ["ok"] * 4, ["ok", "skipped", "skipped", "ok"]


def results(report):
    return [stage["status"] for stage in report["stages"]]


@pytest.mark.slow
def test_smolvlm(verify):
    assert results(verify(checkpoints.SMOLVLM, "--max-image-edge", 512, "--limit-mm-per-prompt", "image=1")) == ALL


@pytest.mark.slow
def test_two_ranks_and_the_users_image(verify, tiny_idefics3, tmp_path):
    photo("chelsea").save(tmp_path / "cat.jpg")
    assert results(verify(tiny_idefics3, "-tp", 2, "--image", tmp_path / "cat.jpg")) == ALL


@pytest.mark.parametrize(
    ("save", "flags"),
    [
        (checkpoints.save_pixtral, "--quantization fp8 --max-image-edge 100"),
        (checkpoints.save_idefics3, "--dtype bfloat16 --kv-cache-dtype fp8"),
        (mistral.save_mistral3, ""),
        (save_qwen3_vl, "--quantization int8 --max-image-edge 170"),
        (save_qwen3_vl, "--quantization int8 --kernels reference --max-image-edge 100 --limit-mm-per-prompt image=0"),
        (save_smolvlm2, ""),
    ],
)
def test_vision_families(verify, tmp_path, save, flags):
    assert results(verify(save(tmp_path), *flags.split())) == ALL


def test_the_users_video(verify, tmp_path):
    flags = save_smolvlm2(tmp_path / "model"), "--limit-mm-per-prompt", "image=0", "--media-io-kwargs.video.fps", 2
    report = verify(*flags, "--video", save_video(tmp_path / "clip.mp4"))
    assert results(report) == ALL
    assert report["stages"][2]["detail"].startswith("video: ") and report["stages"][2]["detail"].endswith(" of 8")
    turned = save_video(tmp_path / "turned.mp4", prepare=lambda stream: stream.set_display_rotation(90))
    report = verify(*flags, "--video", turned)
    assert report["first_difference"] == "pixels" and "ignores rotation" in " ".join(report["notes"])


@pytest.mark.parametrize(
    ("kind", "flags"), [("llama", ""), ("mistral", "--dtype half"), ("mixtral", "--dtype bfloat16 --quantization fp8")]
)
def test_text_families(verify, tmp_path, kind, flags):
    assert results(verify(checkpoints.save_text_model(tmp_path, kind), *flags.split())) == TEXT_ONLY


@pytest.mark.parametrize(("length", "kept"), [(512, "short"), (1024, "long")])
def test_longrope(verify, tmp_path, length, kept):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.1] * 6, "long_factor": [4.0] * 6}
    settings = {"rope_parameters": rope, "original_max_position_embeddings": 512, "pad_token_id": 0, "head_dim": 12}
    report = verify(checkpoints.save_text_model(tmp_path, "phi3", **settings), "--max-model-len", length)
    assert results(report) == TEXT_ONLY
    assert f"{kept} factors" in " ".join(report["notes"])


def test_an_fp8_checkpoint_is_compared_with_its_dequantized_weights(verify, tiny_pixtral, tmp_path):
    block = [32, 64]
    model, _ = fp8.save_fp8_method(tiny_pixtral, tmp_path, lambda _: block, "weight_scale_inv", weight_block_size=block)
    assert results(verify(model)) == ALL
    assert verify(model, "--reference", tiny_pixtral)["first_difference"]


def test_mistrals_layout_and_tokenizer(verify, tiny_pixtral, tmp_path):
    def grow_vocabulary(tensors):
        for name in [name for name in tensors if "embed_tokens" in name or "lm_head" in name]:
            generator = torch.Generator().manual_seed(len(name))
            tensors[name] = torch.randn(20_000, 96, generator=generator) * tensors[name].std()

    text = Oracle(tiny_pixtral).model.config.text_config.to_dict() | {"vocab_size": 20_000}
    copy = fp8.edited(tiny_pixtral, tmp_path / "hf", grow_vocabulary, text_config=text)
    model = mistral.save_mistral_layout(Oracle(copy).model, copy, tmp_path / "mistral")
    tekken.save_tokenizer(model, "tekken-v7")
    report = verify(model, "--reference", copy, "--max-image-edge", 128)
    assert results(report) == ALL
    assert "mistral-common" in " ".join(report["notes"])


def test_fp8_on_the_gpus_kernels_is_checked_with_unrounded_inputs(verify, tmp_path):
    pytest.importorskip("triton")
    model = checkpoints.save_text_model(tmp_path, query_heads=2, kv_heads=1, num_hidden_layers=1)
    flags = "--kernels", "triton", "--quantization", "fp8", "--max-model-len", "256", "--max-num-seqs", "1"
    assert verify(model, *flags)["first_difference"] is None
    assert "VLM_FP8_ACTIVATIONS" not in os.environ
