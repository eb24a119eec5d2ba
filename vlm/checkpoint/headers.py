"""A checkpoint's shapes and types, from the headers of its files on disk or on the hub."""

import json
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import huggingface_hub

from vlm.checkpoint.files import WeightsKind, weight_files
from vlm.checkpoint.hub import cause_of
from vlm.config import EngineConfig
from vlm.errors import ConfigError
from vlm.user_files import user_path

_HUB_TIMEOUT = 10
_LONGEST_HEADER = 100_000_000  # the format's own limit


class Entry(NamedTuple):
    file: str
    name: str  # as it is stored
    shape: tuple[int, ...]
    kind: str  # as safetensors spells it
    end: int = 0  # of its bytes in a file on disk


def refuse_unread(unread: set[str]) -> None:
    if unread:
        count, first = len(unread), min(unread)
        raise ConfigError(f"the checkpoint has {count} tensors that its config does not call for, such as {first}")


def refuse_cut_off(folder: Path, entries: Collection[Entry]) -> None:
    sizes = {file: (folder / file).stat().st_size for file in {entry.file for entry in entries}}
    if lost := [entry for entry in entries if entry.end > sizes[entry.file]]:
        first = min(lost, key=lambda entry: (entry.file, entry.end))
        raise ConfigError(
            f"{folder / first.file} is cut short: it ends in the tensor {first.name}, after {sizes[first.file]:,} bytes"
        )


def file_entries(folder: Path, file: str) -> list[Entry]:
    path = folder / file
    try:
        with path.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            if length > _LONGEST_HEADER:
                raise ValueError("it is not a safetensors file")
            header = json.loads(stream.read(length))
        header.pop("__metadata__", None)
        return [
            Entry(file, name, tuple(entry["shape"]), entry["dtype"], 8 + length + entry["data_offsets"][1])
            for name, entry in header.items()
        ]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ConfigError(f"cannot read the header of {path}: {error}") from None


class NoHeadersError(ConfigError):
    """The weight files are neither on disk nor within reach."""


def stored_entries(config: EngineConfig, folder: Path, weights_format: WeightsKind) -> list[Entry]:
    """The tensors of every weight file. No weight is downloaded."""
    with ThreadPoolExecutor(8) as pool:
        files = pool.map(lambda name: _entries(config, folder, name), weight_files(folder, weights_format))
        return [entry for entries in files for entry in entries]


def _entries(config: EngineConfig, folder: Path, name: str) -> list[Entry]:
    if (folder / name).is_file():
        return file_entries(folder, name)
    if user_path(config.model).is_dir():
        raise NoHeadersError(f"there is no {name}")
    try:
        # A snapshot's folder is named after its commit.
        file = huggingface_hub.HfApi().parse_safetensors_file_metadata(
            config.model, name, revision=folder.name, token=config.hf_token, timeout=_HUB_TIMEOUT
        )
    except Exception as error:  # the hub's and its HTTP client's share no base class
        raise NoHeadersError(f"the hub did not give the header of {name}: {cause_of(error)}") from None
    return [Entry(name, key, tuple(tensor.shape), tensor.dtype) for key, tensor in file.tensors.items()]
