"""Runs a source's rows through a backend, so that nothing finished is lost or done twice."""

import json
import logging
import sqlite3
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

from vlm.batch.index import Index
from vlm.batch.output import checked_output
from vlm.batch.progress import progress_of
from vlm.batch.pump import load, pump, run_apart
from vlm.batch.resume import JobState
from vlm.batch.rows import Backend, Outcome, Row, Source
from vlm.batch.store import Journal, journal_path
from vlm.batch.summary import BatchSummary
from vlm.errors import EngineError, VLMError


class _Plan(NamedTuple):
    total: int
    pending: int
    needs_backend: bool


def run_job(
    source: Source,
    backend: Backend,
    *,
    seed: int = 0,
    retry_failed: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    derived: Sequence[Path] = (),
) -> BatchSummary:
    """Answer the rows that have no result yet, then have the source write its output. Blocks, in any thread.

    The in-process backend is `vlm.batch.local.LocalBackend(model, **engine_options)`. `derived` are files
    that the caller makes from the output, and are discarded with it.
    """
    with _naming_disk_faults():
        output = checked_output(source)
        with Journal(journal_path(output)) as journal, closing(Index(journal)) as index:
            settings = {"backend": dict(backend.identity()), "source": dict(source.settings), "seed": seed}
            state = JobState(source, output, journal, index, derived)
            # As they will read back, with lists for tuples.
            (state.start_again if overwrite else state.resume)(json.loads(json.dumps(settings, default=str)))
            plan = _plan(state, source.count(), retry_failed, progress)
            if progress and 0 < plan.pending < plan.total:
                logging.getLogger("vlm").info("%d of %d rows are left to do", plan.pending, plan.total)
            work, seconds = _answer(state, journal, backend, plan, seed, retry_failed, progress)
            counts = state.finish()
    return BatchSummary(
        output=source.output,
        total=counts["total"],
        failed=counts["failed"],
        cut_off=counts["cut_off"],
        answered=work["rows"],
        prompt_tokens=work["prompt_tokens"],
        completion_tokens=work["completion_tokens"],
        seconds=seconds,
        removed=counts["removed"],
    )


def _plan(state: JobState, expected: int | None, retry_failed: bool, progress: bool) -> _Plan:
    """One pass before the model loads, which also finds an input that cannot be read to its end."""
    total, pending, needs_backend = 0, 0, False
    with progress_of("Reading", 0, expected, progress) as tick:
        for row, to_do in state.rows(retry_failed):
            total, pending = total + 1, pending + to_do
            if to_do and not needs_backend:
                needs_backend = not isinstance(load(row, 0).request, Outcome)
            tick(False)
    state.check_same_input()
    return _Plan(total, pending, needs_backend)


def _answer(
    state: JobState, journal: Journal, backend: Backend, plan: _Plan, seed: int, retry_failed: bool, progress: bool
) -> tuple[Counter[str], float]:
    """The rows and tokens of this run, and the seconds that they took."""
    work: Counter[str] = Counter()
    if not plan.pending:
        return work, 0.0
    rows = (load(row, seed) for row, to_do in state.rows(retry_failed) if to_do)
    loaded = backend if plan.needs_backend and isinstance(backend, AbstractContextManager) else nullcontext()
    with loaded, progress_of("Answering", plan.total - plan.pending, plan.total, progress) as tick:

        def record(row: Row, outcome: Outcome) -> None:
            state.record(row, outcome)
            usage = outcome.body.get("usage") or {}
            work.update({name: usage.get(name) or 0 for name in ("prompt_tokens", "completion_tokens")}, rows=1)
            tick(not outcome.ok)

        start = time.perf_counter()
        try:
            if plan.needs_backend:
                run_apart(lambda: pump(rows, backend, record, journal.sync))
            else:
                for row, request, _ in rows:
                    if isinstance(request, Outcome):
                        record(row, request)
        except EngineError as error:
            raise EngineError(f"{error}; finished rows are kept, so run the job again to go on") from None
        finally:
            journal.sync()
        return work, time.perf_counter() - start


@contextmanager
def _naming_disk_faults() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VLMError(
            f"the job stopped: {error}; finished rows are kept, so put that right and run it again"
        ) from error
    except sqlite3.OperationalError as error:
        raise VLMError(f"the job's temporary index failed: {error}; set TMPDIR to a folder with room") from error
