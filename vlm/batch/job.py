"""Runs a source's rows through a backend, so that nothing finished is lost or done twice."""

import asyncio
import json
import logging
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

from vlm.batch.resume import JobState
from vlm.batch.rows import Backend, Body, Outcome, Row, Source, VersionedBackend, digest_of
from vlm.batch.store import Index, Journal, checked_output, journal_path
from vlm.batch.summary import BatchSummary, show_progress
from vlm.errors import EngineError, RequestError, VLMError

MAX_BYTES_IN_FLIGHT = 2**29
_CHUNK_ROWS, _CHUNK_BYTES = 32, 2**24  # read at once, since each hop to a thread has a cost
_SYNC_SECONDS = 1.0
_PAGE_BYTES = 2**22
# Each with its name in the Responses API.
_TOKEN_COUNTS = {"prompt_tokens": "input_tokens", "completion_tokens": "output_tokens"}


class _Plan(NamedTuple):
    total: int
    pending: int
    needs_backend: bool


class _Prepared(NamedTuple):
    row: Row
    request: Body | Outcome
    """The body to send, or the failure of a row that cannot be sent."""
    size: int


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
    with _explain_disk_errors():
        output = checked_output(source)
        with Journal(journal_path(output)) as journal, closing(Index(journal)) as index:
            settings = {"backend": dict(backend.identity()), "source": dict(source.settings), "seed": seed}
            state = JobState(source, output, journal, index, derived)
            settings = json.loads(json.dumps(settings, default=str))  # to compare equal with those in the journal
            if overwrite:
                state.start_over(settings)
            else:
                state.resume(settings)
            if state.is_version_1 and isinstance(backend, VersionedBackend):
                backend.use_version_1_replies()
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
        skipped=source.skipped,
    )


def _plan(state: JobState, expected: int | None, retry_failed: bool, progress: bool) -> _Plan:
    """Count the rows to do. Reading them all before the model loads also finds a broken input early."""
    total, pending, needs_backend = 0, 0, False
    with show_progress("Reading", 0, expected, progress) as tick:
        for row, to_do in state.rows(retry_failed):
            total, pending = total + 1, pending + to_do
            if to_do and not needs_backend:
                needs_backend = not isinstance(_prepare(row, 0).request, Outcome)
            tick(False)
    state.check_same_input()
    return _Plan(total, pending, needs_backend)


def _answer(
    state: JobState, journal: Journal, backend: Backend, plan: _Plan, seed: int, retry_failed: bool, progress: bool
) -> tuple[Counter[str], float]:
    """Answer the pending rows. Returns the counts of rows and tokens, and the seconds that they took."""
    work: Counter[str] = Counter()
    if not plan.pending:
        return work, 0.0
    rows = (_prepare(row, seed) for row, to_do in state.rows(retry_failed) if to_do)
    engine = backend if plan.needs_backend and isinstance(backend, AbstractContextManager) else nullcontext()
    with engine, show_progress("Answering", plan.total - plan.pending, plan.total, progress) as tick:

        def record(row: Row, outcome: Outcome) -> None:
            state.record(row, outcome.reworded(row.reword) if row.reword else outcome)
            usage = outcome.body.get("usage") or {}
            counts = {name: usage.get(name) or usage.get(other) or 0 for name, other in _TOKEN_COUNTS.items()}
            work.update(counts, rows=1)
            tick(not outcome.ok)

        start = time.perf_counter()
        try:
            if plan.needs_backend:
                _run_in_thread(lambda: _send_rows(rows, backend, record, journal.sync))
            else:
                for row, request, _ in rows:
                    if isinstance(request, Outcome):
                        record(row, request)
        except EngineError as error:
            raise EngineError(f"{error}; finished rows are kept, so run the job again to go on") from None
        finally:
            journal.sync()
        return work, time.perf_counter() - start


async def _send_rows(
    rows: Iterator[_Prepared], backend: Backend, record: Callable[[Row, Outcome], None], sync: Callable[[], None]
) -> None:
    """Keep the backend full, within its concurrency and `MAX_BYTES_IN_FLIGHT`, and record each outcome."""
    sizes: dict[asyncio.Task[None], int] = {}
    bytes_in_flight = 0
    row_finished = asyncio.Event()

    async def answer(row: Row, request: Body | Outcome) -> None:
        record(row, request if isinstance(request, Outcome) else await backend.answer(request, row.endpoint))

    def release(task: asyncio.Task[None]) -> None:
        nonlocal bytes_in_flight
        bytes_in_flight -= sizes.pop(task)
        row_finished.set()

    def has_room() -> bool:
        return len(sizes) < backend.concurrency and bytes_in_flight < MAX_BYTES_IN_FLIGHT

    async def wait_until(condition: Callable[[], bool]) -> None:
        while not condition():
            row_finished.clear()
            await row_finished.wait()

    async def keep_syncing() -> None:
        while True:
            await asyncio.sleep(_SYNC_SECONDS)
            await asyncio.to_thread(sync)

    async with backend.session():
        try:
            async with asyncio.TaskGroup() as tasks:
                syncing = tasks.create_task(keep_syncing())
                while chunk := await asyncio.to_thread(_next_chunk, rows):
                    for row, request, size in chunk:
                        await wait_until(has_room)
                        task = tasks.create_task(answer(row, request))
                        sizes[task] = size
                        bytes_in_flight += size
                        task.add_done_callback(release)
                await wait_until(lambda: not sizes)
                syncing.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


def _run_in_thread(work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Run a coroutine on an event loop of its own, since a notebook's thread already runs one. Ctrl-C cancels it."""
    started: Future[tuple[asyncio.AbstractEventLoop, asyncio.Task[None]]] = Future()
    ended: Future[None] = Future()

    async def main() -> None:
        task = asyncio.create_task(work())
        started.set_result((asyncio.get_running_loop(), task))
        await task

    def run() -> None:
        try:
            asyncio.run(main())
        except BaseException as error:
            ended.set_exception(error)
        else:
            ended.set_result(None)

    thread = threading.Thread(target=run, name="vlm-batch", daemon=True)
    thread.start()
    try:
        ended.result()
    finally:
        if not ended.done():
            loop, task = started.result()
            with suppress(RuntimeError):  # the loop has just closed
                loop.call_soon_threadsafe(task.cancel)
        thread.join()


def _prepare(row: Row, seed: int) -> _Prepared:
    """Build the row's request, with a seed if it has none."""
    try:
        body = row.body()
    except RequestError as error:
        return _Prepared(row, Outcome.failure(str(error), param=error.param), row.size)
    if body.get("seed") is None:
        # From the id, so that a reply depends neither on the row's place nor on where a run stopped.
        body = body | {"seed": int(digest_of(seed, row.id)[:13], 16)}
    return _Prepared(row, body, max(row.size, _size_of(body)))


def _next_chunk(rows: Iterator[_Prepared]) -> list[_Prepared]:
    chunk, size = [], 0
    for prepared in rows:
        chunk.append(prepared)
        size += prepared.size
        if len(chunk) >= _CHUNK_ROWS or size >= _CHUNK_BYTES:
            break
    return chunk


def _size_of(body: Body) -> int:
    """Roughly the bytes that a request takes in memory once its image files are read."""
    size = 0
    values: list[object] = [body]
    while values:
        value = values.pop()
        if isinstance(value, dict) and isinstance(value.get("url"), Path) and type(value.get("pages")) is int:
            size += _PAGE_BYTES  # the rest of its file is not read
        elif isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, str | bytes):
            size += len(value)
        elif isinstance(value, Path):
            with suppress(OSError, ValueError):  # the backend will name the cause
                size += value.stat().st_size
    return size


@contextmanager
def _explain_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VLMError(
            f"the job stopped: {error}; finished rows are kept, so put that right and run it again"
        ) from error
    except sqlite3.OperationalError as error:
        raise VLMError(f"the job's temporary index failed: {error}; set TMPDIR to a folder with room") from error
