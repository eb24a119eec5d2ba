"""A job reads its input several times, so a download or a pipe is first copied to a temporary file."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urlsplit

from vlm.errors import ConfigError, VLMError
from vlm.user_files import user_path


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


@contextmanager
def readable_again(name: str) -> Iterator[Path]:
    path = user_path(name)
    if name != "-" and not is_url(name):
        if not path.exists():
            raise ConfigError(f"the input {name} does not exist")
        if path.is_file() or path.is_dir():
            yield path
            return
    with tempfile.TemporaryDirectory(prefix="vlm-batch-") as folder:
        try:
            copy = Path(folder) / f"input{Path(urlsplit(name).path).suffix}"
            with copy.open("wb") as file:
                if is_url(name):
                    _download(name, file)
                elif name == "-":
                    shutil.copyfileobj(sys.stdin.buffer, file)
                else:
                    with path.open("rb") as pipe:
                        shutil.copyfileobj(pipe, file)
        except (OSError, ValueError) as error:
            raise VLMError(f"cannot copy the input to {folder}: {error}") from None
        yield copy


def _download(url: str, file: BinaryIO) -> None:
    import httpx

    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=60) as response:
            if not response.is_success:
                raise VLMError(f"cannot download the input: the server answered {response.status_code}")
            file.writelines(response.iter_bytes())
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise VLMError(f"cannot download the input: {error or type(error).__name__}") from None
