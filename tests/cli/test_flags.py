import importlib
import logging
import re
import shlex
from pathlib import Path

import pytest
import yaml

import vlm
from vlm.cli import run_batch, serve
from vlm.cli.engine_flags import add_engine_flags, engine_options
from vlm.cli.parser import FlagParser
from vlm.config import EngineConfig
from vlm.errors import ConfigError

RELEASED = yaml.safe_load(Path(__file__).with_name("released_flags.yaml").read_text())
PUBLISHED = re.findall(r"(?m)^vllm serve (.*)", Path(__file__).with_name("published_commands.txt").read_text())


def serve_parser():
    parser = FlagParser()
    serve.add_flags(parser)
    return parser


def options(*argv):
    return engine_options(serve_parser().parse([str(word) for word in argv]))


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_no_released_flag_is_gone(command):
    importlib.import_module(f"vlm.cli.{command.replace('-', '_')}").add_flags(parser := FlagParser())
    assert set(" ".join(RELEASED["commands"][command]).split()) - parser._option_string_actions.keys() == set()


def test_every_engine_option_is_a_documented_flag():
    usage = serve_parser().format_help()
    assert [name for name in EngineConfig.__struct_fields__ if f"--{name.replace('_', '-')}" not in usage] == []
    assert "tokens per KV block (default: 16)" in usage


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {}),
        ("-tp 2", {"tensor_parallel_size": 2}),
        ("-tp=2", {"tensor_parallel_size": 2}),
        ("--tensor_parallel-size=3", {"tensor_parallel_size": 3}),
        ("--tensor-parallel 4", {"tensor_parallel_size": 4}),
        ("--limit_mm.image=5", {"limit_mm_per_prompt": {"image": 5}}),
        ("--hf-token hf_x", {"hf_token": "hf_x"}),
        ("--hf-token --language-model-only", {"hf_token": True, "language_model_only": True}),
        ("--revision my_branch", {"revision": "my_branch"}),
        ("--revision=a_b=c.d", {"revision": "a_b=c.d"}),
        ("--max-model-len 1k", {"max_model_len": 1000}),
        ("--max-model-len 1K", {"max_model_len": 1024}),
        ("--max-model-len 25.6k", {"max_model_len": 25600}),
        ("--max-model-len auto", {"max_model_len": "auto"}),
        ("--max-model-len -1", {"max_model_len": -1}),
        ("--kv-cache-memory-bytes 1.5G", {"kv_cache_memory_bytes": 3 * 2**29}),
        ("--gpu-memory-utilization .5", {"gpu_memory_utilization": 0.5}),
        ("--enforce-eager", {"enforce_eager": True}),
        ("--no_enable_prefix_caching", {"enable_prefix_caching": False}),
        ("--enable-prefix-caching=False", {"enable_prefix_caching": False}),
        ('--limit-mm-per-prompt {"image":5}', {"limit_mm_per_prompt": {"image": 5}}),
        ("--media-io-kwargs.video.num_frames 8", {"media_io_kwargs": {"video": {"num_frames": 8}}}),
        ("--limit-mm-per-prompt image=5,video=0", {"limit_mm_per_prompt": {"image": 5, "video": 0}}),
        ("--limit_mm_per_prompt.image 5", {"limit_mm_per_prompt": {"image": 5}}),
        (
            "--limit-mm-per-prompt.image.count=5 --limit-mm-per-prompt.image.width 512",
            {"limit_mm_per_prompt": {"image": {"count": 5, "width": 512}}},
        ),
        ("--load-format safetensors", {"load_format": "safetensors"}),
        ("-pp 2 -dp 3", {"pipeline_parallel_size": 2, "data_parallel_size": 3}),
        ("--distributed-executor-backend ray", {"distributed_executor_backend": "ray"}),
    ],
)
def test_spellings(flags, expected):
    assert options("m", *flags.split()) == options(*flags.split(), "--model", "m") == {"model": "m"} | expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-model-length 5", "unknown flag --max-model-length; did you mean --max-model-len?"),
        ("--max-num 5", "--max-num could be any of --max-num-seqs, --max-num-batched-tokens"),
        ("--runner pooling", "runner='pooling' is not supported; use auto or generate"),
        ("--task embed", "task='embed' is not supported"),
        ("--media-io-kwargs.image.rgba_background_color [0,0,0]", "media_io_kwargs.image is not supported"),
        ("--reasoning-config {}", "--reasoning-config is not supported"),
        ("-t 2", "unknown flag -t"),
        ("--max-model-len 1.5", "--max-model-len: '1.5' is not a whole number"),
        ("--max-num-seqs 0", "bad value for max_num_seqs"),
        ("--dtype int3", "--dtype: 'int3' is not one of"),
        ("--enforce-eager=maybe", "'maybe' is not true or false"),
        ("--limit-mm-per-prompt 5", "is not a JSON object"),
        ("--limit-mm-per-prompt.image", "needs a value"),
        ("--seed.x 1", "--seed is not a JSON flag"),
        ("--port 70000", "not a port"),
        ("--default-mm-loras {}", "--default-mm-loras is not supported"),
        ("--lora-modules a=x b=y", "only one adapter is served, but lora_modules has a, b"),
        ("--lora-modules folder", "lora_modules takes NAME=PATH"),
        ('--lora-modules {"name":"a"}', "missing required field `path`"),
        ("--quantization gguf", "'gguf' is not one of compressed-tensors, fp8, int4, int8, awq"),
        ("--kv-cache-dtype fp8_e5m2", "'fp8_e5m2' is not one of auto, fp8, fp8_e4m3"),
        ("-pp 0", "bad value for pipeline_parallel_size"),
        ("--nnodes 2", "use --distributed-executor-backend ray"),
    ],
)
def test_mistakes_name_the_flag(flags, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        options("m", *flags.split())


@pytest.mark.parametrize("line", PUBLISHED, ids=range(len(PUBLISHED)))
def test_published_command_lines(line):
    config = EngineConfig.from_options(**options(*shlex.split(line)))
    ranks, images = re.search(r"--tensor-parallel\S* +(\d+)", line), re.search(r'image(?:=|": )(\d+)', line)
    assert config.model == line.split()[0]
    assert (config.ranks, config.max_images) == (int(ranks[1]) if ranks else 1, int(images[1]) if images else 999)


def test_no_ops_are_logged_once(caplog):
    caplog.set_level(logging.INFO, "vlm")
    assert options("--trust-remote-code", "m", "--swap-space", 4, "-O3", "--trust-remote-code") == {"model": "m"}
    assert [message.partition(": ")[2] for message in caplog.messages] == [
        "compilation_config swap_space trust_remote_code"
    ]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("runner", "generate"),
        ("task", "generate"),
        ("mm_processor_cache_type", "shm"),
        ("scheduling_policy", "priority"),
        ("enable_expert_parallel", True),
        ("skip_mm_profiling", True),
    ],
)
def test_a_no_op_is_the_same_as_flag_and_as_keyword(caplog, name, value):
    caplog.set_level(logging.INFO, "vlm")
    assert options("m", f"--{name}", *[value] * (value is not True)) == {"model": "m"}
    assert EngineConfig.from_options(model="m", **{name: value}) == EngineConfig(model="m")
    assert [message.partition(": ")[2] for message in caplog.messages] == [name, name]


def test_a_commands_own_flag_is_no_no_op(caplog):
    caplog.set_level(logging.INFO, "vlm")
    (parser := FlagParser()).add_argument("--swap-space", type=int)
    add_engine_flags(parser)
    args = parser.parse(["m", "--swap-space", "4"])
    assert (args.swap_space, engine_options(args), caplog.messages) == (4, {"model": "m"}, [])


def test_every_mistake_is_named_at_once(tmp_path):
    flags = "--hf-tokn hf_secret --dtype int3 --seed 1 --default-mm-loras --task embed --port 70000 --frobnicate"
    with pytest.raises(ConfigError, match=r"^6 mistakes") as caught:
        options("m", *flags.split())
    assert all(word in str(caught.value) for word in flags.split() if word.startswith("--") and word != "--seed")
    assert "hf_secret" not in str(caught.value)
    with pytest.raises(ConfigError, match=r"^4 mistakes.*'sed'.*max_num_seqs.*runner='pooling'.*default_mm_loras"):
        vlm.LLM("m", sed=1, max_num_seqs=0, runner="pooling", default_mm_loras={})
    (path := tmp_path / "c.yaml").write_text("sed: 1\nseed: one")
    with pytest.raises(ConfigError, match=r"line 1: unknown flag --sed.*line 2: argument --seed"):
        options("m", "--config", path)


def test_a_token_is_never_shown(tmp_path):
    (path := tmp_path / "c.yaml").write_text("hf-token: hf_secret")
    config = EngineConfig.from_options(**options("m", "--config", path))
    assert config.hf_token == "hf_secret"
    with pytest.raises(ConfigError, match="hf_token") as caught:
        options("m", "--hf-token", "hf_secret\nmore")
    assert "hf_secret" not in f"{config} {config!r} {caught.value}"


CONFIG = """\
model: from-file
port: 9000
served-model-name: [first, second]
revision: 1.10
max_model_len: 4K
max-num-seqs: 8
download-dir:
enable-prefix-caching: no
limit-mm-per-prompt:
  image: 5
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_file(tmp_path, encoding):
    (path := tmp_path / "c.yaml").write_text(CONFIG, encoding, newline="\r\n")
    args = serve_parser().parse(["--config", str(path)])
    assert (args.port, args.served_model_name) == (9000, ["first", "second"])
    assert engine_options(args) == {
        "model": "from-file",
        "revision": "1.10",
        "max_model_len": 4096,
        "max_num_seqs": 8,
        "enable_prefix_caching": False,
        "limit_mm_per_prompt": {"image": 5},
    }


def test_command_line_wins_over_config_file(tmp_path):
    (path := tmp_path / "c.yaml").write_text(CONFIG)
    merged = options("--max-num-seqs", 2, "--config", path, "mine", "--enable-prefix-caching")
    assert (merged["model"], merged["max_num_seqs"], merged["enable_prefix_caching"]) == ("mine", 2, True)
    assert merged["max_model_len"] == 4096


def test_keys_of_a_json_flag_keep_their_yaml_types(tmp_path):
    (path := tmp_path / "c.yaml").write_text("hf-overrides: {a: [X], b: {c: [16, 24]}, d: False, e: 1e6, f: null, g: }")
    expected = {"a": ["X"], "b": {"c": [16, 24]}, "d": False, "e": 1e6, "f": None}
    assert options("m", "--config", path)["hf_overrides"] == expected


def test_quotes_under_a_json_flag_make_text(tmp_path):
    (path := tmp_path / "c.yaml").write_text(text := """hf-overrides: {a: "123", b: 'true', c: ["null", 1], d: .5}""")
    assert options("m", "--config", path)["hf_overrides"] == yaml.safe_load(text)["hf-overrides"]


def test_switches_and_repeatable_flags_in_a_config_file(tmp_path):
    def parsed(text, *argv):
        (path := tmp_path / "c.yaml").write_text(text)
        run_batch.add_flags(parser := FlagParser())
        return parser.parse(["--config", str(path), *argv])

    assert parsed("no-images: true").no_images and not parsed("no-images: false").no_images
    assert parsed("overwrite: true").overwrite and not parsed("overwrite: true", "--no-overwrite").overwrite
    assert parsed("image-column: [a, b]").image_columns == ["a", "b"]
    assert parsed("image-column: [a, b]", "--image-column", "c").image_columns == ["c"]
    with pytest.raises(ConfigError, match="line 1: 'maybe' is not true or false"):
        parsed("no-images: maybe")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nsed: 2", "line 2: unknown flag --sed; did you mean --seed?"),
        ("block-size: 8\nblock_size: 4", "line 2: block_size is already set on line 1"),
        ("seed: [1, 2]", "line 1: seed takes one value"),
        ("seed: one", "line 1: argument --seed"),
        ("default-mm-loras: x", "line 1: --default-mm-loras is not supported"),
        ("config: other.yaml", "cannot name another"),
        ("limit-mm-per-prompt:\n\timage: 1", "use plain spaces"),
        ("seed:\N{NO-BREAK SPACE}1\nport: 1", "use plain spaces"),
        ("limit-mm-per-prompt: &loop {image: *loop}", "contains itself"),
        pytest.param("[" * 5000, "nested too deeply", id="deep"),
        ("--seed 1", "must hold lines such as"),
    ],
)
def test_mistakes_in_a_config_file_name_the_cause(tmp_path, text, message):
    (path := tmp_path / "c.yaml").write_text(text, "utf-8")
    with pytest.raises(ConfigError, match=re.escape(message)):
        options("m", "--config", path)
