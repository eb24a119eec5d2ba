"""The cores and memory that this process may use, within its container's limits."""

import math
import os
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def usable_cores(cgroups: Path = _CGROUPS) -> int:
    """The affinity mask, or the container's CPU quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [_numbers(folder / "cpu.max") for folder in _own_cgroups(cgroups)]
    quotas.append(_numbers(cgroups / "cpu/cpu.cfs_quota_us") + _numbers(cgroups / "cpu/cpu.cfs_period_us"))
    # Rounded down: threads that outrun the quota are all stopped together.
    return max(1, min([cores, *(quota[0] // quota[1] for quota in quotas if len(quota) == 2)]))


def available_memory() -> float:
    """The bytes that the system has available, or that the container's limit leaves if that is less."""
    available: float = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
    if (kibibytes := _field(Path("/proc/meminfo"), "MemAvailable:")) is not None:
        available = kibibytes * 1024
    places = [(folder, "memory.max", "anon") for folder in _own_cgroups(_CGROUPS)]
    for folder, limit_file, used_field in [*places, (_CGROUPS / "memory", "memory.limit_in_bytes", "total_rss")]:
        limit = min(_numbers(folder / limit_file), default=math.inf)
        available = min(available, limit - (_field(folder / "memory.stat", used_field) or 0))
    return available


def image_allowance(available_bytes: float) -> int:
    """What a GPU's host gives each store of resized images. A power of two, so that it seldom differs between runs."""
    return min(2**32, 1 << int(math.log2(max(1, available_bytes / 16))))


def _own_cgroups(root: Path) -> list[Path]:
    """This process's version 2 group and those above it, any of which may set a limit."""
    paths = [Path(line[3:].lstrip("/")) for line in _text(Path("/proc/self/cgroup")).splitlines() if line[:3] == "0::"]
    return [root, *(root / part for path in paths for part in (path, *path.parents))]


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in _text(path).split() if word.isdigit()]


def _field(path: Path, name: str) -> int | None:
    return next((int(line.split()[1]) for line in _text(path).splitlines() if line.split()[:1] == [name]), None)
