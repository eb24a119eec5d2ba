"""Turns the `http(s):` and `file:` URLs of one request into bytes, within limits of time and memory."""

import asyncio
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple, TypeGuard

from vlm.config import EngineConfig
from vlm.errors import RequestError
from vlm.media.fetch import Fetcher
from vlm.vision.files import MediaFolder
from vlm.vision.urls import file_url_path, web_url

FETCH_SECONDS = 30.0  # for all of a request's URLs together
MAX_REQUEST_BYTES = 256 * 2**20
MAX_HELD_BYTES = 2**30  # by all the requests that wait to be decoded
_AT_ONCE = 8  # for each request

_SCHEME = re.compile(r"\s*(?ai:(https?)|file):")


class Fetched(NamedTuple):
    content: bytes
    seconds: float


def needs_fetching(source: object) -> TypeGuard[str]:
    return isinstance(source, str) and _SCHEME.match(source) is not None


class Sources:
    """Safe to use from several threads."""

    def __init__(self, config: EngineConfig) -> None:
        self._fetcher = Fetcher(config.allowed_media_domains)
        folder = config.allowed_local_media_path
        self._folder = None if folder is None else MediaFolder(folder)
        self._held: dict[object, int] = {}  # by request
        self._lock = threading.Lock()

    @contextmanager
    def fetching(self, params: Mapping[str, str]) -> Iterator[Future[dict[str, Fetched]]]:
        """`params` has each URL's field. Leaving cancels what is left, and ends the request's claim on memory."""
        claim = object()
        with self._lock:
            self._held[claim] = 0
            loop = _loop(os.getpid())
        future = asyncio.run_coroutine_threadsafe(self._fetch_all(params, claim), loop)
        try:
            yield future
        finally:
            future.cancel()
            with self._lock:
                del self._held[claim]

    async def _fetch_all(self, params: Mapping[str, str], claim: object) -> dict[str, Fetched]:
        deadline = asyncio.get_running_loop().time() + FETCH_SECONDS
        waiting = iter(params.items())
        fetched: dict[str, Fetched] = {}

        async def work() -> None:
            for url, param in waiting:
                start = time.perf_counter()
                try:
                    async with asyncio.timeout_at(deadline):
                        fetched[url] = Fetched(await self._fetch(url, claim), time.perf_counter() - start)
                except TimeoutError:
                    raise RequestError(f"{param}: the image did not arrive within {FETCH_SECONDS:g} s", param) from None
                except RequestError as error:
                    raise RequestError(f"{param}: {error}", param) from None

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(_AT_ONCE, len(params))):
                    group.create_task(work())
        except ExceptionGroup as errors:
            fetched.clear()  # the traceback would keep them
            raise errors.exceptions[0] from None
        return fetched

    async def _fetch(self, url: str, claim: object) -> bytes:
        if (scheme := _SCHEME.match(url)) and scheme[1]:
            return await self._fetcher.fetch(web_url(url), lambda size: self._count(claim, size))
        if self._folder is None:
            raise RequestError("file URLs need the allowed_local_media_path option; or send a data URL")
        content = await asyncio.to_thread(self._folder.read, file_url_path(url))
        self._count(claim, len(content))
        return content

    def _count(self, claim: object, size: int) -> None:
        with self._lock:
            if claim not in self._held:  # its request has left, and the cancellation is on its way
                return
            self._held[claim] += size
            if self._held[claim] > MAX_REQUEST_BYTES:
                raise RequestError(f"the request's images are larger than {MAX_REQUEST_BYTES} bytes together")
            if sum(self._held.values()) > MAX_HELD_BYTES:
                raise RequestError("too many fetched images are waiting to be decoded; try again shortly")


@cache
def _loop(process_id: int) -> asyncio.AbstractEventLoop:
    """One for each process, so that a slow host holds neither a decoding thread nor the caller's event loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="vlm-fetch", daemon=True).start()
    return loop
