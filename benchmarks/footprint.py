"""Start `vlm serve`, run `vlm bench` against it, and report the time to be ready and the peak memory. Linux only.

python benchmarks/footprint.py MODEL [serve flags]
"""

import re
import subprocess
import sys
import time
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


def print_peaks(pid: int, when: str) -> None:
    """Each process's own peak. The sum counts shared libraries once for each, so it is an upper bound."""
    peaks = [field(Path(f"/proc/{member}/status"), "VmHWM") * 1024 / 1e6 for member in family(pid)]
    print(f"Peak resident memory {when}: {' + '.join(f'{peak:.0f}' for peak in peaks)} = {sum(peaks):.0f} MB")
    now = sum(field(Path(f"/proc/{member}/smaps_rollup"), "Pss") for member in family(pid)) * 1024 / 1e6
    print(f"Resident now, with shared pages counted once: {now:.0f} MB")


def main() -> None:
    start = time.perf_counter()
    with subprocess.Popen([*VLM, "serve", *sys.argv[1:], "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(match[1] for line in server.stderr if (match := re.search(r"Serving on (\S+)", line)))
            httpx.get(f"{url}/health").raise_for_status()
            print(f"Ready in {time.perf_counter() - start:.1f} s")
            print_peaks(server.pid, "once loaded")
            subprocess.run([*VLM, "bench", url, "--repeat", "1"], check=True)
            print_peaks(server.pid, "after the workloads")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
