"""One image from the web, without letting a client reach what only this machine can."""

import asyncio
import socket
import ssl
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from functools import cached_property
from ipaddress import ip_address

import httpx

from vlm.errors import ConfigError, RequestError
from vlm.vision.urls import host_of, is_public, redirected, web_url

MAX_IMAGE_BYTES = 32 * 2**20
MAX_REDIRECTS = 5
_CONNECT_SECONDS = 5  # then the host's next address is tried
_HEADERS = {"Accept": "image/*,*/*;q=0.5", "Accept-Encoding": "identity", "User-Agent": "vlm-engine"}


class Fetcher:
    """It sets no deadline; the caller cancels it."""

    def __init__(self, allowed_hosts: Sequence[str] | None) -> None:
        self._allowed = None if allowed_hosts is None else {_listed_host(host) for host in allowed_hosts}
        # A lookup cannot be cancelled, so there are enough threads that a few stuck ones hold up nobody.
        self._lookups = ThreadPoolExecutor(64, thread_name_prefix="vlm-dns")

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return httpx.create_ssl_context()

    async def fetch(self, url: httpx.URL, count: Callable[[int], None]) -> bytes:
        """`count` hears the size of each piece that is kept, and may refuse it."""
        try:
            # A bare transport has no proxies, cookies, credentials or redirects of its own.
            for _ in range(MAX_REDIRECTS + 1):
                addresses = await self._addresses(host_of(url))
                async with (
                    httpx.AsyncHTTPTransport(verify=self._tls) as transport,
                    aclosing(await _get(transport, url, addresses)) as response,
                ):
                    if not response.has_redirect_location:
                        return await _body(response, count)
                    url = redirected(url, response.headers["location"])
        except (httpx.HTTPError, httpx.InvalidURL, OSError, zlib.error):
            raise RequestError("the image could not be fetched: the connection or the reply failed") from None
        raise RequestError(f"the image's URL redirects more than {MAX_REDIRECTS} times")

    async def _addresses(self, host: str) -> list[str]:
        if self._allowed is not None and host not in self._allowed:
            raise RequestError("the image's URL leads to a host that is not in allowed_media_domains")
        try:
            addresses = [str(ip_address(host))]
        except ValueError:
            addresses = await asyncio.get_running_loop().run_in_executor(self._lookups, _look_up, host)
        if self._allowed is not None:
            if not addresses:
                raise RequestError("the image could not be fetched: its host has no address")
        elif not addresses or not all(is_public(ip_address(address)) for address in addresses):
            # One answer for both, so that a client cannot learn which private names exist.
            raise RequestError(
                "the image's URL leads to a host with no public address; a private one must be in allowed_media_domains"
            )
        return addresses


def _listed_host(entry: str) -> str:
    bracketed = f"[{entry}]" if ":" in entry and not entry.startswith("[") else entry
    with suppress(RequestError):
        if not set(entry) & set("/?#") and "]:" not in entry:
            return host_of(web_url(f"http://{bracketed}"))
    raise ConfigError(f"allowed_media_domains takes hosts with no scheme, port or wildcard, not {entry!r}")


def _look_up(host: str) -> list[str]:
    try:
        return list(dict.fromkeys(str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)))
    except (OSError, UnicodeError):
        return []


async def _get(transport: httpx.AsyncHTTPTransport, url: httpx.URL, addresses: list[str]) -> httpx.Response:
    """Dials the addresses that were checked, since a second lookup could give others."""
    headers = _HEADERS | {"Host": url.netloc.decode("ascii")}
    extensions = {"sni_hostname": host_of(url), "timeout": {"connect": _CONNECT_SECONDS}}
    *others, last = (
        httpx.Request("GET", url.copy_with(host=address), headers=headers, extensions=extensions)
        for address in addresses
    )
    for request in others:
        with suppress(httpx.ConnectError, httpx.ConnectTimeout):
            return await transport.handle_async_request(request)
    return await transport.handle_async_request(last)


async def _body(response: httpx.Response, count: Callable[[int], None]) -> bytes:
    if response.status_code != 200:
        raise RequestError(f"the image could not be fetched: its server answered {response.status_code}")
    encoding = response.headers.get("content-encoding", "").strip().lower()
    if encoding not in ("", "identity", "gzip", "x-gzip", "deflate"):
        raise RequestError("the image could not be fetched: its Content-Encoding is not supported")
    # Some servers compress although asked not to. httpx would expand each piece without a bound.
    inflater = None if encoding in ("", "identity") else zlib.decompressobj(32 + zlib.MAX_WBITS)
    declared = int(response.headers.get("content-length", 0))
    pieces, sent, kept = [], 0, 0
    async for piece in response.aiter_raw():
        sent += len(piece)
        if inflater:
            piece = b"" if inflater.eof else inflater.decompress(piece, MAX_IMAGE_BYTES + 1 - kept)
        kept += len(piece)
        if max(declared, sent, kept) > MAX_IMAGE_BYTES:
            raise RequestError(f"the image is larger than {MAX_IMAGE_BYTES} bytes")
        count(len(piece))
        pieces.append(piece)
    return b"".join(pieces)
