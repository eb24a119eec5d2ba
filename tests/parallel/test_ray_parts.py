"""The parts of the Ray backend that need no cluster."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from msgspec.structs import replace

from vlm.checkpoint import files
from vlm.config import EngineConfig
from vlm.engine.executor.ray import cluster as ray_cluster
from vlm.engine.executor.ray.environment import forwarded_variables
from vlm.engine.executor.ray.handshake import RankEndpoint, accept_driver, connect_to_rank, listen
from vlm.engine.executor.ray.launcher import place_ranks
from vlm.engine.executor.ray.local_cluster import LocalCluster
from vlm.errors import ConfigError, EngineError

CONFIG = EngineConfig(model="maker/model", distributed_executor_backend="ray")


@pytest.mark.parametrize(
    ("free", "replicas", "stages", "tp_size", "expected"),
    [
        ({"a": 2, "b": 8}, 1, 2, 2, ["bbbb"]),
        ({"a": 3, "b": 3}, 1, 2, 2, ["aabb"]),
        ({"a": 1, "b": 2}, 1, 1, 3, ["bba"]),
        ({"a": 3, "b": 1}, 1, 2, 2, ["aaab"]),
        ({"a": 64, "b": 2}, 3, 1, 2, ["aa", "bb", "aa"]),
        ({"a": 3, "b": 3, "c": 0}, 3, 2, 1, ["aa", "bb", "ab"]),
    ],
)
def test_groups_stay_together_and_replicas_spread(free, replicas, stages, tp_size, expected):
    assert ["".join(nodes) for nodes in place_ranks(free, replicas, stages, tp_size)] == expected


def test_a_rank_admits_only_its_driver():
    with ThreadPoolExecutor() as pool, listen("127.0.0.1") as listener:
        listener.settimeout(60)
        endpoint = RankEndpoint("127.0.0.1", listener.getsockname()[1], b"d" * 32, b"r" * 32, "", 1)
        admitted = pool.submit(accept_driver, listener, endpoint)
        with pytest.raises(EngineError, match="cannot reach rank 0"):
            connect_to_rank(replace(endpoint, driver_token=b"x" * 32), "rank 0")
        with connect_to_rank(endpoint, "rank 0") as driver, admitted.result() as rank:
            driver.sendall(b"!")
            assert rank.recv(1) == b"!"


def test_starting_ranks_does_not_wait_for_torch():
    script = "import sys, vlm.engine.executor.ray.launcher; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ConfigError, match=r"pip install '\.\[ray\]'"), ray_cluster.ranks_on_ray(CONFIG):
        pass


@pytest.mark.parametrize("method", ["start_api_server", "start_monitor"])
def test_no_local_cluster_starts_if_ray_renames_what_is_left_out(monkeypatch, method):
    monkeypatch.delattr(f"ray._private.node.Node.{method}")
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started"))
    cluster = LocalCluster()
    Path(cluster.folder).rmdir()
    with mock.patch.dict(os.environ), pytest.raises(AttributeError, match=method):
        cluster.start(cpus=1)


def test_the_cluster_that_is_joined(monkeypatch, tmp_path):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    with listen("127.0.0.1") as first, listen("127.0.0.1") as second, listen("127.0.0.1") as third:
        started, named, own = (f"127.0.0.1:{head.getsockname()[1]}" for head in (first, second, third))
        (tmp_path / "ray").mkdir()
        (tmp_path / "ray/ray_current_cluster").write_text(started)
        assert ray_cluster._find_cluster() == started
        first.shutdown(socket.SHUT_RDWR)
        assert ray_cluster._find_cluster() == "local"

        monkeypatch.setenv("RAY_ADDRESS", started)
        with pytest.raises(ConfigError, match=f"no Ray cluster answers at {started}"):
            ray_cluster._find_cluster()
        monkeypatch.setenv("RAY_ADDRESS", named)
        assert ray_cluster._find_cluster() == named

        context = SimpleNamespace(gcs_address=own)
        ray = SimpleNamespace(is_initialized=lambda: True, get_runtime_context=lambda: context)
        monkeypatch.setitem(sys.modules, "ray", ray)
        assert ray_cluster._find_cluster() == own


def test_a_node_fetches_the_drivers_commit(monkeypatch, tmp_path):
    commit = "c" * 40

    def download(model, revision, allow_patterns, **_):
        assert model == CONFIG.model
        (tmp_path / revision).mkdir(exist_ok=True)
        if "model.safetensors" in allow_patterns:
            (tmp_path / revision / "model.safetensors").touch()
        return str(tmp_path / revision)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert files.local_folder(CONFIG, str(tmp_path / "elsewhere/snapshots" / commit)) == tmp_path / commit
    assert (tmp_path / commit / "model.safetensors").exists()


def test_a_node_says_which_folder_it_lacks(tmp_path):
    folder = str(tmp_path / "model")
    with pytest.raises(ConfigError, match=f"{socket.gethostname()} lacks the folder {folder}"):
        files.local_folder(EngineConfig(model=folder), folder)


def test_a_node_takes_the_hub_and_nccl_settings_that_it_lacks(tmp_path):
    (tmp_path / "hub").mkdir()
    driver = {
        "HF_TOKEN": "hf_made_up",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HOME": str(tmp_path / "only on the driver"),
        "NCCL_DEBUG": "INFO",
        "NCCL_SOCKET_IFNAME": "eth0",
        "VLLM_API_KEY": "for the server alone",
    }
    with mock.patch.dict(os.environ, driver, clear=True):
        forwarded = forwarded_variables()
    script = f"""
import os
from vlm.engine.executor.ray.actor import Rank
Rank().open("127.0.0.1", 1, True, {forwarded})
from huggingface_hub import constants, get_token
print(get_token(), constants.HF_HUB_OFFLINE, constants.HF_HUB_CACHE)
print(*map(os.environ.get, ["HF_HOME", "NCCL_DEBUG", "NCCL_SOCKET_IFNAME", "VLLM_API_KEY"]))
"""
    node = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "NCCL_", "VLLM_"))}
    seen = subprocess.check_output([sys.executable, "-c", script], env=node | {"NCCL_SOCKET_IFNAME": "ib0"}, text=True)
    assert seen.splitlines() == [f"hf_made_up True {tmp_path / 'hub'}", "None INFO ib0 None"]
