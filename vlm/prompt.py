"""A prompt as the engine takes it: token ids, and the images that stand in for some of them."""

import hashlib

import msgspec


class Tile(msgspec.Struct, frozen=True, array_like=True):
    """One unit of encoder work: a tile where the family cuts images up, else a whole resized image."""

    key: bytes  # equal keys mean equal encoder outputs
    width: int
    height: int
    pixels: bytes  # uint8 [height, width, RGB]

    @classmethod
    def of(cls, width: int, height: int, pixels: bytes) -> "Tile":
        digest = hashlib.sha256(f"{width}x{height}:".encode())
        digest.update(pixels)
        return cls(digest.digest(), width, height, pixels)


class ImageSpan(msgspec.Struct, frozen=True, array_like=True):
    tile: Tile
    slots: list[int]  # ascending prompt positions; slot i takes row i of the tile's encoding


class Prompt(msgspec.Struct, frozen=True, array_like=True):
    token_ids: list[int]
    spans: list[ImageSpan] = []  # in prompt order
