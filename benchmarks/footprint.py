"""A server's time to be ready, and its peak memory under the `vlm bench` workloads. Linux only.

    python benchmarks/footprint.py MODEL [serve flags]
    python benchmarks/footprint.py --url http://127.0.0.1:8080 --command 'llama-server --port 8080 ...'
    python benchmarks/footprint.py --url http://127.0.0.1:8080 --pid PID

Every server is measured in the same way. It is ready when GET /health answers 200. Its starts take turns with
`python -c "import torch"`, after one start that warms the page cache and measures the memory. With --pid, only memory
is measured. The memory of a server and all its descendants is given twice:

- The sum of each process's peak RSS is an upper bound: it counts a shared page once for each process.
- The peak of the summed PSS counts such a page once. It is sampled, so it can miss a spike. PSS also divides pages
  with other programs, so run nothing else that loads the same libraries or weights.
"""

import argparse
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from http.client import HTTPException
from pathlib import Path
from statistics import median
from urllib.request import urlopen

VLM = [sys.executable, "-m", "vlm.cli"]
SAMPLE_SECONDS = 0.05


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    other = parser.add_mutually_exclusive_group()
    other.add_argument("--command", type=shlex.split, help="the command line of another server")
    other.add_argument("--pid", type=int, help="a server that is already running")
    parser.add_argument("--url", help="where that server listens, without /v1")
    parser.add_argument("--starts", type=int, default=5, help="timed starts (default: 5)")
    args, serve_arguments = parser.parse_known_args()
    is_other = bool(args.command or args.pid)
    if is_other != bool(args.url) or is_other == bool(serve_arguments):
        parser.error("give MODEL, or --url with --command or --pid")
    command, url = vlm_serve(*serve_arguments) if serve_arguments else (args.command, args.url.rstrip("/"))

    measure_memory(command, url, args.pid)
    if command and args.starts > 0:
        measure_starts(command, url, args.starts)


def measure_memory(command: list[str] | None, url: str, pid: int | None) -> None:
    with started(command) if command else nullcontext() as server, MemorySampler(pid or server.pid) as memory:
        if server:
            wait_ready(server, url)
        memory.report("once ready")
        subprocess.run([*VLM, "bench", url, "--repeat", "1"], check=True)
        memory.report("under the workloads")


def measure_starts(command: list[str], url: str, starts: int) -> None:
    imports, readies = [], []
    for _ in range(starts):
        begin = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import torch"], check=True)
        imports.append(time.perf_counter() - begin)
        begin = time.perf_counter()
        with started(command) as server:
            wait_ready(server, url)
            readies.append(time.perf_counter() - begin)
    for name, seconds in (("Ready", readies), ('python -c "import torch"', imports)):
        print(f"{name}: {median(seconds):.2f} s, the median of {starts} ({min(seconds):.2f} to {max(seconds):.2f})")
    print(f"Difference: {median(readies) - median(imports):+.2f} s")


class MemorySampler:
    """Follows the memory of a process and its descendants, on a thread."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._pss_peak = 0.0
        self._lock = threading.Lock()
        self._stopped = threading.Event()

    def __enter__(self) -> "MemorySampler":
        threading.Thread(target=self._run).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()

    def report(self, when: str) -> None:
        self._sample()
        print_peaks(self._pid, when)
        print(f"  Peak of summed PSS: {self._pss_peak:.0f} MB", flush=True)

    def _run(self) -> None:
        while not self._stopped.wait(SAMPLE_SECONDS):
            self._sample()

    def _sample(self) -> None:
        pss = summed_pss_megabytes(self._pid)
        with self._lock:
            self._pss_peak = max(self._pss_peak, pss)


def print_peaks(pid: int, when: str) -> None:
    peaks = [peak_megabytes(member) for member in family(pid)]
    print(f"Memory {when}:")
    print(f"  Sum of peak RSS: {' + '.join(f'{peak:.0f}' for peak in peaks)} = {sum(peaks):.0f} MB")
    print(f"  Summed PSS now: {summed_pss_megabytes(pid):.0f} MB")


@contextmanager
def serving(*arguments: str) -> Iterator[tuple[int, str]]:
    """The process id and URL of a `vlm serve` that is ready."""
    command, url = vlm_serve(*arguments)
    with started(command) as server:
        wait_ready(server, url)
        yield server.pid, url


def vlm_serve(*arguments: str) -> tuple[list[str], str]:
    """The command line and URL of a `vlm serve` on a free port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return [*VLM, "serve", *arguments, "--port", str(port)], f"http://127.0.0.1:{port}"


@contextmanager
def started(command: list[str]) -> Iterator[subprocess.Popen]:
    """Its log is shown only if it exits by itself."""
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            yield server
        finally:
            if server.poll() is not None:
                log.seek(0)
                print(log.read().decode(errors="replace"), file=sys.stderr)
            server.terminate()


def wait_ready(server: subprocess.Popen, url: str) -> None:
    while server.poll() is None:
        with suppress(OSError, HTTPException), urlopen(f"{url}/health"):
            return
        time.sleep(0.02)
    sys.exit(f"the server exited with status {server.returncode}")


def family(pid: int) -> list[int]:
    """A process and all its descendants."""
    children = []
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                children += (thread / "children").read_text().split()
    return [pid, *(member for child in children for member in family(int(child)))]


def peak_megabytes(pid: int) -> float:
    return field(Path(f"/proc/{pid}/status"), "VmHWM") * 1024 / 1e6


def summed_pss_megabytes(pid: int) -> float:
    return sum(field(Path(f"/proc/{member}/smaps_rollup"), "Pss") for member in family(pid)) * 1024 / 1e6


def field(file: Path, name: str) -> int:
    """A number in a file of /proc, or 0 if the process has exited."""
    with suppress(OSError):
        if match := re.search(rf"^{name}:\s+(\d+)", file.read_text(), re.MULTILINE):
            return int(match[1])
    return 0


if __name__ == "__main__":
    main()
