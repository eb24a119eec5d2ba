"""Reads tensors from safetensors files."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from rich.console import Console
from rich.progress import Progress
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vlm.checkpoint.files import local_folder, weight_files
from vlm.checkpoint.spec import Layout, ModelSpec
from vlm.checkpoint.tensors import StoredTensors, file_entries
from vlm.config import EngineConfig
from vlm.errors import ConfigError
from vlm.models.dummy import DummyTensors


def open_weights(
    config: EngineConfig, spec: ModelSpec, *, show_progress: bool
) -> AbstractContextManager["Checkpoint | DummyTensors"]:
    if config.load_format == "dummy":
        return nullcontext(DummyTensors(spec))
    return Checkpoint(local_folder(config, spec.folder, spec.layout), spec.layout, show_progress=show_progress)


class Checkpoint(StoredTensors):
    """A TensorSource. As a context, it shows progress."""

    def __init__(self, folder: Path, layout: Layout = "hf", *, show_progress: bool) -> None:
        super().__init__(
            [entry for file in weight_files(folder, layout) for entry in file_entries(folder, file)], layout
        )
        self._folder = folder
        console = Console(stderr=True)
        self._progress = Progress(console=console, transient=True, disable=not (show_progress and console.is_terminal))
        self._task = self._progress.add_task("Loading weights", total=len(self.unread))

    def __enter__(self) -> "Checkpoint":
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def read(self, name: str, shape: tuple[int, ...] | None) -> Tensor:
        unread = len(self.unread)
        super().read(name, shape)
        self._progress.advance(self._task, unread - len(self.unread))
        entry = self.entries[name]
        path = self._folder / entry.file
        try:
            # A mapping for each tensor: the pages read leave memory with it, so loading never holds two copies.
            with safe_open(path, "pt") as file:
                return file.get_tensor(entry.name)
        except (SafetensorError, OSError) as error:
            raise ConfigError(f"cannot read {path}, which may be cut short: {error}") from None
