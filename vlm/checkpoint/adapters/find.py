"""Finds the base model and the adapter that the options name, on disk or on the hub."""

from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from vlm.checkpoint.adapters.config import CONFIG_FILE, AdapterConfig
from vlm.checkpoint.files import CONFIG_FILES, fetch_settings, has_weights
from vlm.config import EngineConfig
from vlm.errors import ConfigError
from vlm.user_files import user_path

NAME_THE_BASE = "name the base as the model, and the adapter with --lora-modules NAME=PATH"


class Located(NamedTuple):
    config: EngineConfig  # whose `model` and `revision` name what is in the folder
    folder: Path  # with at least the configs and the tokenizer


def find_model(config: EngineConfig) -> tuple[Located, Located | None]:
    """The base, and any adapter. No weight is fetched."""
    model = Located(config, fetch_settings(config))
    holds_adapter = _holds_adapter(model)
    if module := config.lora_module:
        adapter = _named_adapter(replace(config, model=module.path, revision=None))
        if not holds_adapter:
            return model, adapter
        if adapter.folder != model.folder:
            raise _two_adapters(config.model, module.path)
    if not holds_adapter:
        return model, None
    # As in transformers, a folder on disk is its own base if it has one, and a repository on the hub never is.
    if user_path(config.model).is_dir() and (has_weights(model.folder, "hf") or has_weights(model.folder, "mistral")):
        return model, model
    return _base_of(model), model


def _holds_adapter(model: Located) -> bool:
    name, folder = model.config.model, model.folder
    if (folder / CONFIG_FILE).is_file():
        return True
    if weights := sorted(folder.glob("adapter_model.*")):
        raise ConfigError(f"{name} has {weights[0].name}, but not the {CONFIG_FILE} that says how to apply it")
    if not any((folder / file).is_file() for file in CONFIG_FILES.values()):
        inner = sorted(path.parent.name for path in folder.glob(f"*/{CONFIG_FILE}"))
        if inner:
            raise ConfigError(f"{name} has adapters only in its folders; name one of them: {', '.join(inner)}")
    return False


def _named_adapter(config: EngineConfig) -> Located:
    try:
        adapter = Located(config, fetch_settings(config))
    except ConfigError as error:
        raise ConfigError(f"cannot find the adapter in lora_modules: {error}") from None
    if not _holds_adapter(adapter):
        raise ConfigError(f"{config.model}, in lora_modules, has no {CONFIG_FILE}")
    return adapter


def _base_of(adapter: Located) -> Located:
    name, settings = adapter.config.model, AdapterConfig.read(adapter.folder)
    if not settings.base_model_name_or_path:
        raise ConfigError(f"the {CONFIG_FILE} of {name} has no base_model_name_or_path; {NAME_THE_BASE}")
    config = replace(adapter.config, model=settings.base_model_name_or_path, revision=settings.revision)
    try:
        base = Located(config, fetch_settings(config))
    except ConfigError as error:
        raise ConfigError(f"cannot find the base of the adapter {name}: {error}; {NAME_THE_BASE}") from None
    if base.folder != adapter.folder and _holds_adapter(base):
        raise _two_adapters(config.model, name)
    return base


def _two_adapters(first: str, second: str) -> ConfigError:
    return ConfigError(f"only one adapter is served, but {first} holds one and {second} is another")
