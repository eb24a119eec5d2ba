"""Reads slices of tensors from safetensors files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vlm.errors import ConfigError
from vlm.models.files import weight_files


class Checkpoint:
    """A TensorSource. As a context, it shows progress."""

    def __init__(self, folder: Path, *, show_progress: bool) -> None:
        self._files: dict[str, Path] = {}
        for name in weight_files(folder):
            with _opened(folder / name) as file:
                self._files |= dict.fromkeys(file.keys(), folder / name)
        self._modules = {name[:end] for name in self._files for end, letter in enumerate(name) if letter == "."}
        # Old checkpoints store rotary frequencies, which the config decides.
        self.unread = {name for name in self._files if not name.endswith("inv_freq")}
        console = Console(stderr=True)
        self._progress = Progress(console=console, transient=True, disable=not (show_progress and console.is_terminal))
        self._task = self._progress.add_task("Loading weights", total=len(self.unread))

    def __enter__(self) -> "Checkpoint":
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def __contains__(self, name: str) -> bool:
        return name in self._files or name in self._modules

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> Tensor:
        if name not in self._files:
            raise ConfigError(f"the checkpoint has no tensor {name}")
        # A mapping for each tensor: the pages read leave memory with it, so loading never holds two copies.
        with _opened(self._files[name]) as file:
            tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise ConfigError(f"the tensor {name} has shape {list(tensor.shape)}, but the config needs {list(shape)}")
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise ConfigError(f"the tensor {name} is stored as {tensor.dtype}; quantized weights are not supported")
        self.unread.discard(name)
        self._progress.advance(self._task)
        return tensor[index]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ConfigError(f"cannot read {path}, which may be cut short: {error}") from None
