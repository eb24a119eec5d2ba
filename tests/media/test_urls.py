"""Pure checks: nothing is looked up or dialled."""

from ipaddress import ip_address

import pytest

from vlm import RequestError
from vlm.media.content import data_url_bytes
from vlm.media.fetch import host_of, is_public, redirected, web_url
from vlm.media.urls import file_url_path

PRIVATE = """0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.2 169.254.1.1 172.16.0.1 192.0.0.200 192.168.0.1 198.18.0.1 224.0.0.1
255.255.255.255 :: ::1 ::7f00:1 ::ffff:127.0.0.1 ::ffff:8.8.8.8 64:ff9b::a00:1 64:ff9b:1::1 2001::1 2002:7f00:1::
2001:db8::1 fc00::1 fe80::1 fec0::1 ff0e::1"""


def test_only_public_addresses_are_public():
    assert [address for address in PRIVATE.split() if is_public(ip_address(address))] == []
    assert all(is_public(ip_address(address)) for address in ("8.8.8.8", "2606:4700::1", "64:ff9b::808:808"))


@pytest.mark.parametrize(
    "url",
    [
        *(f"http://{host}/" for host in ("2130706433", "0x7f000001", "0177.0.0.1", "127.1", "1.2.3.0x4", "１２７.1")),
        *(f"http://{host}/" for host in ("a@b", "a\\b", "a\tb", "a b", "%31.test", "a..b", "", "[fe80::1%25lo]")),
        *(f"http://{host}/" for host in ("a:0", "a:65536", "a:b", "[::1", "xn--", "\ud800")),
        *("http:a", "ftp://a/", "httpſ://a/"),
        pytest.param("http://a/" + "b" * 9000, id="long"),
    ],
    ids=ascii,
)
def test_an_ambiguous_url_is_refused(url):
    with pytest.raises(RequestError):
        web_url(url)


def test_a_host_has_one_spelling():
    assert host_of(web_url(" HTTPS://Images.Test.:8/a b?c=@#d\n")) == "images.test"
    assert host_of(web_url("http://bücher.test")) == "xn--bcher-kva.test"
    assert redirected(web_url("https://a.test/b/c"), "../d") == "https://a.test/d"


def test_file_urls():
    assert {file_url_path(url) for url in ("file:///a%20b", "FILE://localhost/a b", "file:/a b")} == {"/a b"}
    for url in ("file://host/a", "file:a", "file:///a%00", "file:///a?b"):
        with pytest.raises(RequestError):
            file_url_path(url)


@pytest.mark.parametrize("lead", ["", "a", "ab"])
def test_escapes_survive_the_seams_of_a_long_data_url(lead):
    assert data_url_bytes(f"data:,{lead}" + "%41" * 50_000) == lead.encode() + b"A" * 50_000
