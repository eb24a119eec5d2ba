"""The real hub client and its cache, against a hub on loopback."""

import hashlib
import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import huggingface_hub
import pytest
from huggingface_hub import HfApi, constants

import vlm
from vlm.cli import main
from vlm.config import EngineConfig
from vlm.errors import ConfigError
from vlm.models import resolve_model

NAME, OLD, NEW = "some/model", "a" * 40, "b" * 40
# What transformers fetches for a model and its tokenizer.
LOADED = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*.json", "chat_template.jinja"]


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.asked.append(path)
        commit = next((known for known in (OLD, NEW) if known in path), hub.main)
        files = hub.files | (
            {"model.safetensors": hub.files["model.safetensors"][:-1] + b"\x3c"} if commit == NEW else {}
        )
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.send(401, b"{}")
        elif "/revision/" in path:
            self.send(200, json.dumps({"id": NAME, "sha": commit}).encode())
        elif "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": len(data), "oid": etag(data)} for n, data in files.items()]
            self.send(200, json.dumps(tree).encode())
        elif (name := path.rpartition("/")[2]) in files and name not in hub.broken:
            self.send(200, files[name], {"X-Repo-Commit": commit, "ETag": etag(files[name])})
        else:
            self.send(404, b"{}")

    def do_HEAD(self):
        self.do_GET()

    def send(self, status, data, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def log_message(self, *_):
        pass


def etag(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tiny_llama, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.files = {path.name: path.read_bytes() for path in Path(tiny_llama).iterdir()} | {"merges.txt": b"a b"}
        hub.main, hub.token, hub.broken, hub.asked = OLD, None, (), []
        hub.go_offline = lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        url = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=hub.serve_forever, args=(0.005,), daemon=True).start()
        yield hub
        hub.shutdown()


def commit_served(**options):
    return Path(resolve_model(EngineConfig(model=NAME, **options)).folder).name


@pytest.mark.parametrize("revision", [None, OLD])
def test_an_offline_start_on_a_cache_that_transformers_filled(hub, revision):
    huggingface_hub.snapshot_download(NAME, allow_patterns=LOADED)
    hub.go_offline()
    with vlm.LLM(NAME, revision=revision) as llm:
        assert llm.chat([{"role": "user", "content": "Hi"}], vlm.SamplingParams(max_tokens=1))[0].finished


def test_an_offline_start_names_a_missing_file_that_would_change_answers(hub):
    huggingface_hub.snapshot_download(NAME, allow_patterns=LOADED, ignore_patterns="generation_config.json")
    hub.go_offline()
    with pytest.raises(ConfigError, match=r"generation_config\.json"):
        commit_served()


@pytest.mark.parametrize("event", ["plan", "dummy weights", "a failed download", "a start"])
def test_the_caches_branch_moves_only_to_a_snapshot_with_weights(hub, event):
    assert commit_served() == OLD
    hub.main = NEW
    if event == "plan":
        assert main(["plan", NAME, "--device-memory", "8GiB"]) == 0
    elif event == "dummy weights":
        assert commit_served(load_format="dummy") == NEW
    elif event == "a failed download":
        hub.broken = ("model.safetensors",)
        with pytest.raises(ConfigError, match="the hub did not give it"):
            commit_served()
    else:
        assert commit_served() == NEW
    hub.go_offline()
    expected = NEW if event == "a start" else OLD
    assert commit_served() == Path(huggingface_hub.hf_hub_download(NAME, "model.safetensors")).parent.name == expected


def test_a_token_opens_a_private_model_and_is_kept_nowhere(hub, tmp_path, caplog, capfd):
    caplog.set_level(logging.DEBUG, "vlm")
    hub.token = "hf_secret"
    with pytest.raises(ConfigError, match="401") as caught:
        commit_served(hf_token="hf_secret_too")
    (rows := tmp_path / "in.csv").write_text("q\nHi")
    flags = f"-i {rows} -o {tmp_path}/out.csv --prompt {{q}} --max-tokens 1 --model {NAME} --hf-token hf_secret"
    assert main(["run-batch", *flags.split()]) == 0
    written = [path.read_text() for path in tmp_path.glob("out.csv*")]
    assert len(written) == 2
    assert "hf_secret" not in "".join([*written, caplog.text, *capfd.readouterr(), str(caught.value)])


def test_an_error_with_no_message_is_named_by_its_type(hub, monkeypatch):
    def time_out(*_, **__):
        raise TimeoutError

    monkeypatch.setattr(HfApi, "model_info", time_out)
    with pytest.raises(ConfigError, match=r"did not give it: TimeoutError$"):
        commit_served()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "internvl"}, "'internvl' is not supported; these are: .*qwen2_5_vl, .*llama"),
        ({"model_type": "mistral3", "text_config": {"model_type": "olmo"}}, "'olmo' is not supported; these are: "),
        ({"hidden_act": "relu2"}, "'relu2' is not supported; these are: silu"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes' is not supported; these are: "),
    ],
)
def test_what_is_not_served_is_refused_before_any_weight_is_asked_for(hub, change, named):
    served = hub.files["config.json"]
    hub.files["config.json"] = json.dumps(json.loads(served) | change).encode()
    with pytest.raises(ConfigError, match=named):
        vlm.LLM(NAME)
    assert not any("safetensors" in path for path in hub.asked)
    hub.main, hub.files["config.json"] = NEW, served
    commit_served()
    assert any("safetensors" in path for path in hub.asked)
