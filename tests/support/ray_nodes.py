"""Two Ray nodes, each in a network namespace of its own where that is allowed. As a program, this file is one node."""

import ctypes
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil

from vlm.engine.executor.ray.cluster import local_cluster_environment

_CLONE_NEWNET = 0x40000000


@dataclass
class Cluster:
    pids: list[int]  # of each node's owner
    separate: bool  # whether the nodes have a namespace each

    def ranks(self):
        """Each node's rank processes."""
        return [ranks_under(pid) for pid in self.pids]


def ranks_under(pid):
    return [process for process in psutil.Process(pid).children(recursive=True) if "ray::Rank" in command_of(process)]


def command_of(process):
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def is_alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def two_nodes(cpus):
    """Meanwhile the calling thread, and all that it starts, is on the head's network and joins it."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, local_cluster_environment()))
        holders = _linked_namespaces(stack)
        address, pids = "", []
        for index in range(2):
            prefix, host = (_entering(holders[index]), f"10.213.0.{index + 1}") if holders else ([], "127.0.0.1")
            node = _start(stack, [*prefix, sys.executable, "-P", __file__, host, str(cpus), address])
            address = node.stdout.readline().strip()
            assert address, "a Ray node did not start"
            pids.append(node.pid)
        if holders:
            own = stack.enter_context(Path("/proc/thread-self/ns/net").open())
            _move_thread(stack.enter_context(Path(f"/proc/{holders[0]}/ns/net").open()))
            stack.callback(_move_thread, own)
        os.environ["RAY_ADDRESS"] = address
        yield Cluster(pids, separate=bool(holders))


def _linked_namespaces(stack):
    """The processes that hold them. Having no name, and no link but to each other, they vanish with those processes."""
    with suppress(OSError, subprocess.CalledProcessError):
        holders = [_start(stack, ["unshare", "--net", "sh", "-c", "echo made; exec cat"]) for _ in range(2)]
        if not all(holder.stdout.readline() for holder in holders):
            return []
        pids = [holder.pid for holder in holders]
        _ip(pids[0], f"link add veth1 type veth peer name veth2 netns {pids[1]}")
        for number, pid in enumerate(pids, 1):
            _ip(pid, f"address add 10.213.0.{number}/30 dev veth{number}")
            _ip(pid, f"link set veth{number} up")
            _ip(pid, "link set lo up")
        return pids
    return []


def _start(stack, command):
    """The process runs until its input closes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen(command, text=True, start_new_session=True, **pipes)
    return stack.enter_context(process)


def _entering(pid):
    return ["nsenter", f"--net=/proc/{pid}/ns/net"]


def _ip(pid, arguments):
    subprocess.run([*_entering(pid), "ip", *arguments.split()], check=True)


def _move_thread(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


def _run_node(host, cpus, head):
    """Not by `ray start`, whose head queries the clouds' metadata services."""
    import ray
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    from vlm.engine.executor.ray.local_cluster import LocalCluster

    cluster = LocalCluster()
    try:
        if head:
            sizes = {"num_cpus": int(cpus), "resources": {"TPU": 0}, "object_store_memory": 80 * 2**20}
            parameters = RayParams(node_ip_address=host, gcs_address=head, temp_dir=cluster.folder, **sizes)
            Node(parameters, shutdown_at_exit=False)
        else:
            cluster.start(int(cpus), _node_ip_address=host, log_to_driver=False)
        print(head or ray.get_runtime_context().gcs_address, flush=True)
        sys.stdin.read()
    finally:
        cluster.stop()
    os._exit(0)  # Ray's exit handler would wait for the killed head


if __name__ == "__main__":
    _run_node(*sys.argv[1:])
