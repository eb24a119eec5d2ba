"""What one client's worst requests cost another. Linux only. Exits 1 unless all is well.

    python -m benchmarks.isolation [--rows NAME...] [--model MODEL]

Each row runs beside a polite client that streams one long reply, and a probe that polls /health. The servers are
started here, on loopback, and killed if their processes' summed RSS passes the cap. The main server has MODEL. Rows
that would take it minutes use tiny random-weight checkpoints, and the table says which.

- Step: the polite client's longest gap just before the row, alone or beside an ordinary request of the row's kind; or
  the mean pass of the vision encoder during the row, if that is longer.
- A row fails if its outcome is wrong, the longest gap passes a step by over 0.25 s, /health takes over 0.25 s, or over
  200 MB more stays resident. That allows for the KV blocks and caches that a row fills.
"""

import argparse
import json
import os
import re
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPException
from itertools import groupby
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.footprint import family, field, serving
from benchmarks.isolation_rows import OPEN_REQUESTS, ROWS, Row, Target, chat

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SLACK_SECONDS = 0.25
SLACK_MB = 200
COLUMNS = ["Input", "Server", "Outcome", "Longest gap, s", "Step, s", "`/health`, s", "MB before", "Peak", "After"]


def server_arguments(name: str, model: str, folder: Path) -> list[str]:
    if name == "main":
        return [model, *f"--max-image-edge 512 --max-num-seqs 8 --max-queued-requests {OPEN_REQUESTS - 8}".split()]
    from tests.support.checkpoints import save_idefics3
    from tests.support.qwen import save_qwen3_vl

    # One KV head, so that the blocks that a row touches do not hide a leak; and a context that outlasts any row.
    decoder = {"max_position_embeddings": 65536}
    if name == "tiny Qwen3-VL":
        save_qwen3_vl(folder, tower_width=32, tower_heads=1)
        images = folder / "preprocessor_config.json"
        published_size = {"shortest_edge": 256**2, "longest_edge": 4096**2}
        images.write_text(json.dumps(json.loads(images.read_text()) | {"size": published_size}))
        decoder |= {"num_attention_heads": 1, "num_key_value_heads": 1}
        flags = "--load-format dummy --rank-timeout 5"
    else:
        save_idefics3(folder, query_heads=3, kv_heads=1)
        flags = "--max-num-seqs 1" if name == "tiny, one row" else "--allowed-media-domains 127.0.0.1"
    return [str(folder), "--hf-overrides", json.dumps(decoder), *flags.split()]


def resident_mb(pid: int) -> float:
    """RSS, since reading PSS would itself stall the server."""
    return sum(field(Path(f"/proc/{member}/status"), "VmRSS") for member in family(pid)) * 1024 / 1e6


class Watch:
    """The polite client, the probe and the cap on memory, each on a thread."""

    def __init__(self, target: Target, cap_mb: float, deadline: float, priority: int) -> None:
        self._target, self._cap_mb, self._deadline = target, cap_mb, deadline
        # A token that is whole text, so that every step gives a chunk.
        with closing(target.open(b'{"prompt": "a"}', "/tokenize")) as connection:
            letter = json.load(connection.getresponse())["tokens"][-1]
        self._body = chat(stream=True, max_tokens=None, ignore_eos=True, logit_bias={letter: 100}, priority=priority)
        self._stopped = threading.Event()
        self._last_token: float | None = None
        self.problems: set[str] = set()
        self.reset()

    def reset(self) -> None:
        self._gap = self.health = self.peak_mb = 0.0

    @property
    def gap(self) -> float:
        """The longest so far, with the one that is still open."""
        return max(self._gap, time.monotonic() - (self._last_token or time.monotonic()))

    @contextmanager
    def running(self) -> Iterator[None]:
        jobs = {self._stream: 0.01, self._probe: 0.05, self._sample: 0.02}
        for job in jobs.items():
            threading.Thread(target=self._repeat, args=job, daemon=True).start()
        try:
            while not (self._last_token or self.problems):
                time.sleep(0.01)
            yield
        finally:
            self._stopped.set()

    def _repeat(self, job: Callable[[], None], pause: float) -> None:
        while not self._stopped.wait(pause):
            try:
                job()
            except (OSError, HTTPException):
                self.problems.add("the server did not answer")

    def _stream(self) -> None:
        with closing(self._target.open(self._body)) as connection, connection.getresponse() as reply:
            if reply.status != 200:
                self.problems.add(f"the polite client got a {reply.status}")
            for line in reply:
                if self._stopped.is_set():
                    return
                if line.startswith(b'data: {"error"'):
                    self.problems.add("the polite stream failed")
                elif line.startswith(b"data: {"):
                    self._gap, self._last_token = self.gap, time.monotonic()

    def _probe(self) -> None:
        began = time.monotonic()
        self._target.get("/health")
        self.health = max(self.health, time.monotonic() - began)

    def _sample(self) -> None:
        self.peak_mb = max(self.peak_mb, resident_mb(self._target.pid))
        if self.peak_mb > self._cap_mb or time.monotonic() > self._deadline:
            self.problems.add("killed at the cap on memory" if self.peak_mb > self._cap_mb else "out of time")
            self._stopped.set()
            for member in family(self._target.pid):
                with suppress(ProcessLookupError):
                    os.kill(member, signal.SIGKILL)


def encoder_totals(target: Target) -> list[float]:
    """The seconds and the count of the encoder's passes."""
    metrics = target.get("/metrics")
    found = (
        re.findall(rf"^vllm:image_encode_time_seconds_{part}.* (\S+)$", metrics, re.M) for part in ("sum", "count")
    )
    return [sum(map(float, values)) for values in found]


def measure(row: Row, target: Target, watch: Watch) -> list[str]:
    """The row's cells. Its faults are added to the watch's problems."""
    send, ordinary = row.prepare(target), row.ordinary and row.ordinary()
    with watch.running():
        time.sleep(0.5)
        if ordinary:
            target.post(ordinary)
        time.sleep(0.1)
        step, before, encoded = watch.gap, resident_mb(target.pid), encoder_totals(target)
        watch.reset()
        try:
            outcome, is_right = send()
            time.sleep(0.5)  # cleaning up may stall the server too
            seconds, passes = (now - then for now, then in zip(encoder_totals(target), encoded, strict=True))
            step = max(step, seconds / max(passes, 1))
        except (OSError, HTTPException) as error:
            outcome, is_right = type(error).__name__, False
        settled_by = time.monotonic() + 5
        while (after := resident_mb(target.pid)) > before + SLACK_MB / 4 and time.monotonic() < settled_by:
            time.sleep(0.1)
        gap, health, peak = watch.gap, watch.health, max(watch.peak_mb, after)
    faults = {
        "wrong outcome": not is_right,
        "gap": gap > step + SLACK_SECONDS,
        "slow /health": health > SLACK_SECONDS,
        "memory stays": after > before + SLACK_MB,
    }
    watch.problems |= {name for name, failed in faults.items() if failed}
    times, sizes = (f"{each:.2f}" for each in (gap, step, health)), (f"{each:.0f}" for each in (before, peak, after))
    return [row.title, row.server, outcome, *times, *sizes]


def run_rows(rows: list[Row], arguments: list[str], cap_mb: float, deadline: float) -> Iterator[bool]:
    """Prints each row, and yields whether it passed. A failed row's server is replaced, so that it spoils no other."""
    while rows and time.monotonic() < deadline:
        with serving(*arguments) as (pid, url):
            target, problems = Target(urlsplit(url).port, pid), ""
            while rows and not problems:
                row = rows.pop(0)
                watch = Watch(target, cap_mb, deadline, priority=100 if row is ROWS["priority"] else 0)
                cells = measure(row, target, watch)
                problems = "; ".join(sorted(watch.problems))
                print("|", " | ".join([*cells, problems or "ok"]), "|", flush=True)
                yield not problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help=f"the main server's (default: {MODEL})")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="NAME", help=", ".join(ROWS))
    parser.add_argument("--cap-gb", type=float, default=6, help="the cap on a server's memory (default: 6)")
    parser.add_argument("--seconds", type=float, default=600, help="when to give up (default: 600)")
    options = parser.parse_args()
    began, passed = time.monotonic(), 0
    deadline, chosen = began + options.seconds, [row for name, row in ROWS.items() if name in options.rows]
    print(
        f"The main server has {options.model}.\n\n| {' | '.join(COLUMNS)} | Verdict |\n|{'---|' * (len(COLUMNS) + 1)}"
    )
    for server, rows in groupby(chosen, lambda row: row.server):
        with tempfile.TemporaryDirectory() as folder:
            arguments = server_arguments(server, options.model, Path(folder))
            passed += sum(run_rows(list(rows), arguments, options.cap_gb * 1000, deadline))
    print(f"\n{passed} of {len(chosen)} rows passed, in {time.monotonic() - began:.0f} s.")
    sys.exit(0 if passed == len(chosen) else 1)


if __name__ == "__main__":
    main()
