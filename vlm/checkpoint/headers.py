"""A checkpoint's shapes and types, from the headers of its files on disk or on the hub."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import HfApi

from vlm.checkpoint.files import weight_files, weights_format
from vlm.checkpoint.tensors import Entry, StoredTensors, file_entries
from vlm.config import EngineConfig
from vlm.errors import ConfigError
from vlm.user_files import user_path

_HUB_TIMEOUT = 10


class NoHeadersError(ConfigError):
    """The weight files are neither on disk nor within reach."""


def stored_shapes(config: EngineConfig, folder: Path) -> StoredTensors:
    layout = weights_format(config, folder)
    with ThreadPoolExecutor(8) as pool:
        files = list(pool.map(lambda name: _entries(config, folder, name), weight_files(folder, layout)))
    return StoredTensors([entry for entries in files for entry in entries], layout)


def _entries(config: EngineConfig, folder: Path, name: str) -> list[Entry]:
    if (folder / name).is_file():
        return file_entries(folder, name)
    if user_path(config.model).is_dir():
        raise NoHeadersError(f"there is no {name}")
    try:
        # A snapshot's folder is named after its commit.
        file = HfApi().parse_safetensors_file_metadata(config.model, name, revision=folder.name, timeout=_HUB_TIMEOUT)
    except Exception as error:  # the hub's and its HTTP client's share no base class
        raise NoHeadersError(f"the hub did not give the header of {name}: {' '.join(str(error).split())}") from None
    return [Entry(name, key, tuple(tensor.shape), tensor.dtype) for key, tensor in file.tensors.items()]
