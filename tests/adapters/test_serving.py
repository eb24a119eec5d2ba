"""How an adapter is found, named and refused, and which of its other files count."""

import json
import logging
import shutil
from pathlib import Path

import httpx
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import vlm
from tests.models.test_hub import NAME, NEW, OLD, hub  # noqa: F401
from tests.support.adapters import Tuned
from tests.support.photos import noise, user
from tests.support.same import traced
from tests.support.server import running_server
from vlm import LLM
from vlm.cli import main
from vlm.config import EngineConfig
from vlm.errors import ConfigError
from vlm.models import resolve_model

CHAT = [{"role": "user", "content": "Describe the weather."}]
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{QUERY}.lora_A.weight", f"{QUERY}.lora_B.weight"


@pytest.fixture(scope="module")
def tuned(tiny_llama, tmp_path_factory):
    return Tuned(tiny_llama, tmp_path_factory.mktemp("tuned"))


@pytest.fixture
def adapter(tuned, tmp_path):
    return shutil.copytree(tuned.folder, tmp_path / "adapter")


def update(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def replace_tensors(folder, changes):
    tensors = load_file(file := folder / "adapter_model.safetensors") | changes
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, file)


def reply(model, chat=CHAT, **options):
    with LLM(model, **options) as llm:
        return llm.chat(chat, traced(4))[0]


@pytest.mark.slow
def test_a_server_knows_only_the_adapters_name(tuned, tiny_llama):
    module = json.dumps({"name": "mine", "path": tuned.folder, "base_model_name": "base"})
    flags = "--enable-lora", "--lora-modules", module, "--max-lora-rank", "64", "--served-model-name", "base"
    bodies = {
        "/v1/chat/completions": {"messages": CHAT, "max_tokens": 1},
        "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
        "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
        "/v1/messages": {"messages": CHAT, "max_tokens": 1},
        "/v1/messages/count_tokens": {"messages": CHAT},
        "/tokenize": {"prompt": "Hi"},
        "/detokenize": {"tokens": [20]},
    }
    with running_server(tiny_llama, *flags) as server, httpx.Client(base_url=server.url, trust_env=False) as client:
        assert [(card["id"], card["root"]) for card in client.get("/v1/models").json()["data"]] == [
            ("mine", tuned.folder)
        ]
        for route, body in bodies.items():
            codes = [
                client.post(route, json=body | {"model": name}).status_code for name in ("mine", "base", tiny_llama)
            ]
            assert codes == [200, 404, 404], route
        assert client.get("/v1/models/base").status_code == 404
        asked = {"messages": CHAT, "max_tokens": 4, "temperature": 0, "return_token_ids": True}
        [choice] = client.post("/v1/chat/completions", json=asked).json()["choices"]
        assert "Not serving base" in server.log()
    tuned.check(expected := reply(tuned.folder), CHAT)
    assert choice["token_ids"] == list(expected.outputs[0].token_ids)


def test_an_adapter_beside_full_weights_is_merged_into_them(tuned, adapter, tiny_llama, caplog):
    shutil.copytree(tiny_llama, adapter, dirs_exist_ok=True)
    update(adapter / "adapter_config.json", base_model_name_or_path="/not/here")
    tuned.check(reply(adapter), CHAT)
    assert "into the weights beside it" in caplog.text


def test_a_config_without_weights_is_not_the_base(tuned, adapter):
    """Some trainers leave one, which may describe the model as it was quantized for training."""
    (adapter / "config.json").write_text('{"quantization_config": {"quant_method": "bitsandbytes"}}')
    tuned.check(reply(adapter), CHAT)


def test_a_config_as_an_editor_saves_it_with_options_of_a_later_peft(tuned, adapter):
    update(file := adapter / "adapter_config.json", new_config=None, use_new=False)
    file.write_text(file.read_text(), encoding="utf-16")
    tuned.check(reply(adapter), CHAT)


def test_an_adapter_on_the_hub(hub, tuned):  # noqa: F811
    hub.files = {path.name: path.read_bytes() for path in Path(tuned.folder).iterdir()}
    tuned.check(reply(NAME), CHAT)
    hub.go_offline()
    assert Path(resolve_model(EngineConfig(model=NAME)).adapter.folder).name == OLD


def test_a_base_on_the_hub_at_the_adapters_revision(hub, adapter):  # noqa: F811
    update(adapter / "adapter_config.json", base_model_name_or_path=NAME, revision=NEW)
    assert Path(resolve_model(EngineConfig(model=str(adapter))).folder, "model.safetensors").parent.name == NEW


def test_the_adapters_tokenizer_and_sampling_defaults_win(tiny_llama, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_llama)
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    tokenizer.chat_template = "{{ messages[0].content }}<done>"
    tokenizer.save_pretrained(tmp_path)
    transformers.GenerationConfig(do_sample=True, top_k=7).save_pretrained(tmp_path)
    Tuned(tiny_llama, tmp_path, len(tokenizer))
    assert reply(tmp_path).prompt_token_ids == tokenizer.apply_chat_template(CHAT)["input_ids"]
    spec = resolve_model(EngineConfig(model=str(tmp_path)))
    assert tokenizer.eos_token_id in spec.stop_token_ids
    assert spec.sampling_defaults == {"top_k": 7}


def test_the_adapters_template_and_image_processor_win(tiny_pixtral, tmp_path):
    Tuned(tiny_pixtral, tmp_path)
    (tmp_path / "chat_template.jinja").write_text("<s>[TOOL_CALLS][IMG]")
    transformers.PixtralImageProcessorPil(size={"longest_edge": 32}).save_pretrained(tmp_path)
    assert reply(tmp_path, [user(noise(128, 128))]).prompt_token_ids == [1, 9, 10, 10, 12, 10, 10, 13]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, 'peft_type is "IA3"'),
        ({"task_type": "SEQ_CLS"}, 'task_type is "SEQ_CLS"'),
        ({"alora_invocation_tokens": [3], "layer_replication": [[0, 2]]}, "alora_invocation_tokens is set; layer_rep"),
        ({"use_qalora": True}, "use_qalora is set"),
        ({"an_option_of_next_year": 2}, "an_option_of_next_year is set"),
        ({"init_lora_weights": "pissa_niter_4"}, "changes the base's weights too"),
        ({"r": 0}, r"not valid.*\$\.r"),
        ({"rank_pattern": {"q_(": 2}}, "not valid"),
        ({"r": 8}, r"lora_A.weight has shape \[4, \d+\], but .* need \[8, \d+\]"),
        ({"use_dora": True}, "needs an A, a B and a magnitude"),
        ({"base_model_name_or_path": None}, "no base_model_name_or_path; name the base"),
        ({"base_model_name_or_path": "/the/trainers/disk"}, "cannot find the base.*/the/trainers/disk.*--lora-modules"),
    ],
)
def test_a_config_that_cannot_be_merged(adapter, changes, message):
    update(adapter / "adapter_config.json", **changes)
    with pytest.raises(ConfigError, match=message):
        LLM(adapter)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({A.replace(".0.", ".7."): torch.ones(4, 96)}, r"layers\.7.*lora_A.weight matches nothing"),
        ({"base_model.model.score.weight": torch.ones(2, 96)}, "score.weight matches nothing"),
        ({f"{QUERY}.lora_E": torch.ones(4)}, "lora_E matches nothing"),
        ({B: None}, f"has {A}, but a module needs an A and a B"),
        ({f"{QUERY}.lora_magnitude_vector": torch.ones(128)}, "an A and a B alone"),
        ({B: torch.ones(0)}, rf"{B} has shape \[0\]"),
        ({B: torch.full((128, 4), torch.nan)}, f"{B} holds NaN"),
        ({B: torch.ones(128, 4, dtype=torch.int8)}, f"{B} is stored as I8"),
        ({f"{QUERY}.lora_B.bias": torch.ones(128)}, "lora_bias.* has no bias"),
        ({"base_model.model.model.embed_tokens.weight": torch.ones(400, 96)}, "lm_head.weight for token.*save_embed"),
    ],
)
def test_a_tensor_that_cannot_be_merged_is_named(adapter, changes, message):
    replace_tensors(adapter, changes)
    with pytest.raises(ConfigError, match=message):
        LLM(adapter)


def test_files_that_are_missing_or_cut_off(adapter, tiny_llama):
    def refused(message, model=adapter):
        with pytest.raises(ConfigError, match=message):
            LLM(model)

    weights = adapter / "adapter_model.safetensors"
    refused("only in its folders; name one of them: adapter", adapter.parent)
    weights.write_bytes(weights.read_bytes()[:-9])
    refused(r"lora_B\.weight")
    save_file({}, weights)
    refused("has no tensors")
    weights.rename(adapter / "adapter_model.bin")
    refused("has no adapter_model.safetensors")
    (adapter / "adapter_config.json").unlink()
    refused("but not the adapter_config.json", shutil.copytree(tiny_llama, adapter, dirs_exist_ok=True))


def test_two_adapters_are_refused(tuned, adapter, tiny_llama):
    with pytest.raises(ConfigError, match="only one adapter"):
        LLM(tuned.folder, lora_modules=[f"other={adapter}"])
    with pytest.raises(ConfigError, match=r"has no adapter_config\.json"):
        LLM(tiny_llama, lora_modules=[f"other={tiny_llama}"])
    update(adapter / "adapter_config.json", base_model_name_or_path=tuned.folder)
    with pytest.raises(ConfigError, match="only one adapter"):
        LLM(adapter)


@pytest.mark.parametrize("method", ["fp8", "bitsandbytes"])
def test_a_quantized_base_is_refused(adapter, tiny_llama, tmp_path, method):
    base = shutil.copytree(tiny_llama, tmp_path / "base")
    update(base / "config.json", quantization_config={"quant_method": method})
    with pytest.raises(ConfigError, match="already quantized"):
        LLM(base, lora_modules=[f"mine={adapter}"])


def test_a_batch_job_resumes_only_with_the_same_adapter_and_base(tuned, adapter, tiny_llama, tmp_path):
    base = shutil.copytree(tiny_llama, tmp_path / "base")

    def run(model, **options):
        body = {"messages": CHAT, "max_tokens": 1}
        rows = [{"custom_id": name, "body": body | {"model": name}} for name in ("mine", str(base))]
        rows = [row | {"method": "POST", "url": "/v1/chat/completions"} for row in rows]
        return vlm.run_batch(rows, tmp_path / "out.jsonl", model=model, progress=False, **options)

    run(base, enable_lora=True, lora_modules=[f"mine={adapter}"])
    results = [json.loads(line)["response"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [result["status_code"] for result in results] == [200, 404]
    assert run(tuned.folder).total == 2  # the same files, named in the other way
    with pytest.raises(ConfigError, match=r"adapter was .* and is now unset"):
        run(base)
    replace_tensors(adapter, {B: torch.zeros(128, 4)})
    with pytest.raises(ConfigError, match=r"adapter was .* and is now .files"):
        run(adapter)
    update(base / "config.json", rms_norm_eps=1e-3)
    with pytest.raises(ConfigError, match="model was"):
        run(base, lora_modules=[f"mine={tuned.folder}"])


def test_an_evaluation_is_filed_under_the_adapters_name(tuned, tiny_llama, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "vlm")
    monkeypatch.chdir(tmp_path)
    Path("qa.csv").write_text("question,answer\nHi,Hello\n")
    flags = f"--prompt {{question}} --answer-column answer --max-tokens 1 --lora-modules mine={tuned.folder}"
    assert main(["eval", "table", "--model", tiny_llama, "--data", "qa.csv", *flags.split()]) == 0
    [report] = Path("eval-results/mine").glob("*/report.json")
    assert '"adapter": "files with the fingerprint' in report.read_text()
    assert f"Merging the adapter {tuned.folder} into {tiny_llama}" in caplog.text
