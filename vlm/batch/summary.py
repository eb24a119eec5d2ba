"""What a job reports: its progress while it runs, and a summary at the end."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_BAR_SECONDS, _LOG_SECONDS = 0.25, 30.0


@dataclass(frozen=True, kw_only=True)
class BatchSummary:
    output: Path
    total: int
    """The rows of the output. `failed` and `cut_off` count among all of these, whichever run answered them."""
    failed: int
    cut_off: int
    answered: int
    """The rows that this run did. The tokens and seconds are theirs, and leave out loading the model."""
    prompt_tokens: int
    completion_tokens: int
    seconds: float
    removed: int
    """Rows that have left the input, whose results stay in the journal."""
    skipped: int = 0
    """The files of an input folder that have no row."""


@contextmanager
def show_progress(label: str, done: int, total: int | None, shown: bool) -> Iterator[Callable[[bool], None]]:
    """Show rate and time left: a bar on a terminal or in a notebook, or else an occasional line in the log.

    Yields a function to call for each row, with whether the row failed.
    """
    if not shown:
        yield lambda _: None
        return
    console = Console(stderr=True)
    live = console.is_terminal or console.is_jupyter
    columns = (TextColumn(label), BarColumn(), TextColumn("{task.description}"))
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=2, redirect_stdout=False)
    task = bar.add_task(f"{done:,} rows", total=total, completed=done)
    start = reported = time.monotonic()
    count = failures = 0

    def tick(failed: bool) -> None:
        nonlocal count, failures, reported
        count, failures, now = count + 1, failures + failed, time.monotonic()
        if now - reported >= (_BAR_SECONDS if live else _LOG_SECONDS):
            reported = now
            text = _status(done + count, total, count / (now - start), failures)
            if live:
                bar.update(task, completed=done + count, description=text)
            else:
                logging.getLogger("vlm").info("%s: %s", label, text)

    if live:
        with bar:
            yield tick
    else:
        yield tick


def _status(done: int, total: int | None, rate: float, failures: int) -> str:
    parts = [f"{done:,} rows" if total is None else f"{done:,}/{total:,} rows", f"{rate:,.2f} rows/s"]
    if total is not None:
        parts.append(f"{timedelta(seconds=round(max(0, total - done) / rate))} left")
    if failures:
        parts.append(f"{failures:,} failed")
    return ", ".join(parts)
