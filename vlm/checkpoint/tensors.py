"""Reads a checkpoint's tensors from safetensors files, under transformers' names, and checks each one."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vlm.checkpoint.files import weight_files
from vlm.checkpoint.headers import Entry, file_entries, refuse_cut_off
from vlm.checkpoint.mistral import renamer
from vlm.checkpoint.spec import CheckpointFormat
from vlm.errors import ConfigError
from vlm.parallel.scales import OPTIONAL_SCALES
from vlm.parallel.stored import STORED_TYPES

# Old checkpoints store rotary frequencies, which the config decides. Stacked experts join a scale's name to theirs.
_OPTIONAL = re.compile(rf"(^|\.)(\w+_proj_)?({'|'.join(['inv_freq', *OPTIONAL_SCALES])})$")


class StoredTensors:
    """A TensorSource of meta tensors. The model asks for them by transformers' names, whatever the layout."""

    def __init__(self, entries: list[Entry], weights_format: CheckpointFormat = "hf") -> None:
        rename = renamer(entry.name for entry in entries) if weights_format == "mistral" else str
        self.entries: Mapping[str, Entry] = {rename(entry.name): entry for entry in entries}
        self._modules = {name[:end] for name in self.entries for end, letter in enumerate(name) if letter == "."}
        self.unread = {entry.name for entry in entries if not _OPTIONAL.search(entry.name)}

    def __contains__(self, name: str) -> bool:
        return name in self.entries or name in self._modules

    def read(self, name: str, shape: tuple[int, ...] | None) -> Tensor:
        if (entry := self.entries.get(name)) is None:
            raise ConfigError(f"the checkpoint has no tensor {name}")
        if entry.kind not in STORED_TYPES:
            known = ", ".join(STORED_TYPES)
            raise ConfigError(f"the tensor {entry.name} is stored as {entry.kind}; these are read: {known}")
        if shape not in (None, entry.shape):
            needed = list(shape or ())
            raise ConfigError(f"the tensor {entry.name} has shape {list(entry.shape)}, but the config needs {needed}")
        self.unread.discard(entry.name)
        return torch.empty(entry.shape, dtype=STORED_TYPES[entry.kind], device="meta")


class Checkpoint(StoredTensors):
    """A TensorSource. As a context, it shows progress."""

    def __init__(self, folder: Path, weights_format: CheckpointFormat = "hf", *, show_progress: bool) -> None:
        super().__init__(
            [entry for file in weight_files(folder, weights_format) for entry in file_entries(folder, file)],
            weights_format,
        )
        refuse_cut_off(folder, self.entries.values())
        self._folder = folder
        self._checked: set[str] = set()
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
        like = super().read(name, shape)
        self._progress.advance(self._task, unread - len(self.unread))
        entry = self.entries[name]
        path = self._folder / entry.file
        try:
            if entry.file not in self._checked:
                with safe_open(path, "pt"):  # which checks that the header's offsets fit its shapes and the file
                    self._checked.add(entry.file)
            return _mapped(path, entry.end, like)
        except (SafetensorError, OSError, RuntimeError) as error:
            raise ConfigError(f"cannot read the tensor {entry.name} from {path}: {error}") from None


def _mapped(path: Path, end: int, like: Tensor) -> Tensor:
    """A mapping for each tensor: the pages read leave memory with it, so loading never holds two copies.

    safetensors would parse the whole header each time, and quantized experts put tens of thousands of tensors in one.
    """
    start = end - like.nbytes
    raw = torch.from_file(str(path), shared=False, size=end, dtype=torch.uint8)[start:]
    return (raw.clone() if start % like.element_size() else raw).view(like.dtype).view(like.shape)
