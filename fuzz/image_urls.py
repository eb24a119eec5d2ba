"""Fuzz the parsers of image URLs. Nothing is looked up, dialled or opened.

python -m fuzz.image_urls -max_total_time=60
"""

import base64
import sys
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import unquote_to_bytes, urlsplit

import atheris
import httpx

from vlm.errors import RequestError
from vlm.media import content
from vlm.media.fetch import host_of, is_public, redirected, web_url
from vlm.media.urls import file_url_path

BASE = httpx.URL("https://images.test/a/b.png")
WORDS = [
    *("http://", "https://", "file://", "data:", ";base64,", "localhost", "xn--", "::ffff:", "0x7f", "1.2.3.4"),
    *("[::1]", "%25", "%00", "%2e", "//", ":80", "..", "\ud800", "。", "ß", "１", "ſ"),
]
content._PIECE = 5  # so that short inputs have seams


def check_dialling(url: httpx.URL) -> None:
    """Another parser sees the same host, and a request can be made for the address that was checked."""
    host = host_of(url)
    assert url.scheme in ("http", "https") and not url.userinfo
    assert (urlsplit(str(url)).hostname or "").removesuffix(".") == host
    assert host_of(web_url(str(url)[:8000])) == host
    with suppress(ValueError):
        is_public(ip_address(host))
    request = httpx.Request("GET", url.copy_with(host="192.0.2.1"), headers={"Host": url.netloc.decode("ascii")})
    assert request.url.host == "192.0.2.1" and request.url.raw_path == url.raw_path


def one_input(data: bytes) -> None:
    text = "".join(chr(byte) if byte < 128 else WORDS[byte % len(WORDS)] for byte in data)
    for prefix in ("", "http://"):
        with suppress(RequestError):
            check_dialling(web_url(prefix + text))
    with suppress(RequestError):
        check_dialling(redirected(BASE, text))
    with suppress(RequestError):
        path = file_url_path("file:" + text)
        assert path.startswith("/") and "\0" not in path
    with suppress(RequestError):
        content.data_url_bytes("data:" + text)
    with suppress(RequestError):
        assert content.data_url_bytes("data:," + text) == unquote_to_bytes(text)
    for encoded in (base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")):
        assert content.data_url_bytes("data:;base64," + encoded.decode()) == data


if __name__ == "__main__":
    atheris.instrument_all()
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
