"""A Ray node that belongs to this process, whose environment must include `ray_cluster.own_ray_environment()`."""

import contextlib
import shutil
import tempfile
from typing import Any

import psutil
from ray._private.node import Node
from ray._private.parameter import RayParams

_OBJECT_STORE_BYTES = 80 * 2**20  # about the least that Ray takes; no tensor goes through it
_LONGEST_TEMP = 20  # Ray's socket files lie deep in its folder, and their paths have a limit of 103 bytes
# Ranks run as they would without Ray: at full priority, and free to fill memory with their caches.
_SETTINGS: dict[str, Any] = {"worker_niceness": 0, "memory_monitor_refresh_ms": 0}


class _PrivateNode(Node):
    def start_api_server(self, **_: object) -> None:
        """Even with the dashboard and usage reporting off, this server would query the clouds' metadata services."""


class OwnNode:
    def __init__(self) -> None:
        parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP else "/tmp"
        self._folder = tempfile.mkdtemp(prefix="vlm-ray-", dir=parent)

    def start(self, host: str, cpus: int, head: str | None = None) -> str:
        """Join `head`, or be one, and return its address. Linux ends the node along with the calling thread."""
        parameters = RayParams(
            node_ip_address=host,
            gcs_address=head,
            num_cpus=cpus,
            temp_dir=self._folder,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            no_monitor=True,
            _system_config={} if head else dict(_SETTINGS),
        )
        self._node = _PrivateNode(parameters, head=head is None, shutdown_at_exit=False)
        return str(self._node.gcs_address)

    def stop(self) -> None:
        """Kill all that this process has started. Any thread may call this, even during `start`."""
        processes = psutil.Process().children(recursive=True)
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        shutil.rmtree(self._folder, ignore_errors=True)
