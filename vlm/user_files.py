"""The paths and text files that users name."""

import os
import re
from pathlib import Path

from vlm.errors import ConfigError

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")


def user_path(name: str | os.PathLike[str]) -> Path:
    """Expand `~` as a shell does: one that names no user stays, where `Path.expanduser` would raise."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def read_text(path: Path) -> str:
    """A Unicode text file, with plain line ends and no byte order mark. It is read once, so it may be a pipe."""
    try:
        data = user_path(path).read_bytes()
        # Text may begin as a binary format does, such as with "PAR1".
        text = data.decode(detect_encoding(data) or "utf-8")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise ConfigError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8")
    return re.sub(r"\r\n?", "\n", text.lstrip("\ufeff"))


def detect_encoding(sample: bytes, otherwise: str = "utf-8") -> str | None:
    """UTF-8, UTF-16, UTF-32 or `otherwise`. None if the sample looks binary."""
    import chardet  # takes 0.1 s, which `vlm serve` should not pay for `user_path`

    encoding = chardet.detect(
        sample,
        max_bytes=len(sample) + 1,
        include_encodings=(*_UNICODE, otherwise),
        no_match_encoding=otherwise,
        compat_names=False,
    )["encoding"]
    return "utf-8" if encoding in ("ascii", "utf-8-sig") else encoding
