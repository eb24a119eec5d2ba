"""Images on this machine's disk."""

import os
import stat
from contextlib import ExitStack
from pathlib import Path

from vlm.errors import ConfigError, RequestError
from vlm.user_files import user_path

MAX_FILE_BYTES = 256 * 2**20


def read_path(path: Path) -> bytes:
    """For a caller in this process, who may read anything and be told why not."""
    try:
        return _read(Path(os.path.realpath(path)))
    except (OSError, ValueError) as error:
        raise RequestError(f"cannot read the image {path}: {getattr(error, 'strerror', error)}") from None


class MediaFolder:
    """The one folder that `file:` URLs may name images in."""

    def __init__(self, folder: str) -> None:
        self._root = Path(os.path.realpath(user_path(folder)))
        if not folder or not self._root.is_dir():
            raise ConfigError(f"allowed_local_media_path must be a folder, and {folder!r} is not")

    def read(self, path: str) -> bytes:
        """Missing and forbidden files get one answer, so that a client cannot map the disk."""
        try:
            *folders, name = Path(os.path.realpath(path)).relative_to(self._root).parts
            with ExitStack() as opened:
                # Step by step and past no link, in case one has been put in since the path was resolved.
                parent = None
                for folder in (str(self._root), *folders):
                    parent = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
                    opened.callback(os.close, parent)
                return _read(name, parent)
        except RequestError:
            raise
        except (OSError, ValueError, RecursionError):
            raise RequestError("the URL names no readable file under allowed_local_media_path") from None


def _read(name: str | Path, folder: int | None = None) -> bytes:
    # Looked at first, because merely opening a device or a FIFO has effects; and again, in case it was swapped.
    _size(os.stat(name, dir_fd=folder, follow_symlinks=False))
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
    with os.fdopen(os.open(name, flags, dir_fd=folder), "rb") as file:
        return file.read(_size(os.fstat(file.fileno())))


def _size(status: os.stat_result) -> int:
    if not stat.S_ISREG(status.st_mode):
        raise OSError(0, "it is not a regular file")
    if status.st_size > MAX_FILE_BYTES:
        raise RequestError(f"the file is larger than {MAX_FILE_BYTES} bytes")
    return status.st_size
