"""Chooses between transformers' files and Mistral's, in a repository that may hold both."""

from pathlib import Path

from vlm.checkpoint.files import has_weights, on_the_hub, weight_files
from vlm.checkpoint.spec import Layout
from vlm.config import EngineConfig
from vlm.errors import ConfigError

CONFIG_FILES: dict[Layout, str] = {"hf": "config.json", "mistral": "params.json"}


def weight_layout(config: EngineConfig, folder: Path) -> Layout:
    if config.load_format in ("hf", "mistral"):
        return "hf" if config.load_format == "hf" else "mistral"
    has_config, has_params = ((folder / name).is_file() for name in CONFIG_FILES.values())
    if not has_params:
        return "mistral" if not has_weights(folder, "hf") and has_weights(folder, "mistral") else "hf"
    wants_hf = config.config_format == "hf" or (config.load_format == "safetensors" and has_config)
    order: tuple[Layout, Layout] = ("hf", "mistral") if wants_hf else ("mistral", "hf")
    # A copy that is already here saves downloading the other.
    for layout in order:
        if has_weights(folder, layout):
            return layout
    # Many fine-tunes keep their parent's params.json, but not its layout.
    for layout in order if has_config else ():
        if on_the_hub(config, folder, weight_files(folder, layout)[0]):
            return layout
    # An unfinished copy, so that the error names what it lacks.
    begun = (layout for layout in order if any((folder / name).is_file() for name in weight_files(folder, layout)))
    return next(begun, order[0])


def config_layout(config: EngineConfig, folder: Path, weights: Layout) -> Layout:
    """Either config describes either copy of the weights."""
    other: Layout = "hf" if weights == "mistral" else "mistral"
    wanted = [weights, other] if config.config_format == "auto" else [config.config_format]
    for layout in wanted:
        if (folder / CONFIG_FILES[layout]).is_file():
            return layout
    raise ConfigError(f"{config.model} has no " + " or ".join(CONFIG_FILES[layout] for layout in wanted))
