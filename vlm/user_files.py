"""The paths and text files that users name."""

import json
import os
import re
from pathlib import Path

from vlm.errors import ConfigError


def user_path(name: str | os.PathLike[str]) -> Path:
    """As in a shell, a `~` that names no user stays. `Path.expanduser` raises."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def evident_encoding(start: bytes) -> str | None:
    """By a byte order mark, or by where UTF-16's zero bytes fall. UTF-8's mark is still there after decoding."""
    # Without a mark, json takes the first letter to be ASCII.
    if (marked := json.detect_encoding(start)) in ("utf-8-sig", "utf-16", "utf-32"):
        return marked.removesuffix("-sig")
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) // 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def read_text(path: Path) -> str:
    """With plain line ends. It reads once, so the file may be a pipe."""
    try:
        data = user_path(path).read_bytes()
        text = data.decode(evident_encoding(data) or "utf-8")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ConfigError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8")
    return re.sub(r"\r\n?", "\n", text.lstrip("\ufeff"))
