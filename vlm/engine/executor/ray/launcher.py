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
from ray._private.state import available_resources_per_node
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from vlm.config import EngineConfig
from vlm.engine.executor.ray.actor import Rank
from vlm.engine.executor.ray.handshake import Posts, Refusal
from vlm.engine.executor.ray.local_cluster import OwnNode
from vlm.errors import ConfigError


def place(free: dict[str, int], replicas: int, stages: int, width: int) -> list[list[str]]:
    """Each replica's node for each rank. `free` is how many ranks each node has room for, and must be enough."""
    used: Counter[str] = Counter()

    def room(node: str) -> int:
        return free[node] - used[node]

    def choose(mates: list[str]) -> list[str]:
        """The nodes of a replica's next tensor-parallel group."""
        if mates and room(mates[-1]) >= width:
            return [mates[-1]] * width
        for wanted in (stages * width - len(mates), width):
            if fitting := [node for node in free if room(node) >= wanted]:
                return [min(fitting, key=lambda node: (used[node], -room(node)))] * width
        return [node for node in sorted(free, key=room, reverse=True) for _ in range(room(node))][:width]

    layout: list[list[str]] = [[] for _ in range(replicas)]
    for nodes in layout:
        for _ in range(stages):
            group = choose(nodes)
            used.update(group)
            nodes += group
    return layout


_RELEASE_SECONDS = 10  # for a job that has just ended to give its share back
_RESERVE_SECONDS = 30
_RETURN_SECONDS = 5
_PASSED_ON = ("OMP_", "VLM_FP8_ACTIVATIONS")  # an actor has its node's environment, not ours


class _Launcher:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._need = config.ranks * config.data_parallel_size
        self._node = OwnNode() if os.environ["RAY_ADDRESS"] == "local" else None
        self._actors: list[Any] = []  # an actor lives as long as its handle
        self._group: PlacementGroup | None = None

    def start(self) -> Posts:
        config, address = self._config, os.environ["RAY_ADDRESS"]
        if self._node:
            address = self._node.start("127.0.0.1", cpus=self._need)
        try:
            ray.init(address, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ray.exceptions.AuthenticationError) as error:
            raise ConfigError(f"cannot join the Ray cluster at {address} from this machine: {error}") from None

        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        has_gpus = any(node["Resources"].get("GPU") for node in nodes.values())
        self._kind = "GPU" if config.device == "cuda" or (config.device == "auto" and has_gpus) else "CPU"
        free = self._find_room(sum(int(node["Resources"].get(self._kind, 0)) for node in nodes.values()), set(nodes))
        layout = place(free, config.data_parallel_size, config.pipeline_parallel_size, config.tensor_parallel_size)
        homes = [name for replica in layout for name in replica]
        self._found_free = {name: free[name] for name in homes}
        self._create_actors(homes)

        hosts = [nodes[name]["NodeManagerAddress"] for name in homes]
        per_host, per_node = Counter(hosts), Counter(homes)
        store_hosts = {index * config.ranks for index, replica in enumerate(layout) if len(set(replica)) > 1}
        environment = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
        posts = ray.get([
            actor.open.remote(host, per_host[host], index in store_hosts, environment)
            for index, (actor, host) in enumerate(zip(self._actors, hosts, strict=True))
        ])  # fmt: skip
        for actor, name in zip(self._actors, homes, strict=True):
            # The count of our own node's CPUs says nothing about the machine.
            actor.serve.remote(sys.maxsize if self._node else free[name] // per_node[name])
        return [posts[first : first + config.ranks] for first in range(0, self._need, config.ranks)]

    def stop(self) -> None:
        if self._node:
            self._node.stop()
        elif self._group:
            # Ray would do this later, but then the next engine might be placed around what we still held.
            remove_placement_group(self._group)
            deadline = time.monotonic() + _RETURN_SECONDS
            while Counter(self._found_free) - self._free() and time.monotonic() < deadline:
                time.sleep(0.05)

    def _free(self) -> Counter[str]:
        return Counter({name: int(held.get(self._kind, 0)) for name, held in available_resources_per_node().items()})

    def _find_room(self, total: int, nodes: set[str]) -> dict[str, int]:
        shortage = f"this layout needs {self._need} {self._kind}s, one for each rank, and the Ray cluster has"
        if total < self._need:
            raise ConfigError(f"{shortage} {total}")
        deadline = time.monotonic() + _RELEASE_SECONDS
        while True:
            free = {name: count for name, count in self._free().items() if name in nodes}
            if sum(free.values()) >= self._need:
                return free
            if time.monotonic() > deadline:
                raise ConfigError(f"{shortage} {sum(free.values())} free, of {total}")
            time.sleep(0.1)

    def _create_actors(self, homes: list[str]) -> None:
        kind, selectors = self._kind, [{"ray.io/node-id": name} for name in homes]
        self._group = group = placement_group([{kind: 1.0}] * self._need, bundle_label_selector=selectors)
        if not group.wait(_RESERVE_SECONDS):
            raise ConfigError(f"this layout needs {self._need} {kind}s, and another job took some as Ray reserved them")
        actor_class: Any = ray.remote(num_cpus=int(kind == "CPU"), num_gpus=int(kind == "GPU"))(Rank)
        for index in range(self._need):
            strategy = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=index)
            self._actors.append(actor_class.options(scheduling_strategy=strategy).remote())


def _main() -> None:
    connection = socket.socket(fileno=int(sys.argv[1]))
    if not (request := connection.makefile("rb").readline()):
        return
    launcher = _Launcher(msgspec.json.decode(request, type=EngineConfig))

    def follow_owner() -> None:
        try:
            with contextlib.suppress(OSError):
                connection.recv(1)
            launcher.stop()
        finally:
            os._exit(0)

    follower = threading.Thread(target=follow_owner, daemon=True)
    follower.start()
    try:
        answer: Posts | Refusal = launcher.start()
    except ConfigError as error:
        answer = Refusal(str(getattr(error, "cause", error)), is_config_error=True)  # Ray wraps an actor's errors
    except Exception as error:
        traceback.print_exc()
        answer = Refusal(f"Ray could not start the ranks: {error}", is_config_error=False)
    try:
        with contextlib.suppress(OSError):
            connection.sendall(msgspec.json.encode(answer) + b"\n")
        follower.join()
    finally:
        launcher.stop()  # on SIGTERM


if __name__ == "__main__":
    _main()
