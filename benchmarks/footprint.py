"""Start `vlm serve`, run `vlm bench` against it, and report the time to be ready and the peak memory. Linux only.

python benchmarks/footprint.py MODEL [serve flags]
"""

import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

VLM = [sys.executable, "-m", "vlm.cli"]


def family(pid: int) -> list[int]:
    """A process and all its descendants."""
    children = [
        int(status.parent.name) for status in Path("/proc").glob("[0-9]*/status") if field(status, "PPid") == pid
    ]
    return [pid, *(member for child in children for member in family(child))]


def field(status: Path, name: str) -> int:
    try:
        return int(re.search(rf"{name}:\s+(\d+)", status.read_text())[1])
    except OSError:
        return 0


def peak_megabytes(pid: int) -> float:
    return field(Path(f"/proc/{pid}/status"), "VmHWM") * 1024 / 1e6


def print_peaks(pid: int, when: str) -> None:
    """Each process's own peak. The sum counts shared libraries once for each, so it is an upper bound."""
    peaks = [peak_megabytes(member) for member in family(pid)]
    print(f"Peak resident memory {when}: {' + '.join(f'{peak:.0f}' for peak in peaks)} = {sum(peaks):.0f} MB")
    now = sum(field(Path(f"/proc/{member}/smaps_rollup"), "Pss") for member in family(pid)) * 1024 / 1e6
    print(f"Resident now, with shared pages counted once: {now:.0f} MB")


@contextmanager
def serving(*arguments: str) -> Iterator[tuple[int, str]]:
    """A ready server's process id and URL."""
    with subprocess.Popen([*VLM, "serve", *arguments, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(match[1] for line in server.stderr if (match := re.search(r"Serving on (\S+)", line)))
            httpx.get(f"{url}/health").raise_for_status()
            yield server.pid, url
        finally:
            server.terminate()


def main() -> None:
    start = time.perf_counter()
    with serving(*sys.argv[1:]) as (pid, url):
        print(f"Ready in {time.perf_counter() - start:.1f} s")
        print_peaks(pid, "once loaded")
        subprocess.run([*VLM, "bench", url, "--repeat", "1"], check=True)
        print_peaks(pid, "after the workloads")


if __name__ == "__main__":
    main()
