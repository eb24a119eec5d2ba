"""Which encoding a table was saved in."""

import io
import logging
import re
from pathlib import Path

from vlm.errors import ConfigError
from vlm.user_files import evident_encoding

logger = logging.getLogger(__name__)

_BINARY = {b"PK\x03\x04": "a workbook or ZIP file", b"\xd0\xcf\x11\xe0": "a workbook", b"\x1f\x8b": "a gzip file"}
UNDECODED = re.compile("[\udc80-\udcff]")  # what "surrogateescape" makes of a bad byte
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text has no words made of accented letters alone, and none of the bytes that Windows-1252 leaves out.
_NOT_WESTERN = re.compile("[\udc80-\udcff]{5}|[\udc81\udc8d\udc8f\udc90\udc9d]")


def detect_encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4096)
    for mark, kind in _BINARY.items():
        if start.startswith(mark):
            raise ConfigError(f"{path} is {kind}, not text; save it as UTF-8 text")
    if encoding := evident_encoding(start):
        return encoding
    good = bad = 0
    western = True
    with path.open(encoding="utf-8", errors="surrogateescape") as text:
        while chunk := text.read(2**18):
            if not chunk.isascii():
                good += _DECODED.subn("", chunk)[1]
                bad += UNDECODED.subn("", chunk)[1]
                western = western and not _NOT_WESTERN.search(chunk)
    if good >= bad:  # a few bad bytes in a UTF-8 file spoil only their own rows
        return "utf-8"
    remedy = "name its encoding with --encoding, or save it as UTF-8"
    if not western:
        raise ConfigError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text; {remedy}")
    logger.warning("%s is not UTF-8, so it is read as Windows-1252; if that is wrong, %s", path, remedy)
    return "cp1252"


def check_encoding(name: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(), encoding=name).encoding
    except (LookupError, ValueError):
        raise ConfigError(f"unknown encoding {name!r}; some are utf-8, utf-16, cp1251 and shift_jis") from None
