"""Finds a checkpoint's files, on disk or on the hub, and chooses between transformers' format and Mistral's."""

import json
import re
import socket
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

import huggingface_hub  # its names load at first use, which spares a rank a tenth of its start

from vlm.checkpoint import hub
from vlm.checkpoint.spec import CheckpointFormat
from vlm.config import EngineConfig
from vlm.errors import ConfigError
from vlm.user_files import user_path

CONFIG_FILES: dict[CheckpointFormat, str] = {"hf": "config.json", "mistral": "params.json"}
WeightsKind = CheckpointFormat | Literal["adapter"]
_WEIGHTS: dict[WeightsKind, str] = {
    "hf": "model.safetensors",
    "mistral": "consolidated.safetensors",
    "adapter": "adapter_model.safetensors",
}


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


def weight_files(folder: Path, weights_format: WeightsKind = "hf") -> list[str]:
    """Only what the index names: a repository may hold a second copy of the weights."""
    index = folder / f"{_WEIGHTS[weights_format]}.index.json"
    places = read_json(index).get("weight_map", {})
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise ConfigError(f"the weight_map of {index} must give a file name for each tensor")
    names = sorted(set(places.values()))
    for name in names:
        path = PureWindowsPath(name)  # which knows both kinds of slash, and drives
        if path.anchor or ".." in path.parts:
            raise ConfigError(f"{index} names {name!r}, which is outside the model's folder")
    return names or [_WEIGHTS[weights_format]]


def has_weights(folder: Path, weights_format: WeightsKind) -> bool:
    return all((folder / name).is_file() for name in weight_files(folder, weights_format))


def on_the_hub(config: EngineConfig, folder: Path, name: str) -> bool:
    """False also for a model on disk, and where the hub is out of reach."""
    if user_path(config.model).is_dir():
        return False
    try:
        return huggingface_hub.file_exists(config.model, name, revision=folder.name, token=config.hf_token)
    except Exception:  # a download will name the cause
        return False


def mistral_tokenizer_file(folder: Path) -> str | None:
    """Tekken if it is there, else the latest version of the SentencePiece model."""
    if (folder / "tekken.json").is_file():
        return "tekken.json"
    matches = [re.fullmatch(r"tokenizer\.model\.v(\d+)(m\d+)?", path.name) for path in folder.iterdir()]
    return max(((int(match[1]), match[0]) for match in matches if match), default=(0, None))[1]


def fetch_settings(config: EngineConfig, commit: str | None = None) -> Path:
    """The model's folder, with at least its configs and tokenizer in it."""
    if folder := _folder_on_disk(config):
        return folder
    folder = hub.download_settings(config, commit)
    if commit is None:
        hub.move_branch(config, folder, has_weights=any(has_weights(folder, kind) for kind in _WEIGHTS))
    return folder


def fetch_weights(config: EngineConfig, folder: Path, weights_format: WeightsKind = "hf") -> None:
    names = weight_files(folder, weights_format)
    if not has_weights(folder, weights_format) and not _folder_on_disk(config):
        hub.download(config, folder.name, names)
        if has_weights(folder, weights_format):
            hub.move_branch(config, folder, has_weights=True)
    for name in names:
        if not (folder / name).is_file():
            raise ConfigError(f"{config.model} has no {name}; weights are read from safetensors files only")


def local_folder(config: EngineConfig, folder: str, weights_format: WeightsKind = "hf") -> Path:
    """This machine's copy of the model that the driver, perhaps on another machine, has in `folder`."""
    path = Path(folder)
    if path.is_dir() and has_weights(path, weights_format):
        return path
    # The hub's cache names a model's folder after its commit.
    if path.parent.name == "snapshots" and hub.COMMIT.fullmatch(path.name) and _names_hub_model(config):
        try:
            path = fetch_settings(config, path.name)
            fetch_weights(config, path, weights_format)
        except ConfigError as error:
            raise ConfigError(f"the node {socket.gethostname()} lacks {folder}: {error}") from None
        return path
    raise ConfigError(
        f"the node {socket.gethostname()} lacks the folder {folder}, or the weights in it; "
        "put the model at that path on every node, or name a model on the hub"
    )


def _names_hub_model(config: EngineConfig) -> bool:
    return not config.model.startswith((".", "/", "~"))


def _folder_on_disk(config: EngineConfig) -> Path | None:
    """None for a model on the hub."""
    path = user_path(config.model)
    if path.is_dir():
        return path.resolve()
    if path.exists() or not _names_hub_model(config):
        raise ConfigError(f"the model {config.model!r} is not a folder")
    return None


def choose_weights_format(config: EngineConfig, folder: Path) -> CheckpointFormat:
    if config.load_format in ("hf", "mistral"):
        return "hf" if config.load_format == "hf" else "mistral"
    has_config, has_params = ((folder / name).is_file() for name in CONFIG_FILES.values())
    if not has_params:
        return "mistral" if not has_weights(folder, "hf") and has_weights(folder, "mistral") else "hf"
    wants_hf = config.config_format == "hf" or (config.load_format == "safetensors" and has_config)
    order: tuple[CheckpointFormat, CheckpointFormat] = ("hf", "mistral") if wants_hf else ("mistral", "hf")
    # A copy that is already here saves downloading the other.
    for weights_format in order:
        if has_weights(folder, weights_format):
            return weights_format
    # Many fine-tunes keep their parent's params.json, but not its layout.
    for weights_format in order if has_config else ():
        if on_the_hub(config, folder, weight_files(folder, weights_format)[0]):
            return weights_format
    # An unfinished copy, so that the error names what it lacks.
    begun = (
        candidate for candidate in order if any((folder / name).is_file() for name in weight_files(folder, candidate))
    )
    return next(begun, order[0])


def choose_config_format(config: EngineConfig, folder: Path, weights: CheckpointFormat) -> CheckpointFormat:
    """Either config describes either copy of the weights."""
    other: CheckpointFormat = "hf" if weights == "mistral" else "mistral"
    wanted = [weights, other] if config.config_format == "auto" else [config.config_format]
    for candidate in wanted:
        if (folder / CONFIG_FILES[candidate]).is_file():
            return candidate
    raise ConfigError(f"{config.model} has no " + " or ".join(CONFIG_FILES[candidate] for candidate in wanted))
