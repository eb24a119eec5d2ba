"""The paths and text files that users name."""

import json
import os
import re
from pathlib import Path

from vlm.errors import ConfigError


def user_path(name: str | os.PathLike[str]) -> Path:
    """As in a shell, a `~` that names no user stays. `Path.expanduser` raises."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def read_text(path: Path) -> str:
    """With plain line ends. It reads once, so the file may be a pipe."""
    try:
        data = user_path(path).read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ConfigError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8")
    return re.sub(r"\r\n?", "\n", text.lstrip("\ufeff"))
