"""Downloads from the hub into the cache that it shares with transformers, and finds a model there when offline.

Files are fetched by commit, so that a download never moves one of the cache's branches. `move_branch` does that.
"""

import logging
import re
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub  # its names load at first use, which spares a rank a tenth of its start

from vlm.config import EngineConfig
from vlm.errors import ConfigError

COMMIT = re.compile(r"[0-9a-f]{40}")
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "tokenizer.model.v*"]
# Without one of these that the repository has, answers would differ. transformers fetches them, but not all the rest.
_NEEDED_FILES = [
    *("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.*", "video_preprocessor_config.json"),
    *("adapter_config.json", "hf_quant_config.json", "quant_config.json", "quantize_config.json"),
]
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")


def download_settings(config: EngineConfig, commit: str | None = None) -> Path:
    """A snapshot with the configs and the tokenizer: the hub's latest, or the cache's if the hub does not give that."""
    from huggingface_hub.errors import OfflineModeIsEnabled, RevisionNotFoundError
    from huggingface_hub.utils.tqdm import tqdm

    class Unseen(tqdm):
        """The small files are checked at every start, and a bar for that is noise."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    revision = commit or config.revision or "main"
    try:
        return _snapshot(config, _commit_of(config, revision), _SMALL_FILES, tqdm_class=Unseen)
    except Exception as error:  # the hub's, its HTTP client's and the disk's share no base class
        if isinstance(error, RevisionNotFoundError) or not (folder := _cached(config, revision)):
            raise _not_given(config, error) from None
        if not (isinstance(error, OfflineModeIsEnabled) or huggingface_hub.constants.HF_HUB_OFFLINE):
            logging.getLogger("vlm").warning("Using the cached copy of %s: %s", config.model, cause_of(error))
        return folder


def download(config: EngineConfig, commit: str, names: list[str]) -> None:
    try:
        _snapshot(config, commit, names)
    except Exception as error:
        raise _not_given(config, error) from None


def move_branch(config: EngineConfig, snapshot: Path, *, has_weights: bool) -> None:
    """Point the cache's branch or tag at `snapshot`, unless that would take the weights from an offline start."""
    revision = config.revision or "main"
    if COMMIT.fullmatch(revision) or snapshot.parent.name != "snapshots":
        return
    ref = snapshot.parent.parent / "refs" / revision
    with suppress(OSError):  # the cache may be read-only
        if ref.exists():
            old = snapshot.with_name(ref.read_text().strip() or snapshot.name)
            if old != snapshot and not has_weights and any(path.suffix in _WEIGHT_SUFFIXES for path in old.glob("*")):
                return
            if ref.read_text() == snapshot.name:
                return
        ref.parent.mkdir(parents=True, exist_ok=True)
        partial = ref.with_name(f"{ref.name}.{uuid.uuid4().hex}.tmp")
        partial.write_text(snapshot.name)
        partial.replace(ref)


def cause_of(error: Exception) -> str:
    """On one line. A timeout has no message of its own."""
    return " ".join(str(error).split()) or type(error).__name__


def _commit_of(config: EngineConfig, revision: str) -> str:
    if COMMIT.fullmatch(revision):
        return revision
    return str(huggingface_hub.HfApi().model_info(config.model, revision=revision, token=config.hf_token).sha)


def _cached(config: EngineConfig, revision: str) -> Path | None:
    """The cache's snapshot, if it has one. Raises if that is known to lack a file that is needed."""
    try:
        folder = _snapshot(config, revision, [], local_files_only=True)
    except (OSError, ValueError):
        return None
    if (folder / "params.json").is_file():  # Mistral's layout has none of transformers' files
        return folder
    try:
        return _snapshot(config, revision, _NEEDED_FILES, local_files_only=True)
    except OSError as error:
        raise _not_given(config, error) from None


def _snapshot(config: EngineConfig, revision: str, patterns: list[str], **options: Any) -> Path:
    options |= {"cache_dir": config.download_dir, "token": config.hf_token, "ignore_patterns": ["*/*"]}
    return Path(huggingface_hub.snapshot_download(config.model, revision=revision, allow_patterns=patterns, **options))


def _not_given(config: EngineConfig, error: Exception) -> ConfigError:
    return ConfigError(f"the model {config.model!r} is not a folder, and the hub did not give it: {cause_of(error)}")
