"""A file's content as a caller gives it: a data URL, bytes or a path. Each function reads no more than it must."""

import binascii
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote_to_bytes

from vlm.errors import RequestError
from vlm.media.sources import open_path

Content = str | bytes | Path  # a string is a data URL

_HEAD_BYTES = 1024
_HASHED_FILE_BYTES = 2**25
# The first match counts. A PDF may begin with other text, which is why it comes last. A ZIP or tar
# archive of PDFs would pass for its last one.
_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "GIF": rb"GIF8[79]a",
    "WebP": rb"RIFF....WEBP",
    "AVIF": rb"....ftyp(?:....){0,8}avi[fs]",
    "HEIC": rb"....ftyp(?:hei[cxms]|hev[cx]|m[is]f1)",
    "TIFF": rb"II[*+]\x00|MM\x00[*+]",
    "PDF": rb"(?!PK\x03\x04|.{257}ustar).*%PDF-",
}
_STANDARD_BASE64 = bytes.maketrans(b"-_", b"+/")
_PIECE = 2**16  # characters of a data URL that are unpacked at a time, since that holds the GIL


def as_content(source: object) -> Content | None:
    """None for what is no file, such as a PIL image. A string is never a path, so that JSON cannot name a file."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, os.PathLike):
        return Path(os.fsdecode(source))
    if isinstance(source, str) and source.lstrip()[:5].lower() != "data:":
        raise RequestError(
            "a string is never read as a path or as bare base64; send a data URL (data:image/png;base64,...), "
            "an http(s) URL or a file URL, or in Python a pathlib.Path"
        )
    return source if isinstance(source, str) else None


def head_of(content: Content) -> bytes:
    """The first kilobyte."""
    if isinstance(content, Path):
        with open_path(content) as file:
            return file.read(_HEAD_BYTES)
    return (data_url_bytes(content, _HEAD_BYTES) if isinstance(content, str) else content)[:_HEAD_BYTES]


def format_of(content: Content) -> str | None:
    """The name of a usual format of images or documents, by the file's first bytes."""
    head = head_of(content)
    return next((name for name, signature in _SIGNATURES.items() if re.match(signature, head, re.DOTALL)), None)


def key_of(content: Content) -> bytes:
    """Equal keys mean equal content."""
    if isinstance(content, str):  # a data URL spells out its content, so a known one need not be unpacked
        return b"data" + hashlib.sha256(content.encode(errors="surrogatepass")).digest()
    if isinstance(content, bytes):
        return b"file" + hashlib.sha256(content).digest()
    with open_path(content) as file:
        if (status := os.fstat(file.fileno())).st_size <= _HASHED_FILE_BYTES:
            return b"file" + hashlib.file_digest(file, "sha256").digest()
    # A job would otherwise read all of a long scan for each of its pages.
    return b"%d %d %d %d %d" % (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def unpacked(content: Content) -> bytes | Path:
    return data_url_bytes(content) if isinstance(content, str) else content


def data_url_bytes(url: str, enough: int | None = None) -> bytes:
    """The content of a data URL, or at least `enough` of it. Its media type is ignored: clients often get it wrong."""
    if (comma := url.find(",")) < 0:
        raise RequestError("the data URL has no comma before its data")
    pieces, parts, size = _unquoted(url, comma + 1), [], 0
    try:
        for part in _from_base64(pieces) if "base64" in url[:comma].lower() else pieces:
            parts.append(part)
            if enough and (size := size + len(part)) >= enough:
                break
    except UnicodeEncodeError:
        raise RequestError("the data URL is corrupt: it holds a lone surrogate") from None
    except binascii.Error:
        raise RequestError("the data URL is not valid base64") from None
    return b"".join(parts)


def _unquoted(text: str, start: int) -> Iterator[bytes]:
    """Undo percent-encoding in pieces: urllib makes an object for every escape, many times the text's size."""
    while start < len(text):
        end = start + _PIECE
        if (escape := text.rfind("%", end - 2, end)) >= 0:
            end = escape
        yield unquote_to_bytes(piece) if "%" in (piece := text[start:end]) else piece.encode()
        start = end


def _from_base64(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Takes either alphabet, white space anywhere, and any amount of padding at the end."""
    left, ended = b"", False
    for piece in pieces:
        if not (left or ended or b"=" in piece):
            with suppress(binascii.Error):  # most pieces need no cleaning
                yield binascii.a2b_base64(piece, strict_mode=True)
                continue
        digits, padding, rest = piece.translate(_STANDARD_BASE64, delete=b" \t\r\n\f").partition(b"=")
        if rest.strip(b"=") or (ended and digits):
            raise binascii.Error
        digits, ended = left + digits, ended or bool(padding)
        whole = len(digits) // 4 * 4
        yield binascii.a2b_base64(digits[:whole], strict_mode=True)
        left = digits[whole:]
    yield binascii.a2b_base64(left + b"=" * (-len(left) % 4), strict_mode=True)
