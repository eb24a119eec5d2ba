"""Reads a request's JSON, within limits."""

from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request

from vlm.errors import RequestError

MAX_BODY_BYTES = 100 * 2**20
MAX_NESTING = 128
# Three bytes of JSON can take sixty once decoded, and decoding blocks the event loop.
MAX_VALUES = 2**22
# Every byte but those that begin a value in an array or an object. Deleting these counts values without decoding.
_NOT_STRUCTURAL = bytes(set(range(256)) - set(b",[{"))


async def read_json(request: Request) -> Any:
    headers = request.headers
    # A browser sends other content types across sites without a CORS preflight.
    if "origin" in headers and not headers.get("content-type", "").lower().startswith("application/json"):
        raise RequestError("a request from a web page must have the Content-Type application/json")
    too_large = HTTPException(413, f"the request body is over the limit of {MAX_BODY_BYTES} bytes")
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    if len(body) > MAX_VALUES and len(body.translate(None, _NOT_STRUCTURAL)) > MAX_VALUES:
        raise HTTPException(413, f"the request body has more than {MAX_VALUES} commas and opening brackets")
    try:
        value = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise RequestError(f"the request body is not valid JSON: {error}") from None
    except RecursionError:
        raise _too_deep() from None
    _check_nesting(value)
    return value


def _check_nesting(value: Any) -> None:
    level = [[value]]
    for _ in range(MAX_NESTING + 1):
        children = (item.values() if type(item) is dict else item for item in level)
        if not (level := [child for group in children for child in group if type(child) in (dict, list)]):
            return
    raise _too_deep()


def _too_deep() -> RequestError:
    return RequestError(f"the request body is nested more than {MAX_NESTING} deep")
