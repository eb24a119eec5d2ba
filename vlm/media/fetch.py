"""One file from the web, without letting a client reach what only this machine can."""

import asyncio
import io
import re
import socket
import ssl
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from functools import cached_property
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import httpx

from vlm.errors import ConfigError, RequestError
from vlm.media.urls import checked_url

MAX_IMAGE_BYTES = 32 * 2**20
MAX_REDIRECTS = 5
_CONNECT_SECONDS = 5  # then the host's next address is tried
_HEADERS = {"Accept": "image/*,video/*,*/*;q=0.5", "Accept-Encoding": "identity", "User-Agent": "vlm-engine"}

_WEB_URL = re.compile(r"(?ai:https?)://([^/?#]*)")
_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_GLOBAL_IPV6 = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Some versions of `ipaddress` call these global: protocol and documentation blocks, tunnels, and Azure's host agent.
_NOT_PUBLIC = [
    ip_network(block)
    for block in ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32", "2001::/23", "2002::/16", "3fff::/20")
]


class Fetcher:
    """Downloads from the allowed hosts, or by default from public ones. The caller sets the deadline."""

    def __init__(self, allowed_hosts: Sequence[str] | None) -> None:
        self._allowed = None if allowed_hosts is None else {_listed_host(host) for host in allowed_hosts}
        # A lookup cannot be cancelled, so there are enough threads that a few stuck ones hold up nobody.
        self._lookups = ThreadPoolExecutor(64, thread_name_prefix="vlm-dns")

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return httpx.create_ssl_context()

    async def fetch(self, text: str, count: Callable[[int], None], most: int | None = None) -> bytes:
        """The content at a web URL, of at most `most` bytes or else an image's limit.

        `count` is called with the size of each piece, and may raise to refuse it.
        """
        url = web_url(text)
        try:
            # A bare transport has no proxies, cookies, credentials or redirects of its own.
            for _ in range(MAX_REDIRECTS + 1):
                addresses = await self._addresses(host_of(url))
                async with (
                    httpx.AsyncHTTPTransport(verify=self._tls) as transport,
                    aclosing(await _get(transport, url, addresses)) as response,
                ):
                    if not response.has_redirect_location:
                        return await _body(response, count, most or MAX_IMAGE_BYTES)
                    url = redirected(url, response.headers["location"])
        except (httpx.HTTPError, httpx.InvalidURL, OSError, zlib.error):
            raise RequestError("the file could not be fetched: the connection or the reply failed") from None
        raise RequestError(f"the URL redirects more than {MAX_REDIRECTS} times")

    async def _addresses(self, host: str) -> list[str]:
        """The host's IP addresses, if it may be fetched from."""
        if self._allowed is not None and host not in self._allowed:
            raise RequestError("the URL leads to a host that is not in allowed_media_domains")
        try:
            addresses = [str(ip_address(host))]
        except ValueError:
            addresses = await asyncio.get_running_loop().run_in_executor(self._lookups, _look_up, host)
        if self._allowed is not None:
            if not addresses:
                raise RequestError("the file could not be fetched: its host has no address")
        elif not addresses or not all(is_public(ip_address(address)) for address in addresses):
            # One answer for both, so that a client cannot learn which private names exist.
            raise RequestError(
                "the URL leads to a host with no public address; a private one must be in allowed_media_domains"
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
    """Send a GET to the addresses that were checked, in turn. A second lookup could give others."""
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


async def _body(response: httpx.Response, count: Callable[[int], None], most: int) -> bytes:
    if response.status_code != 200:
        raise RequestError(f"the file could not be fetched: its server answered {response.status_code}")
    encoding = response.headers.get("content-encoding", "").strip().lower()
    if encoding not in ("", "identity", "gzip", "x-gzip", "deflate"):
        raise RequestError("the file could not be fetched: its Content-Encoding is not supported")
    # Some servers compress although asked not to. httpx would expand each piece without a bound.
    inflater = None if encoding in ("", "identity") else zlib.decompressobj(32 + zlib.MAX_WBITS)
    declared = int(response.headers.get("content-length", 0))
    sent = 0
    with io.BytesIO() as content:  # closed, so that an error's traceback does not keep it
        async for piece in response.aiter_raw():
            sent += len(piece)
            if inflater:
                piece = b"" if inflater.eof else inflater.decompress(piece, most + 1 - content.tell())
            if max(declared, sent, content.tell() + len(piece)) > most:
                raise RequestError(f"the file is larger than {most} bytes")
            count(len(piece))
            content.write(piece)
        return content.getvalue()


def is_public(address: IPv4Address | IPv6Address) -> bool:
    if address in _NAT64:  # how a machine with IPv6 alone reaches IPv4
        return is_public(IPv4Address(address.packed[-4:]))
    if address.version == 6 and address not in _GLOBAL_IPV6:
        return False
    return address.is_global and not address.is_multicast and not any(address in block for block in _NOT_PUBLIC)


def web_url(text: str) -> httpx.URL:
    """Parse an http(s) URL. One whose host two programs might read differently is refused."""
    text = checked_url(text)
    if not (match := _WEB_URL.match(text)):
        raise RequestError("the URL must begin with http:// or https://")
    if "@" in match[1]:
        raise RequestError("the URL must not hold a user name or password")
    try:
        url = httpx.URL(text)
        host = host_of(url)
        if ":" in host or _NUMBER.fullmatch(host.rpartition(".")[2]):
            ip_address(host)  # resolvers also take decimal, octal, hexadecimal and short forms
        elif not _NAME.fullmatch(host):
            raise ValueError(host)
        if "%" in host or not url.host or not (url.port is None or 0 < url.port < 2**16):
            raise ValueError(host)
    except (httpx.InvalidURL, ValueError):
        raise RequestError("the URL has no valid host and port") from None
    return url


def redirected(url: httpx.URL, location: str) -> httpx.URL:
    try:
        target = str(url.join(checked_url(location)))
    except (httpx.InvalidURL, ValueError):
        raise RequestError("the URL redirects to one that is not valid") from None
    return web_url(target)


def host_of(url: httpx.URL) -> str:
    """The URL's host, normalised for comparison: ASCII, lower case, no final dot."""
    return url.raw_host.decode("ascii").lower().removesuffix(".")
