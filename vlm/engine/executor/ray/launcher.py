"""The program that is Ray's client. It starts the ranks as actors, which Ray ends when this process ends."""

import contextlib
import logging
import os
import socket
import sys
import threading
import time
import traceback
from collections import Counter
from typing import Any

import msgspec
import ray
from ray._private.state import available_resources_per_node  # a DeveloperAPI; the public one sums over nodes
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from vlm.config import EngineConfig
from vlm.engine.executor.ray.actor import Rank
from vlm.engine.executor.ray.cluster import LaunchFailure
from vlm.engine.executor.ray.environment import forwarded_variables
from vlm.engine.executor.ray.handshake import Endpoints
from vlm.engine.executor.ray.local_cluster import LocalCluster
from vlm.errors import ConfigError

_RELEASE_SECONDS = 10  # for a job that has just ended to give its share back
_RESERVE_SECONDS = 30
_RETURN_SECONDS = 5  # for Ray to count our own share as free again


class _Launcher:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._world_size = config.ranks * config.data_parallel_size
        self._local_cluster = LocalCluster() if os.environ["RAY_ADDRESS"] == "local" else None
        self._actors: list[Any] = []  # an actor lives as long as its handle
        self._group: PlacementGroup | None = None

    def start(self) -> Endpoints:
        """Reserve a CPU or GPU for each rank, and start the ranks."""
        config = self._config
        self._connect()
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        has_gpus = any(node["Resources"].get("GPU") for node in nodes.values())
        self._resource = "GPU" if config.device == "cuda" or (config.device == "auto" and has_gpus) else "CPU"
        total = sum(int(node["Resources"].get(self._resource, 0)) for node in nodes.values())
        free = self._wait_for_resources(total, set(nodes))
        layout = place_ranks(
            free, config.data_parallel_size, config.pipeline_parallel_size, config.tensor_parallel_size
        )
        rank_nodes = [name for replica in layout for name in replica]
        self._free_before = {name: free[name] for name in rank_nodes}
        self._create_actors(rank_nodes)

        hosts = [nodes[name]["NodeManagerAddress"] for name in rank_nodes]
        per_host, per_node = Counter(hosts), Counter(rank_nodes)
        store_hosts = {index * config.ranks for index, replica in enumerate(layout) if len(set(replica)) > 1}
        environment = forwarded_variables()
        endpoints = ray.get([
            actor.open.remote(host, per_host[host], index in store_hosts, environment)
            for index, (actor, host) in enumerate(zip(self._actors, hosts, strict=True))
        ])  # fmt: skip
        for actor, name in zip(self._actors, rank_nodes, strict=True):
            # A local cluster declares one CPU for each rank, whatever the machine has.
            actor.serve.remote(sys.maxsize if self._local_cluster else free[name] // per_node[name])
        return [endpoints[first : first + config.ranks] for first in range(0, self._world_size, config.ranks)]

    def stop(self) -> None:
        if self._local_cluster:
            self._local_cluster.stop()
        elif self._group:
            # Ray would free these only later, and the next engine could find them still taken.
            remove_placement_group(self._group)
            deadline = time.monotonic() + _RETURN_SECONDS
            while Counter(self._free_before) - self._free() and time.monotonic() < deadline:
                time.sleep(0.05)

    def _connect(self) -> None:
        if self._local_cluster:
            self._local_cluster.start(cpus=self._world_size)
            return
        address = os.environ["RAY_ADDRESS"]
        try:
            ray.init(address, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ray.exceptions.AuthenticationError) as error:
            raise ConfigError(f"cannot join the Ray cluster at {address} from this machine: {error}") from None

    def _free(self) -> Counter[str]:
        nodes = available_resources_per_node()
        return Counter({name: int(resources.get(self._resource, 0)) for name, resources in nodes.items()})

    def _wait_for_resources(self, total: int, nodes: set[str]) -> dict[str, int]:
        """Wait until enough is free, and return how much each node has."""
        shortage = f"this layout needs {self._world_size} {self._resource}s, one for each rank, and the Ray cluster has"
        if total < self._world_size:
            raise ConfigError(f"{shortage} {total}")
        deadline = time.monotonic() + _RELEASE_SECONDS
        while True:
            free = {name: count for name, count in self._free().items() if name in nodes}
            if sum(free.values()) >= self._world_size:
                return free
            if time.monotonic() > deadline:
                raise ConfigError(f"{shortage} {sum(free.values())} free, of {total}")
            time.sleep(0.1)

    def _create_actors(self, rank_nodes: list[str]) -> None:
        resource, selectors = self._resource, [{"ray.io/node-id": name} for name in rank_nodes]
        self._group = group = placement_group([{resource: 1.0}] * self._world_size, bundle_label_selector=selectors)
        if not group.wait(_RESERVE_SECONDS):
            raise ConfigError(
                f"this layout needs {self._world_size} {resource}s, and another job took some as Ray reserved them"
            )
        actor_class: Any = ray.remote(num_cpus=int(resource == "CPU"), num_gpus=int(resource == "GPU"))(Rank)
        for index in range(self._world_size):
            strategy = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=index)
            self._actors.append(actor_class.options(scheduling_strategy=strategy).remote())


def place_ranks(free: dict[str, int], replicas: int, stages: int, tp_size: int) -> list[list[str]]:
    """Choose a node for each rank of each replica. `free` is the room on each node, in ranks, and must be enough."""
    used: Counter[str] = Counter()

    def room(node: str) -> int:
        return free[node] - used[node]

    def choose(placed: list[str]) -> list[str]:
        """The nodes of a replica's next tensor-parallel group, given those of its earlier ranks."""
        if placed and room(placed[-1]) >= tp_size:
            return [placed[-1]] * tp_size
        for wanted in (stages * tp_size - len(placed), tp_size):
            if fitting := [node for node in free if room(node) >= wanted]:
                return [min(fitting, key=lambda node: (used[node], -room(node)))] * tp_size
        return [node for node in sorted(free, key=room, reverse=True) for _ in range(room(node))][:tp_size]

    layout: list[list[str]] = [[] for _ in range(replicas)]
    for nodes in layout:
        for _ in range(stages):
            group = choose(nodes)
            used.update(group)
            nodes += group
    return layout


def _main() -> None:
    connection = socket.socket(fileno=int(sys.argv[1]))
    if not (request := connection.makefile("rb").readline()):
        return
    launcher = _Launcher(msgspec.json.decode(request, type=EngineConfig))

    def stop_with_parent() -> None:
        try:
            with contextlib.suppress(OSError):
                connection.recv(1)
            launcher.stop()
        finally:
            os._exit(0)

    watcher = threading.Thread(target=stop_with_parent, daemon=True)
    watcher.start()
    try:
        answer: Endpoints | LaunchFailure = launcher.start()
    except ConfigError as error:
        answer = LaunchFailure(str(getattr(error, "cause", error)), is_config_error=True)  # Ray wraps an actor's errors
    except Exception as error:
        traceback.print_exc()
        answer = LaunchFailure(f"Ray could not start the ranks: {error}", is_config_error=False)
    try:
        with contextlib.suppress(OSError):
            connection.sendall(msgspec.json.encode(answer) + b"\n")
        watcher.join()
    finally:
        launcher.stop()  # on SIGTERM


if __name__ == "__main__":
    _main()
