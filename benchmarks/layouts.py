"""Two ranks with a core each, in every layout, against one rank on one core. Linux only.

    python benchmarks/layouts.py [--repeat 3]

All the servers stay up and take turns. Photos are 512x512, one tile each, and replies have 64 tokens.
"""

import argparse
import os
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from footprint import family, peak_megabytes, serving

from vlm.bench import WORKLOADS, Load, Pictures, Server, run_round
from vlm.cli.values import positive

# Greedy replies that ignore their end loop, which would flatter speculation.
MODEL = ["HuggingFaceTB/SmolVLM-256M-Instruct", "--max-image-edge", "512", "--no-speculation"]
LAYOUTS = {
    "One rank": [],
    "TP 2": ["-tp", "2"],
    "TP 2, tower copied": ["-tp", "2", "--mm-encoder-tp-mode", "data"],
    "PP 2": ["-pp", "2"],
    "DP 2": ["-dp", "2"],
}
TIMED = ("concurrent-images", "concurrent-text")


def rank_peaks(server: int) -> str:
    """A rank is a process of the engine's that has no children."""
    ours = [pid for pid in family(server) if b"vlm.engine.executor.child" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    return ", ".join(f"{peak_megabytes(pid):.0f}" for pid in ours if family(pid) == [pid])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeat", type=positive, default=3, help="rounds (default: 3)")
    repeat = parser.parse_args().repeat
    os.environ["OMP_NUM_THREADS"] = "1"
    load, servers, peaks, rates = Load(64, Pictures((512, 512))), {}, {}, defaultdict(list)
    with ExitStack() as stack:
        for name, flags in LAYOUTS.items():
            pid, url = stack.enter_context(serving(*MODEL, *flags))
            servers[name], peaks[name] = Server.connect(url), rank_peaks(pid)
            run_round(servers[name], WORKLOADS["concurrent-text"], Load(2))
        for workload in TIMED * repeat:
            for name, server in servers.items():
                rates[name, workload].append(run_round(server, WORKLOADS[workload], load).requests_per_s)

    print("| Layout | 8 photos, requests/s | 16 texts, requests/s | Each rank's peak while loading, MB |")
    print("|---|---|---|---|")
    for name in LAYOUTS:
        cells = []
        for workload in TIMED:
            values, base = rates[name, workload], median(rates["One rank", workload])
            cells.append(f"{median(values):.3g} ({min(values):.3g}-{max(values):.3g}), {median(values) / base:.2f}x")
        print(f"| {name} | {' | '.join(cells)} | {peaks[name]} |")


if __name__ == "__main__":
    main()
