"""Runs one of the server's two processes for host_ceiling.py: `host_probe.py FOLDER MODULE ARGUMENTS...`.

It replaces the executor's steps, and reports processor time on a socket in FOLDER. It also fits version 0.1.0.
"""

import json
import os
import random
import runpy
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from msgspec.structs import replace

totals: Counter[str] = Counter()
calls: list[tuple[str, float]] = []  # any thread may append
pace = SimpleNamespace(step_seconds=0.0, busy_until=0.0)


def time_calls(stage: str, owner: Any, name: str) -> None:
    original = getattr(owner, name)

    def timed(*arguments: Any, **options: Any) -> Any:
        began = time.thread_time()
        try:
            return original(*arguments, **options)
        finally:
            calls.append((stage, time.thread_time() - began))

    setattr(owner, name, timed)


def probe_http(folder: str) -> None:
    from PIL import ImageFile

    time_calls("JPEG decoding", ImageFile.ImageFile, "load")
    geometry = import_module("vlm.media.geometry" if is_current() else "vlm.vision.mistral_geometry")
    time_calls("Resizing and hashing", geometry.MistralPatchRows, "cut")
    start = subprocess.Popen.__init__

    def start_probed(process: Any, command: Any, *arguments: Any, **options: Any) -> None:
        if command[1:3] == ["-P", "-m"] and command[3].startswith("vlm.engine."):
            command = [*command[:2], __file__, folder, *command[3:]]
        start(process, command, *arguments, **options)

    subprocess.Popen.__init__ = start_probed


def probe_engine() -> None:
    current = is_current()
    module = import_module("vlm.engine.executor.executor" if current else "vlm.engine.executor")
    executor, load = module.LocalExecutor, module.LocalExecutor.load
    # Random words, from which speculation can guess nothing.
    words = [[word] if current else word for word in random.Random(0).choices(range(2000, 130_000), k=2**16)]

    def load_as_gpu(self: Any, *arguments: Any) -> Any:
        ranks = [replace(rank, device_type="cuda") for rank in load(self, *arguments)]
        self.max_in_flight = self.depth = 2
        return ranks

    def execute(self: Any, plan: Any) -> None:
        self.rows = len(plan.sampling_rows)
        totals["steps"] += 1
        totals["rows"] += len(plan.counts)
        pace.busy_until = max(pace.busy_until, time.monotonic()) + pace.step_seconds

    def sample(self: Any, command: Any) -> Any:
        first, ends = totals["rows"] % 2**15, pace.busy_until
        tokens = module.StepResult(words[first : first + self.rows])

        def result() -> Any:
            if (left := ends - time.monotonic()) > 0:
                time.sleep(left)
            return tokens

        return SimpleNamespace(result=result)

    executor.load, executor.execute, executor.sample = load_as_gpu, execute, sample


def is_current() -> bool:
    return find_spec("vlm.media") is not None


def report(listener: socket.socket, main_stage: str, other_stage: str) -> None:
    while True:
        with listener.accept()[0] as asker:
            pace.step_seconds = float(asker.makefile().readline())
            loop = next((t for t in threading.enumerate() if t.name.startswith("vlm-http")), threading.main_thread())
            spent = Counter({main_stage: time.clock_gettime(time.pthread_getcpuclockid(loop.ident))})
            for stage, seconds in calls:
                spent[stage] += seconds
            spent[other_stage] = time.process_time() - spent.total()
            asker.sendall(json.dumps({**spent, **totals}).encode())


if __name__ == "__main__":
    # An editable install would win over --source. This checkout needs it, to find its native libraries.
    if not Path(__file__).parents[1].samefile(os.environ["PYTHONPATH"].split(os.pathsep)[0]):
        sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in type(finder).__module__]
    _, folder, module, *arguments = sys.argv
    if module == "vlm.cli":
        probe_http(folder)
        name, *stages = "http", "HTTP loop", "Other threads"
    else:
        probe_engine()
        name, *stages = "engine", "Step loop", "Engine's other threads"
    listener = socket.create_server(f"{folder}/{name}", family=socket.AF_UNIX)
    threading.Thread(target=report, args=(listener, *stages), daemon=True).start()
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__")
