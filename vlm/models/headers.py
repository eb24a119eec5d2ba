"""A checkpoint as shapes and types without values, from its files' headers or from its config alone."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from huggingface_hub import HfApi
from torch import Tensor

from vlm.config import EngineConfig
from vlm.errors import ConfigError
from vlm.models.files import weight_files

Header = dict[str, tuple[tuple[int, ...], str]]  # each tensor's shape, and its type as safetensors spells it

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_LONGEST_HEADER = 100_000_000  # the format's own limit
_HUB_TIMEOUT = 10


class NoHeadersError(ConfigError):
    """The weight files are neither on disk nor within reach."""


class StoredShapes:
    """A TensorSource of meta tensors, which refuses what loading would."""

    def __init__(self, config: EngineConfig, folder: Path) -> None:
        with ThreadPoolExecutor(8) as pool:
            headers = list(pool.map(lambda name: _header(config, folder, name), weight_files(folder)))
        self._tensors = {name: entry for header in headers for name, entry in header.items()}
        self._modules = {name[:end] for name in self._tensors for end, letter in enumerate(name) if letter == "."}
        self.unread = {name for name in self._tensors if not name.endswith("inv_freq")}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors or name in self._modules

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> Tensor:
        if name not in self._tensors:
            raise ConfigError(f"the checkpoint has no tensor {name}")
        stored, kind = self._tensors[name]
        if stored != shape:
            raise ConfigError(f"the tensor {name} has shape {list(stored)}, but the config needs {list(shape)}")
        if kind not in _FLOATS:
            raise ConfigError(f"the tensor {name} is stored as {kind}; quantized weights are not supported")
        self.unread.discard(name)
        return torch.empty(shape, dtype=_FLOATS[kind], device="meta")[index]


class AssumedShapes:
    """A TensorSource of meta tensors, which has whatever the config calls for."""

    def __init__(self, dtype: torch.dtype, *, tied: bool) -> None:
        self._dtype, self._tied = dtype, tied

    def __contains__(self, name: str) -> bool:
        return not (self._tied and name.endswith("lm_head"))

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> Tensor:
        return torch.empty(shape, dtype=self._dtype, device="meta")[index]


def _header(config: EngineConfig, folder: Path, name: str) -> Header:
    if (folder / name).is_file():
        return _file_header(folder / name)
    if Path(config.model).expanduser().is_dir():
        raise NoHeadersError(f"there is no {name}")
    try:
        # A snapshot's folder is named after its commit.
        file = HfApi().parse_safetensors_file_metadata(config.model, name, revision=folder.name, timeout=_HUB_TIMEOUT)
    except Exception as error:  # the hub's and its HTTP client's share no base class
        raise NoHeadersError(f"the hub did not give the header of {name}: {' '.join(str(error).split())}") from None
    return {key: (tuple(tensor.shape), tensor.dtype) for key, tensor in file.tensors.items()}


def _file_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > _LONGEST_HEADER:
                raise ValueError("it is not a safetensors file")
            entries = json.loads(file.read(length))
        return {key: (tuple(entry["shape"]), entry["dtype"]) for key, entry in entries.items() if key != "__metadata__"}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(f"cannot read the header of {path}: {error}") from None
