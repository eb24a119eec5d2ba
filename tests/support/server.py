"""A real `vlm serve` process for tests."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import openai

VLM = [sys.executable, "-m", "vlm.cli"]


@dataclass(frozen=True)
class RunningServer:
    url: str
    process: subprocess.Popen
    log_file: Path

    def client(self) -> openai.OpenAI:
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=180)

    def log(self) -> str:
        return _without_imports(self.log_file.read_text())

    def imported_packages(self) -> set[str]:
        """What the server and its descendants have imported so far. Needs `trace_imports`."""
        return set(re.findall(r"^import time:.*\| +(\w+)", self.log_file.read_text(), re.MULTILINE))


@contextmanager
def running_server(model: str | Path, *flags: str, trace_imports: bool = False) -> Iterator[RunningServer]:
    """Serves on a free loopback port."""
    with starting_server(model, *flags, trace_imports=trace_imports) as (process, log_file):
        yield RunningServer(announced_url(process, log_file), process, log_file)


@contextmanager
def starting_server(
    model: str | Path, *flags: str, trace_imports: bool = False
) -> Iterator[tuple[subprocess.Popen, Path]]:
    """The process and its log, which is printed at the end, for pytest to show on failure."""
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        log_file = Path(log.name)
        command = [*VLM, "serve", str(model), "--port", "0", *flags]
        environment = os.environ | ({"PYTHONPROFILEIMPORTTIME": "1"} if trace_imports else {})
        # A session of its own lets a test signal the whole process group, as a terminal does.
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, start_new_session=True
        )
        try:
            yield process, log_file
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()
                if "PYTEST_CURRENT_TEST" in os.environ:  # a benchmark's log has a line for each of its requests
                    print(_without_imports(log_file.read_text()))


def announced_url(process: subprocess.Popen, log_file: Path, words: str = "Serving on") -> str:
    deadline = time.monotonic() + 300
    while process.poll() is None and time.monotonic() < deadline:
        if match := re.search(words + r' ([^\s"]+)[\n"]', log_file.read_text()):
            return match[1]
        time.sleep(0.05)
    raise RuntimeError(f"vlm serve did not start:\n{_without_imports(log_file.read_text())}")


def _without_imports(log: str) -> str:
    return re.sub(r"import time:.*\n", "", log)
