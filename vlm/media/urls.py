"""Checks on the text of an image's URL that need no HTTP library."""

import re
from urllib.parse import unquote

from vlm.errors import RequestError

MAX_URL_LENGTH = 8192

_FILE_URL = re.compile(r"(?ai:file:(?://(?:localhost)?)?)(/(?!/)[^?#]*)")
_UNSAFE = re.compile(r"[\x00-\x1f\x7f\\\ud800-\udfff]")


def file_url_path(text: str) -> str:
    match = _FILE_URL.fullmatch(checked_url(text))
    if not match or "\0" in (path := unquote(match[1], errors="surrogateescape")):
        raise RequestError("a file URL must be file:///an/absolute/path, with no host, query or fragment")
    return path


def checked_url(text: str) -> str:
    """The URL without surrounding space, unless it is too long or holds characters that parsers disagree on."""
    if len(text) > MAX_URL_LENGTH:
        raise RequestError(f"the URL is longer than {MAX_URL_LENGTH} characters")
    if _UNSAFE.search(text := text.strip()):
        raise RequestError("the URL holds a control character or a backslash")
    return text
