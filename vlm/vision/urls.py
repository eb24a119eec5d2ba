"""What a URL names, and whether an address is public. Nothing here touches the network or the disk."""

import re
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import unquote

import httpx

from vlm.errors import RequestError

MAX_URL_LENGTH = 8192

_WEB_URL = re.compile(r"(?ai:https?)://([^/?#]*)")
_FILE_URL = re.compile(r"(?ai:file:(?://(?:localhost)?)?)(/(?!/)[^?#]*)")
_UNSAFE = re.compile(r"[\x00-\x1f\x7f\\\ud800-\udfff]")
_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_GLOBAL_IPV6 = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Some versions of `ipaddress` call these global: protocol and documentation blocks, tunnels, and Azure's host agent.
_NOT_PUBLIC = [
    ip_network(block)
    for block in ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32", "2001::/23", "2002::/16", "3fff::/20")
]


def is_public(address: IPv4Address | IPv6Address) -> bool:
    if address in _NAT64:  # how a machine with IPv6 alone reaches IPv4
        return is_public(IPv4Address(address.packed[-4:]))
    if address.version == 6 and address not in _GLOBAL_IPV6:
        return False
    return address.is_global and not address.is_multicast and not any(address in block for block in _NOT_PUBLIC)


def web_url(text: str) -> httpx.URL:
    """Refuses any URL whose host two programs might read differently."""
    text = _plain(text)
    if not (match := _WEB_URL.match(text)):
        raise RequestError("the image's URL must begin with http:// or https://")
    if "@" in match[1]:
        raise RequestError("the image's URL must not hold a user name or password")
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
        raise RequestError("the image's URL has no valid host and port") from None
    return url


def redirected(url: httpx.URL, location: str) -> httpx.URL:
    try:
        target = str(url.join(_plain(location)))
    except (httpx.InvalidURL, ValueError):
        raise RequestError("the image's URL redirects to one that is not valid") from None
    return web_url(target)


def host_of(url: httpx.URL) -> str:
    """In the one spelling that lists of hosts are compared in."""
    return url.raw_host.decode("ascii").lower().removesuffix(".")


def file_url_path(text: str) -> str:
    match = _FILE_URL.fullmatch(_plain(text))
    if not match or "\0" in (path := unquote(match[1], errors="surrogateescape")):
        raise RequestError("a file URL must be file:///an/absolute/path, with no host, query or fragment")
    return path


def _plain(text: str) -> str:
    if len(text) > MAX_URL_LENGTH:
        raise RequestError(f"the image's URL is longer than {MAX_URL_LENGTH} characters")
    if _UNSAFE.search(text := text.strip()):
        raise RequestError("the image's URL holds a control character or a backslash")
    return text
