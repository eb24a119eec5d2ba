"""Tells images, PDFs and videos apart, by a file's name or its first bytes."""

import re
from pathlib import Path
from typing import Literal

from vlm.media.content import format_of

# A TIFF is an image that may have several pages.
Kind = Literal["image", "tiff", "pdf", "video"]
# Formats that cannot be decoded are here too: such a file gets an error row, rather than going missing unnoticed.
IMAGE_SUFFIXES = "jpe?g|jpe|jfif|a?png|webp|gif|avif|bmp|tiff?|p[pgbn]m|hei[cf]|jxl|jp2"
_VIDEO_SUFFIXES = "mp4|m4v|mov|webm|mkv|avi|mpe?g|wmv|flv|3gp|m2?ts|ogv"
_NAMES: dict[Kind, re.Pattern[str]] = {
    "tiff": re.compile(r"(?i)\.tiff?\s*\Z"),
    "image": re.compile(rf"(?i)\.(?:{IMAGE_SUFFIXES})\s*\Z"),
    "pdf": re.compile(r"(?i)\.pdf\s*\Z"),
    "video": re.compile(rf"(?i)\.(?:{_VIDEO_SUFFIXES})\s*\Z"),
}
_FORMATS: dict[str, Kind] = {"TIFF": "tiff", "PDF": "pdf"}
_VIDEO_SIGNATURE = re.compile(rb"(?s)....ftyp(?:iso|mp4|avc1|qt  |M4V|3gp|dash)|\x1a\x45\xdf\xa3|RIFF....AVI ")
_SIGNATURE_BYTES = 12  # with more, a text that mentions "%PDF-" would pass for one


def kind_by_name(name: str) -> Kind | None:
    return next((kind for kind, pattern in _NAMES.items() if pattern.search(name)), None)


def kind_by_content(content: bytes) -> Kind | None:
    if name := format_of(content[:_SIGNATURE_BYTES]):
        return _FORMATS.get(name, "image")
    return "video" if _VIDEO_SIGNATURE.match(content) else None


def kind_of_file(path: Path) -> Kind | None:
    """By its extension if that is a known one, so that most files need not be opened."""
    if kind := kind_by_name(path.name):
        return kind
    try:
        if not path.is_file():  # opening a pipe would block
            return None
        with path.open("rb") as file:
            return kind_by_content(file.read(_SIGNATURE_BYTES))
    except (OSError, ValueError):
        return None
