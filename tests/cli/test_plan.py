import json
import logging
import shutil
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import HfApi, ModelInfo
from huggingface_hub.utils import SafetensorsFileMetadata, TensorInfo

from tests.support import checkpoints
from vlm import cli
from vlm.config import EngineConfig
from vlm.engine.capacity.planner import forecast
from vlm.engine.client import InlineEngine
from vlm.kernels.cpu import choose_isa
from vlm.models import resolve_model

GIB = 2**30
PIXTRAL_12B = {
    "model_type": "llava",
    "torch_dtype": "bfloat16",
    "image_token_index": 10,
    "projector_hidden_act": "gelu",
    "vision_feature_layer": -1,
    "vision_feature_select_strategy": "full",
    "text_config": {
        "model_type": "mistral",
        "hidden_size": 5120,
        "intermediate_size": 14336,
        "num_hidden_layers": 40,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 131072,
        "max_position_embeddings": 1024000,
        "rope_theta": 1e9,
        "sliding_window": None,
    },
    "vision_config": {"model_type": "pixtral", "head_dim": 64, "hidden_act": "silu", "patch_size": 16},
}
# Its parameters, from those sizes. A token's keys and values are 40 layers x 2 x 8 heads x 128 x 2 bytes.
MATRICES = 40 * 5120 * (2 * 4096 + 2 * 1024 + 3 * 14336) + 2 * 131072 * 5120
MATRICES += 24 * 1024 * (4 * 1024 + 3 * 4096) + 5120 * (1024 + 5120)
WHOLE_ON_EACH_RANK = 81 * 5120 + 49 * 1024 + 1024 * 768  # norms, and the patch embedding
PARAMETERS = MATRICES + WHOLE_ON_EACH_RANK + 2 * 5120
TOKEN_BYTES = 163_840


@pytest.fixture
def pixtral_12b(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PIXTRAL_12B))
    return tmp_path


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr(cli, "_log_to_stderr", lambda: None)  # its handler would outlive the captured stream

    def run(model, flags=""):
        capsys.readouterr()
        return cli.main(["plan", str(model), *flags.split()]), *capsys.readouterr()

    return run


@pytest.fixture
def plan(run):
    def plan(model, flags=""):
        status, out, _ = run(model, f"{flags} --json")
        result = json.loads(out)
        assert (result["format_version"], status) == (1, 0 if result["fits"] else 1)
        return result

    return plan


def column(result, name):
    return [rank[name] for rank in result["capacity"]["ranks"]]


def started(config):
    engine = InlineEngine()
    engine.load(config, resolve_model(config))
    try:
        return engine.wait_ready()
    finally:
        engine.close()


@pytest.mark.parametrize(
    "layout",
    [{}, pytest.param({"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, marks=pytest.mark.slow)],
    ids=["one rank", "TP 2 x PP 2"],
)
def test_a_started_engine_logs_the_planned_table(tiny_pixtral, layout, caplog):
    # The reference stores weights without padding.
    config = EngineConfig(model=tiny_pixtral, device="cpu", kernels="reference", max_num_seqs=4, **layout)
    with caplog.at_level(logging.INFO, "vlm"):
        limits = started(config)
    capacity = forecast(config).capacity
    assert [rank.weight_bytes for rank in capacity.ranks] == limits.weight_bytes
    assert (capacity.max_model_len, capacity.requests) == (limits.max_model_len, 4)
    assert capacity.table() in caplog.text


@pytest.mark.skipif(not choose_isa(), reason="needs the native kernels")
@pytest.mark.parametrize(
    ("stored", "options"),
    [
        (torch.float32, {}),
        (torch.float32, {"dtype": "bfloat16"}),
        (torch.bfloat16, {"dtype": "float32"}),
        (torch.bfloat16, {"quantization": "int8"}),
        (torch.bfloat16, {"quantization": "int8", "kernels": "reference"}),
    ],
)
def test_weights_are_counted_as_the_kernels_store_them(tmp_path, stored, options):
    # These sizes need no padding.
    sizes = {"vocab_size": 384, "intermediate_size": 192, "attention_bias": True, "tie_word_embeddings": True}
    config = EngineConfig(model=checkpoints.save_text_model(tmp_path, dtype=stored, **sizes), device="cpu", **options)
    [held] = started(config).weight_bytes
    assert forecast(config).capacity.ranks[0].weight_bytes == held
    (tmp_path / "model.safetensors").unlink()
    assert forecast(config).capacity.ranks[0].weight_bytes == held


def test_pixtral_12b_on_one_gpu(plan, pixtral_12b):
    result = plan(pixtral_12b, "--device-memory 80GiB --max-model-len 32K -dp 3")
    assert PARAMETERS == 12_682_739_712
    # Less 3 GiB for activations, and 1 GiB for encoded images.
    blocks = (int(0.92 * 80 * GIB) - 2 * PARAMETERS - 4 * GIB) // (16 * TOKEN_BYTES)
    capacity = result["capacity"]
    assert capacity["ranks"] == [
        {"rank": 0, "stage": 0, "layers": [0, 40], "query_heads": 32, "kv_heads": 8, "tower_heads": 16}
        | {"weight_bytes": 2 * PARAMETERS, "kv_bytes": blocks * 16 * TOKEN_BYTES}
    ]
    assert (capacity["tokens"], capacity["requests_per_replica"], capacity["requests"]) == (16 * blocks, 9, 27)
    assert not result["from_headers"]


def test_8_bit_weights_on_a_gpu_are_planned_without_triton(plan, pixtral_12b, monkeypatch):
    for name in ("triton", "vlm.kernels.triton.kernels"):
        monkeypatch.setitem(sys.modules, name, None)
    fp8, int8, widened = (
        column(plan(pixtral_12b, f"--device-memory 80GiB --max-model-len 8K --quantization {flags}"), "weight_bytes")[0]
        for flags in ("fp8", "int8", "int8 --kernels reference")
    )
    # FP8 takes only the decoder's layers. Each row gains a scale.
    saved = 40 * 5120 * (2 * 4096 + 2 * 1024 + 3 * 14336) - 4 * 40 * (6144 + 2 * 14336 + 2 * 5120)
    assert (fp8, widened) == (2 * PARAMETERS - saved, 2 * PARAMETERS)
    assert PARAMETERS < int8 < 1.001 * PARAMETERS


def test_a_second_stage_adds_capacity(plan, pixtral_12b):
    one, two = (plan(pixtral_12b, f"--device-memory 80GiB --max-model-len auto -pp {stages}") for stages in (1, 2))
    assert sum(column(two, "weight_bytes")) == 2 * PARAMETERS
    assert column(two, "tower_heads") == [16, 0]
    assert two["capacity"]["tokens"] > 2 * one["capacity"]["tokens"]


def test_heads_that_do_not_divide(plan, tmp_path):
    sizes = {"hidden_size": 5120, "num_attention_heads": 40, "num_key_value_heads": 10, "vocab_size": 32064}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 2} | sizes))
    result = plan(tmp_path, "-tp 4 --device-memory 24GB --num-gpu-blocks-override 200")
    assert (column(result, "query_heads"), column(result, "kv_heads")) == ([12, 12, 8, 8], [3, 3, 2, 2])
    assert column(result, "kv_bytes") == [3200 * 2 * 2 * heads * 128 * 4 for heads in (3, 3, 2, 2)]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--device-memory 24GB --max-model-len 8K", (2, 1)),
        ("--device-memory 80GiB", (3, 1)),
        ("--device-memory 76GiB", (1, 3)),  # TP 3 would leave a rank 3 of the 8 KV heads
    ],
)
def test_the_suggested_layout_is_the_smallest(plan, pixtral_12b, flags, expected):
    tp, pp = plan(pixtral_12b, flags)["smallest_layout"].values()
    assert (tp, pp) == expected
    assert plan(pixtral_12b, f"{flags} -tp {tp} -pp {pp}")["fits"]
    for smaller in [(t, p) for t in range(1, 4) for p in range(1, 4) if (t * p, p) < (tp * pp, pp)]:
        assert not plan(pixtral_12b, "{} -tp {} -pp {}".format(flags, *smaller))["fits"]


def test_the_suggested_length_is_the_longest(run, plan, tiny_llama):
    # The native kernels pad a head to the width of this CPU's vectors, which would change the layout.
    flags = "--device cpu --kernels reference --device-memory 2MiB --mm-encoder-cache-gb 0"
    longest = plan(tiny_llama, flags)["longest_len"]
    status, out, error = run(tiny_llama, flags)
    assert (status, "Requests of 2,048 tokens at once: 0." in out) == (1, True)
    assert f"--max-model-len {longest} or less does. The smallest layout that fits is --tensor-parallel-size 2" in error
    assert [plan(tiny_llama, f"{flags} --max-model-len {longest + more}")["fits"] for more in (0, 1)] == [True, False]


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--device-memory 1GiB", 1, "leave no room for a KV cache. No layout of up to 64 ranks fits"),
        ("--device-memory 8GiB --num-gpu-blocks-override 10", 1, "--max-model-len 160 or less does. No layout"),
        ("--device-memory 8GiB --kv-cache-memory-bytes 9G", 1, "a KV cache of the given size does not fit"),
        ("--max-model-len 4096", 2, "only 2048 positions"),
        ("-pp 4", 2, "the model has 3 layers; any size from 1 to 3 works"),
    ],
)
def test_what_no_layout_mends(run, tiny_llama, flags, status, message):
    result = run(tiny_llama, flags)
    assert result[0] == status
    assert message in result[2]


@pytest.mark.parametrize(
    ("text", "size"), [("80GiB", 80 * GIB), ("80G", 80 * GIB), ("80GB", 80e9), ("80g", 80e9), ("24e9", 24e9)]
)
def test_device_memory(plan, tiny_llama, text, size):
    machine = plan(tiny_llama, f"--device-memory {text}")["machine"]
    assert (machine["device"], machine["memory_bytes"]) == ("cuda", size)


@pytest.mark.parametrize("text", ["80", "0GiB", "-8GiB", "lots", "80GiBs", "nan", "1e99", "1e999", ""])
def test_bad_device_memory(run, text):
    status, out, error = run("unread", f"--device-memory={text}")
    assert (status, out) == (2, "")
    assert f"--device-memory: {text!r} is not" in error


def header_of(folder):
    content = (Path(folder) / "model.safetensors").read_bytes()
    return content[: 8 + int.from_bytes(content[:8], "little")]


def test_no_weight_is_read(plan, tiny_vision_model, tmp_path):
    folder = shutil.copytree(tiny_vision_model, tmp_path / "model")
    (folder / "model.safetensors").write_bytes(header_of(folder))
    cut, whole = (plan(model, "--device-memory 8GiB -tp 2") for model in (folder, tiny_vision_model))
    assert cut["from_headers"]
    assert cut["capacity"] == whole["capacity"]


def test_no_weight_is_downloaded(plan, tiny_llama, tmp_path, monkeypatch):
    snapshot = shutil.copytree(tiny_llama, tmp_path / "commit", ignore=shutil.ignore_patterns("*.safetensors"))

    def download(name, allow_patterns, **options):
        assert not any("safetensors" in pattern for pattern in allow_patterns)
        return snapshot

    def metadata(api, name, file, revision, **options):
        assert (name, file, revision) == ("some/model", "model.safetensors", "commit")
        entries = json.loads(header_of(tiny_llama)[8:])
        return SafetensorsFileMetadata(entries.pop("__metadata__"), {k: TensorInfo(**v) for k, v in entries.items()})

    def unreachable(*arguments, **options):
        raise OSError("no route")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr(HfApi, "model_info", lambda *_, **__: ModelInfo(id="some/model", sha="commit"))
    expected = plan(tiny_llama, "--device-memory 8GiB")["capacity"]
    for hub in (metadata, unreachable):
        monkeypatch.setattr(HfApi, "parse_safetensors_file_metadata", hub)
        result = plan("some/model", "--device-memory 8GiB")
        assert (result["capacity"], result["from_headers"]) == (expected, hub is metadata)
    assert "Going by the config alone" in result["notes"][0]


@pytest.mark.parametrize(
    ("change", "message"), [({"intermediate_size": 64}, "has shape"), ({"num_hidden_layers": 2}, "does not call for")]
)
def test_headers_that_contradict_the_config(run, tiny_llama, tmp_path, change, message):
    path = shutil.copytree(tiny_llama, tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    status, _, error = run(path.parent)
    assert (status, message in error) == (2, True)


def test_a_file_that_is_not_safetensors(run, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    status, _, error = run(folder)
    assert (status, "model.safetensors: it is not a safetensors file" in error) == (2, True)
