"""The bytes in a `data:` URL."""

import binascii
from urllib.parse import unquote_to_bytes

from vlm.errors import RequestError

_STANDARD_BASE64 = bytes.maketrans(b"-_", b"+/")
_PIECE = 2**16


def data_url_bytes(url: str) -> bytes:
    """The media type is ignored, since clients often get it wrong."""
    header, comma, text = url.partition(",")
    if not comma:
        raise RequestError("the image's data URL has no comma before its data")
    try:
        payload = _unquoted(text.encode())
    except UnicodeEncodeError:
        raise RequestError("the image's data URL is corrupt: it holds a lone surrogate") from None
    if "base64" not in header.lower():
        return payload
    digits = payload.translate(_STANDARD_BASE64, delete=b" \t\r\n\f").rstrip(b"=")
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error:
        raise RequestError("the image's data URL is not valid base64") from None


def _unquoted(text: bytes) -> bytes:
    """In pieces, because urllib makes an object for every escape, which is many times the text's size."""
    pieces, start = [], 0
    while start < len(text):
        end = start + _PIECE
        if (escape := text.rfind(b"%", end - 2, end)) >= 0:
            end = escape
        pieces.append(unquote_to_bytes(text[start:end]))
        start = end
    return b"".join(pieces)
