"""Turns the `http(s):` and `file:` URLs of one request into bytes, within limits of time and memory."""

import asyncio
import os
import re
import stat
import threading
import time
from collections.abc import Container, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from io import BufferedReader
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

from vlm.config import EngineConfig
from vlm.errors import ConfigError, RequestError
from vlm.media.memory import return_freed_memory
from vlm.media.urls import file_url_path
from vlm.user_files import user_path

if TYPE_CHECKING:
    from vlm.media.fetch import Fetcher

FETCH_SECONDS = 30.0  # for all of a request's URLs together
MAX_REQUEST_BYTES = 256 * 2**20
MAX_HELD_BYTES = 2**30  # by all the requests that wait to be decoded
MAX_FILE_BYTES = 256 * 2**20
_CONCURRENT_FETCHES = 8  # for each request
_LEAST_RESERVED_BYTES = 2**24
_ROOM_POLL_SECONDS = 0.05
_HUGE_BYTES = 2**24  # below this, memory is better kept for the next request

_SCHEME = re.compile(r"\s*(?ai:(https?)|file):")


class Fetched(NamedTuple):
    content: bytes
    seconds: float


@dataclass(eq=False)
class _Claim:
    """One request's share of `MAX_HELD_BYTES`."""

    videos: Container[str] = ()  # the URLs that may bring more than an image may
    fetched: int = 0
    reserved: int = 0
    # Emptied by hand: a task group's errors form cycles, which would keep it until a collection.
    images: dict[str, Fetched] = field(default_factory=dict)


class _NoRoomError(Exception):
    """The requests together have fetched more than may wait to be decoded."""


def needs_fetching(source: object) -> TypeGuard[str]:
    return isinstance(source, str) and _SCHEME.match(source) is not None


class UrlReader:
    """Thread-safe. All reading is done by one event loop on a thread of its own."""

    def __init__(self, config: EngineConfig) -> None:
        # A list of hosts is checked at start. Without one, the fetcher is made for the first web URL.
        hosts = config.allowed_media_domains
        self._fetcher = None if hosts is None else _new_fetcher(hosts)
        folder = config.allowed_local_media_path
        self._folder = None if folder is None else MediaFolder(folder)
        self._claims: set[_Claim] = set()  # of the open requests
        self._lock = threading.Lock()
        self._waiting_for_room = asyncio.Lock()

    @contextmanager
    def fetching(self, params: Mapping[str, str], videos: Container[str] = ()) -> Iterator[Future[dict[str, Fetched]]]:
        """Start to fetch the keys of `params`, whose values name their fields.

        Leaving the block cancels what is left, and drops what was fetched.
        """
        if not params:
            nothing: Future[dict[str, Fetched]] = Future()
            nothing.set_result({})
            yield nothing
            return
        claim = _Claim(videos)
        with self._lock:
            self._claims.add(claim)
            loop = _loop(os.getpid())
        future = asyncio.run_coroutine_threadsafe(self._fetch_when_room(params, claim), loop)
        try:
            yield future
        finally:
            future.cancel()
            loop.call_soon_threadsafe(claim.images.clear)
            with self._lock:
                self._claims.remove(claim)
            if max(claim.fetched, claim.reserved) > _HUGE_BYTES:
                # Not at once: the caller has yet to drop the bytes.
                loop.call_soon_threadsafe(loop.call_later, 0.5, return_freed_memory)

    async def _fetch_when_room(self, params: Mapping[str, str], claim: _Claim) -> dict[str, Fetched]:
        """Sizes are not known beforehand. A request that runs out of room drops all, reserves more, and starts over."""
        while True:
            with suppress(_NoRoomError):
                await self._fetch_all(params, claim)
                claim.reserved = 0
                return claim.images
            wanted = min(MAX_REQUEST_BYTES, max(_LEAST_RESERVED_BYTES, 4 * claim.fetched))
            claim.fetched = claim.reserved = 0
            async with self._waiting_for_room:
                claim.reserved = wanted  # before the wait, so that later requests cannot take what is freed
                while self._held_bytes() > max(MAX_HELD_BYTES, wanted):
                    await asyncio.sleep(_ROOM_POLL_SECONDS)

    async def _fetch_all(self, params: Mapping[str, str], claim: _Claim) -> None:
        deadline = asyncio.get_running_loop().time() + FETCH_SECONDS
        waiting = iter(params.items())

        async def work() -> None:
            for url, param in waiting:
                start = time.perf_counter()
                try:
                    async with asyncio.timeout_at(deadline):
                        claim.images[url] = Fetched(await self._fetch(url, claim), time.perf_counter() - start)
                except TimeoutError:
                    late = RequestError(f"the file did not arrive within {FETCH_SECONDS:g} s")
                    raise late.for_field(param) from None
                except RequestError as error:
                    raise error.for_field(param) from None

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(_CONCURRENT_FETCHES, len(params))):
                    group.create_task(work())
        except ExceptionGroup as errors:
            claim.images.clear()
            raise errors.exceptions[0] from None

    async def _fetch(self, url: str, claim: _Claim) -> bytes:
        if (scheme := _SCHEME.match(url)) and scheme[1]:
            self._fetcher = self._fetcher or _new_fetcher(None)
            most = MAX_REQUEST_BYTES if url in claim.videos else None
            return await self._fetcher.fetch(url, partial(self._count, claim), most)
        if self._folder is None:
            raise RequestError("file URLs need the allowed_local_media_path option; or send a data URL")
        content = await asyncio.to_thread(self._folder.read, file_url_path(url))
        self._count(claim, len(content))
        return content

    def _count(self, claim: _Claim, size: int) -> None:
        """Add `size` bytes to a request's claim, or refuse them."""
        claim.fetched += size
        if claim.fetched > MAX_REQUEST_BYTES:
            raise RequestError(f"the request's files are larger than {MAX_REQUEST_BYTES} bytes together")
        if claim.fetched > claim.reserved and self._held_bytes() > MAX_HELD_BYTES:
            raise _NoRoomError

    def _held_bytes(self) -> int:
        with self._lock:
            return sum(max(claim.fetched, claim.reserved) for claim in self._claims)


def _new_fetcher(allowed_hosts: Sequence[str] | None) -> "Fetcher":
    from vlm.media.fetch import Fetcher  # imports httpx, which a server that gets only data URLs can do without

    return Fetcher(allowed_hosts)


@cache
def _loop(process_id: int) -> asyncio.AbstractEventLoop:
    """This process's loop for fetching, so that a slow host holds neither a decoding thread nor the caller's loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="vlm-fetch", daemon=True).start()
    return loop


class MediaFolder:
    """The one folder that `file:` URLs may name images in."""

    def __init__(self, folder: str) -> None:
        self._root = Path(os.path.realpath(user_path(folder)))
        if not folder or not self._root.is_dir():
            raise ConfigError(f"allowed_local_media_path must be a folder, and {folder!r} is not")

    def read(self, path: str) -> bytes:
        """The file's content. Missing and forbidden files get one error, so that a client cannot map the disk."""
        try:
            *folders, name = Path(os.path.realpath(path)).relative_to(self._root).parts
            with ExitStack() as opened:
                # Open each folder in turn and follow no link, in case one was made since the path was resolved.
                parent = None
                for folder in (str(self._root), *folders):
                    parent = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
                    opened.callback(os.close, parent)
                return _read_whole(opened.enter_context(_open(name, parent)))
        except RequestError:
            raise
        except (OSError, ValueError, RecursionError):
            raise RequestError("the URL names no readable file under allowed_local_media_path") from None


def read_path(path: Path) -> bytes:
    with open_path(path) as file:
        return _read_whole(file)


@contextmanager
def open_path(path: Path) -> Iterator[BufferedReader]:
    """A file that an SDK caller has named. Unlike a client, such a caller may read any file, and learn why not."""
    try:
        with _open(Path(os.path.realpath(path))) as file:
            yield file
    except (OSError, ValueError) as error:
        raise RequestError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


@contextmanager
def _open(name: str | Path, folder: int | None = None) -> Iterator[BufferedReader]:
    # Checked before opening, since merely opening a device or a FIFO has effects; and after, in case it was swapped.
    _check_regular(os.stat(name, dir_fd=folder, follow_symlinks=False))
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
    with os.fdopen(os.open(name, flags, dir_fd=folder), "rb") as file:
        _check_regular(os.fstat(file.fileno()))
        yield file


def _check_regular(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise OSError(0, "it is not a regular file")


def _read_whole(file: BufferedReader) -> bytes:
    if (size := os.fstat(file.fileno()).st_size) > MAX_FILE_BYTES:
        raise RequestError(f"the file is larger than {MAX_FILE_BYTES} bytes")
    return file.read(size)
