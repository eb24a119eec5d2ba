"""Finds the files of a split, in a folder or on the hub."""

import re
from dataclasses import dataclass
from pathlib import Path

from vlm.errors import ConfigError
from vlm.evals.benchmarks import SUBJECTS
from vlm.user_files import user_path

VARIANTS = {"standard-10": "standard (10 options)", "standard-4": "standard (4 options)", "vision": "vision"}
SPLIT_SIZES = {"mmmu": {"validation": 900, "dev": 150, "test": 10500}, "mmmu-pro": {"test": 1730}}
_HUB_NAMES = {"mmmu": "MMMU/MMMU", "mmmu-pro": "MMMU/MMMU_Pro"}


@dataclass(frozen=True)
class Selection:
    benchmark: str
    split: str
    variant: str | None = None
    """A key of VARIANTS, for MMMU-Pro."""
    subjects: list[str] | None = None
    limit: int | None = None


@dataclass(frozen=True)
class Located:
    origin: str
    """A path, or a hub name and commit."""
    files: list[Path]


def locate(selection: Selection, data: str | None, cache_dir: str | None = None) -> Located:
    name = data or _HUB_NAMES[selection.benchmark]
    path = user_path(name)
    if data and path.is_file():
        if selection.variant and path.parent.name in set(VARIANTS.values()) - {VARIANTS[selection.variant]}:
            raise ConfigError(f"{path} is not of the variant {selection.variant}; see --variant")
        return Located(str(path.resolve()), [path])
    if data and path.is_dir():
        origin = str(path.resolve())
    elif re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and path.suffix.lower() not in (".parquet", ".jsonl"):
        path = _download(name, selection, cache_dir)
        origin = f"{name}@{path.name}"
    else:
        raise ConfigError(f"--data {name} is not a folder, a file or the name of a hub dataset")

    files = [file for file in sorted(path.resolve().glob("*")) + _below(path.resolve()) if _wanted(file, selection)]
    if not files and (path / "questions.jsonl").is_file():
        files = [path / "questions.jsonl"]
    if not files:
        wanted = f" for {VARIANTS[selection.variant]}" if selection.variant else ""
        wanted += f" for {', '.join(selection.subjects)}" if selection.subjects else ""
        raise ConfigError(f"{origin} has no {selection.split}-*.parquet files{wanted}")
    return Located(origin, files)


def _below(folder: Path) -> list[Path]:
    """Fixed depths, since `rglob` does not enter linked folders. Hidden ones hold download caches."""
    found = (file for depth in range(2, 5) for file in folder.glob("/".join(["*"] * depth)))
    return sorted(file for file in found if not any(part.startswith(".") for part in file.relative_to(folder).parts))


def _wanted(file: Path, selection: Selection) -> bool:
    if not re.fullmatch(rf"{selection.split}([-_].*)?\.parquet", file.name, re.IGNORECASE):
        return False
    folder = file.parent.name
    if folder in VARIANTS.values():
        return folder == VARIANTS.get(selection.variant or "")
    return not selection.subjects or folder not in SUBJECTS or folder in selection.subjects


def _download(name: str, selection: Selection, cache_dir: str | None) -> Path:
    import huggingface_hub

    # lmms-lab/MMMU keeps all subjects together, in data/.
    folders = [VARIANTS[selection.variant]] if selection.variant else [*(selection.subjects or SUBJECTS), "data"]
    patterns = [f"{folder}/{selection.split}-*.parquet" for folder in folders]
    try:
        return Path(
            huggingface_hub.snapshot_download(name, repo_type="dataset", allow_patterns=patterns, cache_dir=cache_dir)
        )
    except Exception as error:  # the hub's, its HTTP client's and the disk's share no base class
        raise ConfigError(
            f"{name} is not a folder, and the hub did not give it; --data takes a folder of its Parquet files. {error}"
        ) from None
