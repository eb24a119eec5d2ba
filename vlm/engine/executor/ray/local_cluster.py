"""A one-node Ray cluster that belongs to this process, whose environment must include `local_cluster_environment()`."""

import contextlib
import logging
import os
import shutil
import tempfile
from typing import Any
from unittest import mock

import psutil
import ray

_OBJECT_STORE_BYTES = 80 * 2**20  # about the least that Ray takes; no tensor goes through it
_LONGEST_TEMP = 16  # Ray's socket files lie deep in its folder, and their paths have a limit of 103 bytes


class LocalCluster:
    def __init__(self) -> None:
        parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP else "/tmp"
        self.folder = tempfile.mkdtemp(prefix="vlm-ray-", dir=parent)

    def start(self, cpus: int, **options: Any) -> None:
        """Start the cluster and connect to it; `options` go to `ray.init`. Linux ends it with the calling thread."""
        os.environ["RAY_TMPDIR"] = self.folder
        # Ray has no setting that leaves out these two. The API server queries the clouds' metadata services even with
        # the dashboard and usage reporting off, and the autoscaler's monitor takes a fixed port that the user's own
        # cluster may need. If Ray renames either method, the patch raises before anything starts.
        with mock.patch.multiple("ray._private.node.Node", start_api_server=mock.DEFAULT, start_monitor=mock.DEFAULT):
            ray.init(
                "local",
                num_cpus=cpus,
                resources={"TPU": 0},  # Ray asks Google's metadata service about any TPU that it detects
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.ERROR,
                **options,
            )

    def stop(self) -> None:
        """Kill all that this process has started. Any thread may call this, even during `start`."""
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
        shutil.rmtree(self.folder, ignore_errors=True)
