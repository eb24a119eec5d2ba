"""The pixels that an engine's process keeps, so that its client sends each tile once.

Client and engine each have a `SentTiles` of one capacity, and show it the same requests in the same order. So the
client knows what the engine has, without asking. A request is whole again before the scheduler sees it, and so does
not depend on what the encoder cache or the KV pool still holds when it runs.
"""

from collections.abc import Callable
from typing import Self

from cachetools import LRUCache
from msgspec.structs import replace

from vlm.config import EngineConfig
from vlm.engine.messages import Limits, Request
from vlm.prompt import ImageSpan, Prompt, Tile

_ENTRY_OVERHEAD_BYTES = 2048  # with room for the longest salt

_Key = tuple[str | None, bytes]  # the request's cache salt, and the tile's key


class SentTiles:
    """The client calls only `strip`, and the engine only `restore`."""

    def __init__(self, capacity_bytes: int) -> None:
        # Each tile's cost, and on the engine's side its pixels.
        self._entries: LRUCache[_Key, tuple[int, bytes]] = LRUCache(capacity_bytes, lambda entry: entry[0])

    @classmethod
    def of_replica(cls, config: EngineConfig, limits: Limits) -> Self:
        """The replicas together keep as much as the client's cache of resized images."""
        return cls(config.image_cache_bytes(limits.image_allowance) // config.data_parallel_size)

    def strip(self, request: Request) -> Request:
        """The request without the pixels that the engine has."""

        def stripped(key: _Key, tile: Tile) -> Tile:
            if self._entries.get(key):
                return replace(tile, pixels=b"")
            self._add(key, len(tile.pixels), b"")
            return tile

        return _with_tiles(request, stripped)

    def restore(self, request: Request) -> Request:
        """The request as it was before `strip`."""

        def restored(key: _Key, tile: Tile) -> Tile:
            if not tile.pixels:
                return replace(tile, pixels=self._entries[key][1])
            self._add(key, len(tile.pixels), tile.pixels)
            return tile

        return _with_tiles(request, restored)

    def _add(self, key: _Key, size: int, pixels: bytes) -> None:
        if (cost := size + _ENTRY_OVERHEAD_BYTES) <= self._entries.maxsize:
            self._entries[key] = cost, pixels


def _with_tiles(request: Request, change: Callable[[_Key, Tile], Tile]) -> Request:
    if not (spans := request.prompt.spans):
        return request
    spans = [ImageSpan(change((request.cache_salt, span.tile.key), span.tile), span.slots) for span in spans]
    return replace(request, prompt=Prompt(request.prompt.token_ids, spans))
