"""Keeps apart the cache keys of requests with different `cache_salt`s."""

import hashlib

from msgspec.structs import replace

from vlm.engine.messages import Request
from vlm.prompt import ImageSpan

UNSALTED = bytes(32)


def salted(request: Request) -> tuple[Request, bytes]:
    """The request with tile keys that only its salt gives, and the parent hash of its first block."""
    if request.cache_salt is None:
        return request, UNSALTED
    # Not the blocks' own hash function, so that no salt can spell the hash of another's block.
    root = hashlib.blake2s(request.cache_salt.encode()).digest()
    spans = [
        ImageSpan(replace(span.tile, key=hashlib.blake2s(span.tile.key, key=root).digest()), span.slots)
        for span in request.prompt.spans
    ]
    return replace(request, prompt=replace(request.prompt, spans=spans)), root
