"""Ranks on real Ray clusters."""

import ipaddress
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support.photos import noise, user
from tests.support.ray_nodes import command_of, is_alive, ranks_under, two_nodes
from tests.support.same import assert_all_same, traced
from vlm import LLM, ConfigError, EngineError

pytestmark = pytest.mark.slow

ON_RAY = {"distributed_executor_backend": "ray", "device": "cpu", "num_gpu_blocks_override": 64, "max_model_len": 256}
CONVERSATIONS = [
    [user(noise(100, 70), "What is this?")],
    [user("Compare ", noise(33, 120, 1), noise(64, 64, 2))],
    [user("No image at all.")],
    [user(noise(50, 90, 3), "And this?")],
]
SETTINGS = [traced(12), traced(12), traced(12), traced(12, temperature=0.9, seed=5)]


@pytest.fixture(scope="module")
def one_rank(tiny_pixtral):
    with LLM(tiny_pixtral, device="cpu") as llm:
        return llm.chat(CONVERSATIONS, SETTINGS)


def assert_all_end(processes):
    deadline = time.monotonic() + 60
    while living := list(filter(is_alive, processes)):
        assert time.monotonic() < deadline, list(map(command_of, living))
        time.sleep(0.1)


def listening_hosts(processes):
    sockets = [entry for process in processes for entry in process.net_connections("tcp")]
    hosts = {ipaddress.ip_address(entry.laddr.ip) for entry in sockets if entry.status == psutil.CONN_LISTEN}
    return {str(getattr(host, "ipv4_mapped", None) or host) for host in hosts}


def temp_dir_of(processes):
    words = {word for process in processes for word in command_of(process).split()}
    [folder] = [Path(word.partition("=")[2]) for word in words if word.startswith("--temp_dir=")]
    return folder


class TestOwnRay:
    @pytest.fixture(autouse=True)
    def no_cluster(self, monkeypatch, tmp_path):
        monkeypatch.delenv("RAY_ADDRESS", raising=False)
        monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))

    def test_gives_the_one_rank_tokens_and_leaves_nothing(self, tiny_pixtral, one_rank, monkeypatch, capfd):
        monkeypatch.setenv("HF_TOKEN", secret := "hf_made_up_for_this_test")
        before = set(psutil.Process().children(recursive=True))
        with LLM(tiny_pixtral, tensor_parallel_size=2, pipeline_parallel_size=2, **ON_RAY) as llm:
            assert_all_same(llm.chat(CONVERSATIONS, SETTINGS), one_rank)
            started = set(psutil.Process().children(recursive=True)) - before
            ranks = ranks_under(os.getpid())
            assert len(ranks) == 4
            assert listening_hosts(ranks) == listening_hosts(filter(is_alive, started)) == {"127.0.0.1"}
            assert {rank.nice() for rank in ranks} == {psutil.Process().nice()}
            commands = " ".join(map(command_of, started))
            assert "dashboard/dashboard.py" not in commands and "/monitor.py" not in commands
            logs = [path for path in temp_dir_of(started).glob("session_2*/logs/**/*") if path.is_file()]
            assert logs and not [path for path in logs if secret.encode() in path.read_bytes()]
            assert secret not in commands + "".join(capfd.readouterr())
        assert_all_end(started)

    def test_ends_with_a_killed_owner(self, tiny_llama):
        script = f"import vlm; llm = vlm.LLM({str(tiny_llama)!r}, **{ON_RAY}); print('ready', flush=True); input()"
        with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
            assert owner.stdout.readline() == b"ready\n"
            assert len(ranks_under(owner.pid)) == 1
            started = psutil.Process(owner.pid).children(recursive=True)
            folder = temp_dir_of(started)
            assert folder.is_dir()
            owner.kill()
        assert_all_end(started)
        assert not folder.parent.exists()


class TestTwoNodes:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls):
        with two_nodes(cpus=2) as cluster:
            yield cluster

    @pytest.fixture(autouse=True)
    def ranks_end_with_their_engine(self, cluster):
        yield
        assert_all_end([rank for ranks in cluster.ranks() for rank in ranks])

    def test_each_node_runs_a_stage(self, cluster, tiny_pixtral, one_rank):
        with LLM(tiny_pixtral, tensor_parallel_size=2, pipeline_parallel_size=2, **ON_RAY) as llm:
            assert_all_same(llm.chat(CONVERSATIONS, SETTINGS), one_rank)
            assert list(map(len, cluster.ranks())) == [2, 2]

    def test_a_group_spans_the_nodes_until_a_rank_is_killed(self, cluster, tiny_pixtral, one_rank):
        with LLM(tiny_pixtral, tensor_parallel_size=3, **ON_RAY) as llm:
            assert_all_same(llm.chat(CONVERSATIONS, SETTINGS), one_rank)
            [last], others = sorted(cluster.ranks(), key=len)
            if cluster.separate:
                assert len({Path(f"/proc/{rank.pid}/ns/net").readlink() for rank in [last, *others]}) == 2
            last.kill()
            with pytest.raises(EngineError, match=r"rank \d on [\d.]+ "):
                llm.chat(CONVERSATIONS, SETTINGS)

    def test_each_node_runs_a_replica(self, cluster, tiny_pixtral, one_rank):
        environment = dict(os.environ)
        with LLM(tiny_pixtral, data_parallel_size=2, **ON_RAY) as llm:
            assert os.environ == environment  # which the program's other children would inherit, with the ranks' tokens
            assert_all_same(llm.chat(CONVERSATIONS, SETTINGS), one_rank)
            assert list(map(len, cluster.ranks())) == [1, 1]

    def test_ranks_take_the_fp8_setting_from_where_the_engine_starts(self, tiny_llama, monkeypatch):
        pytest.importorskip("triton")
        monkeypatch.setenv("VLM_FP8_ACTIVATIONS", "neither")
        with pytest.raises(ConfigError, match="VLM_FP8_ACTIVATIONS must be 0 or 1"):
            LLM(tiny_llama, kernels="triton", **ON_RAY).close()

    def test_too_large_a_layout_is_refused(self, tiny_pixtral):
        with pytest.raises(ConfigError, match=r"needs 6 CPUs.* has 4$"):
            LLM(tiny_pixtral, tensor_parallel_size=3, pipeline_parallel_size=2, **ON_RAY)
