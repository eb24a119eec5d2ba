"""The marks with which a text file may say how it is encoded."""

import codecs

# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def marked_encoding(start: bytes) -> str | None:
    """UTF-8's mark is still there after decoding."""
    return next((encoding for mark, encoding in _MARKS.items() if start.startswith(mark)), None)
