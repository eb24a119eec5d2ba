"""Finds a checkpoint's files, on disk or on the hub."""

import json
import re
import socket
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from vlm.config import EngineConfig
from vlm.errors import ConfigError

_INDEX = "model.safetensors.index.json"
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "tokenizer.model.v*"]


class _Unseen(tqdm):
    """The small files are checked at every start, and a bar for that is noise."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object in any Unicode encoding, or an empty one if there is no such file."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return content


def weight_files(folder: Path) -> list[str]:
    """Only what the index names: a repository may hold a second copy of the weights."""
    return sorted(set(read_json(folder / _INDEX).get("weight_map", {}).values())) or ["model.safetensors"]


def mistral_tokenizer_file(folder: Path) -> str | None:
    """Tekken if it is there, else the latest version of the SentencePiece model."""
    if (folder / "tekken.json").is_file():
        return "tekken.json"
    matches = [re.fullmatch(r"tokenizer\.model\.v(\d+)(m\d+)?", path.name) for path in folder.iterdir()]
    return max(((int(match[1]), match[0]) for match in matches if match), default=(0, None))[1]


def fetch_settings(config: EngineConfig) -> Path:
    """The model's folder, with at least its configs and tokenizer in it."""
    return _fetch(config, _SMALL_FILES, tqdm_class=_Unseen)


def fetch_weights(config: EngineConfig, folder: Path) -> None:
    names = weight_files(folder)
    if not all((folder / name).is_file() for name in names):
        _fetch(config, names, commit=folder.name)
    for name in names:
        if not (folder / name).is_file():
            raise ConfigError(f"{config.model} has no {name}; weights are read from safetensors files only")


def local_folder(config: EngineConfig, folder: str) -> Path:
    """This machine's copy of the model that the driver, perhaps on another machine, has in `folder`."""
    path = Path(folder)
    if path.is_dir() and all((path / name).is_file() for name in weight_files(path)):
        return path
    # The hub's cache names a model's folder after its commit.
    if path.parent.name == "snapshots" and re.fullmatch(r"[0-9a-f]{40}", path.name) and _names_hub_model(config):
        try:
            path = _fetch(config, _SMALL_FILES, commit=path.name, tqdm_class=_Unseen)
            fetch_weights(config, path)
        except ConfigError as error:
            raise ConfigError(f"the node {socket.gethostname()} lacks {folder}: {error}") from None
        return path
    raise ConfigError(
        f"the node {socket.gethostname()} lacks the folder {folder}, or the weights in it; "
        "put the model at that path on every node, or name a model on the hub"
    )


def _names_hub_model(config: EngineConfig) -> bool:
    return not config.model.startswith((".", "/", "~"))


def _fetch(config: EngineConfig, patterns: list[str], commit: str | None = None, **options: Any) -> Path:
    path = Path(config.model).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists() or not _names_hub_model(config):
        raise ConfigError(f"the model {config.model!r} is not a folder")

    try:
        folder = snapshot_download(
            config.model,
            revision=commit or config.revision,
            cache_dir=config.download_dir,
            allow_patterns=patterns,
            ignore_patterns=["*/*"],
            **options,
        )
    except Exception as error:  # the hub's, its HTTP client's and the disk's share no base class
        cause = " ".join(str(error).split())
        raise ConfigError(f"the model {config.model!r} is not a folder, and the hub did not give it: {cause}") from None
    return Path(folder)
