"""Keeps a backend full of rows, within limits of count and bytes."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from vlm.batch.rows import Backend, Body, Outcome, Row, digest_of
from vlm.errors import RequestError

MAX_BYTES_IN_FLIGHT = 2**29
_READ_ROWS, _READ_BYTES = 32, 2**24  # for each trip to the reading thread
_SYNC_SECONDS = 1.0


class Loaded(NamedTuple):
    row: Row
    request: Body | Outcome
    size: int


def load(row: Row, seed: int) -> Loaded:
    try:
        body = row.body()
    except RequestError as error:
        return Loaded(row, Outcome.failure(str(error), param=error.param), row.size)
    if body.get("seed") is None:
        # From the id, so that a reply depends neither on the row's place nor on where a run stopped.
        body = body | {"seed": int(digest_of(seed, row.id)[:13], 16)}
    return Loaded(row, body, max(row.size, _size_of(body)))


async def pump(
    rows: Iterator[Loaded], backend: Backend, record: Callable[[Row, Outcome], None], sync: Callable[[], None]
) -> None:
    sizes: dict[asyncio.Task[None], int] = {}
    held = 0
    room = asyncio.Event()

    async def answer(row: Row, request: Body | Outcome) -> None:
        record(row, request if isinstance(request, Outcome) else await backend.answer(request, row.endpoint))

    def release(task: asyncio.Task[None]) -> None:
        nonlocal held
        held -= sizes.pop(task)
        room.set()

    def has_room() -> bool:
        return len(sizes) < backend.concurrency and held < MAX_BYTES_IN_FLIGHT

    async def wait_until(condition: Callable[[], bool]) -> None:
        while not condition():
            room.clear()
            await room.wait()

    async def keep_syncing() -> None:
        while True:
            await asyncio.sleep(_SYNC_SECONDS)
            await asyncio.to_thread(sync)

    async with backend.session():
        try:
            async with asyncio.TaskGroup() as tasks:
                syncing = tasks.create_task(keep_syncing())
                while some := await asyncio.to_thread(_read_some, rows):
                    for row, request, size in some:
                        await wait_until(has_room)
                        task = tasks.create_task(answer(row, request))
                        sizes[task] = size
                        held += size
                        task.add_done_callback(release)
                await wait_until(lambda: not sizes)
                syncing.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


def run_apart(work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """On a loop of its own, since the caller's thread may be running one. An interrupt cancels the work."""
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


def _read_some(rows: Iterator[Loaded]) -> list[Loaded]:
    some, size = [], 0
    for loaded in rows:
        some.append(loaded)
        size += loaded.size
        if len(some) >= _READ_ROWS or size >= _READ_BYTES:
            break
    return some


def _size_of(body: Body) -> int:
    size = 0
    values: list[object] = [body]
    while values:
        value = values.pop()
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, str | bytes):
            size += len(value)
        elif isinstance(value, Path):
            with suppress(OSError, ValueError):  # the backend will name the cause
                size += value.stat().st_size
    return size
