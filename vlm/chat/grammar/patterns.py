"""A schema's `pattern`, which is written in JavaScript's or Python's syntax."""

import re

# An escape, a class, the start of a group, or any other character. A class that never closes runs to the end.
_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]])*+\]?|\(\?<?[=!]|.", re.DOTALL)


def without_assertions(pattern: str) -> str:
    """The pattern without its look-arounds and word boundaries, so it matches all that it did, and perhaps more."""
    kept: list[str] = []
    starts: list[int | None] = []  # for each open group: if it is a look-around, where it begins in `kept`
    for piece in _PIECE.findall(pattern):
        if piece[0] == "(":
            starts.append(None if piece == "(" else len(kept))
        elif piece == ")" and not starts:
            raise ValueError("has a ) that closes nothing")
        if piece == ")" and (start := starts.pop()) is not None:
            del kept[start:]
        elif piece not in (r"\b", r"\B"):
            kept.append(piece)
    if starts:
        raise ValueError("has an unclosed group")
    return "".join(kept)
