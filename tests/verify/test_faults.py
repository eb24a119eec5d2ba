"""`vlm verify` names the stage of a fault, and says why when it cannot run."""

import json
import sys

import pytest

from tests.support import checkpoints, mistral, tekken
from tests.support.fp8 import edited
from tests.support.oracle import Oracle
from tests.support.photos import noise
from vlm.cli import main


def with_rows_moved(source, folder, ending):
    """As a wrong order of heads would leave a matrix."""

    def move(tensors):
        [name] = [name for name in tensors if name.endswith(ending)]
        tensors[name] = tensors[name].roll(len(tensors[name]) // 2, 0)

    return edited(source, folder / "copy", move)


def test_another_template(tiny_pixtral, tmp_path, capsys):
    template = edited(tiny_pixtral, tmp_path / "copy") / "chat_template.jinja"
    template.write_text(template.read_text().replace("[INST]", "[INST] "))
    assert main(["verify", tiny_pixtral, "--reference", str(template.parent)]) == 1
    out, err = capsys.readouterr()
    assert "differs  " in out.splitlines()[-4] and "from position 2" in out
    assert "the first stage that differs is: prompt ids" in err


@pytest.mark.parametrize("setting", [{"resample": 2}, {"image_mean": [0.5, 0.5, 0.49]}])
def test_another_image_setting(verify, tiny_idefics3, tmp_path, setting):
    path = edited(tiny_idefics3, tmp_path / "copy") / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | setting))
    assert verify(tiny_idefics3, "--reference", path.parent)["first_difference"] == "pixels"


@pytest.mark.parametrize("flags", ["", "--dtype bfloat16 --quantization int8 --kv-cache-dtype fp8"])
@pytest.mark.parametrize(
    ("ending", "stage"),
    [
        ("encoder.layers.1.self_attn.v_proj.weight", "image embeddings"),
        ("text_model.layers.1.self_attn.v_proj.weight", "logits"),
    ],
)
def test_another_weight(verify, tiny_idefics3, tmp_path, ending, stage, flags):
    copy = with_rows_moved(tiny_idefics3, tmp_path, ending)
    assert verify(tiny_idefics3, "--reference", copy, *flags.split())["first_difference"] == stage


def test_one_wrong_expert_is_not_excused_as_routing(verify, tmp_path):
    model = checkpoints.save_text_model(tmp_path / "model", "mixtral", num_local_experts=4)
    copy = with_rows_moved(model, tmp_path, "layers.0.block_sparse_moe.experts.1.w2.weight")
    assert verify(model, "--reference", copy, "--dtype", "bfloat16")["first_difference"] == "logits"


def test_nan_is_a_difference(verify, tiny_llama, tmp_path):
    copy = edited(tiny_llama, tmp_path / "copy", lambda tensors: tensors["model.norm.weight"].fill_(float("nan")))
    report = verify(tiny_llama, "--reference", copy)
    assert (report["first_difference"], report["stages"][-1]["difference"]) == ("logits", None)


def test_refusals(tiny_llama, tmp_path, capsys, monkeypatch):
    def refusal(*argv):
        assert main(["verify", *map(str, argv)]) == 2
        return capsys.readouterr().err

    noise(8, 8).save(image := tmp_path / "noise.png")
    assert "nothing to verify" in refusal(tiny_llama, "--load-format", "dummy")
    assert "gone.png: No such file" in refusal(tiny_llama, "--image", tmp_path / "gone.png")
    assert "takes no images" in refusal(tiny_llama, "--image", image)
    assert "raise --max-model-len" in refusal(tiny_llama, "--max-model-len", 32)
    short = edited(tiny_llama, tmp_path / "short", lambda tensors: tensors.pop("model.norm.weight"))
    assert "finds no model.norm.weight" in refusal(tiny_llama, "--reference", short)

    model = mistral.save_mistral_layout(Oracle(tiny_llama).model, tiny_llama, tmp_path / "mistral", vocab_size=40_000)
    assert "--reference" in refusal(model)
    tekken.save_tokenizer(model, "sentencepiece-v3")
    monkeypatch.setitem(sys.modules, "mistral_common.protocol.instruct.chunk", None)
    assert "a package that is not installed" in refusal(model, "--reference", tiny_llama)
