"""results.jsonl: a header, then one record for each question. Every later release must read every version."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from vlm.errors import ConfigError
from vlm.evals.records import Record, Run

FORMAT = "vlm-eval-results"
FORMAT_VERSION = 1
RESULTS = "results.jsonl"


def write_run(run: Run, path: Path) -> None:
    header = {"format": FORMAT, "format_version": FORMAT_VERSION, "total": len(run.records), "settings": run.settings}
    with path.open("w", encoding="utf-8") as file:
        for line in (header, *run.records):
            file.write(json.dumps(msgspec.to_builtins(line)) + "\n")


def parse_run(path: Path, header: dict[str, Any], lines: Iterable[tuple[str, dict[str, Any]]]) -> Run:
    version, settings = header.get("format_version"), header.get("settings")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ConfigError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}; upgrade vlm"
        )
    named = isinstance(settings, dict) and all(isinstance(settings.get(key), str) for key in ("benchmark", "protocol"))
    if version != FORMAT_VERSION or not named:
        raise ConfigError(f"{path} has a damaged header")
    records = []
    for place, line in lines:
        try:
            records.append(msgspec.convert(line, Record))
        except msgspec.ValidationError as error:
            raise ConfigError(f"{place}: {error}") from None
    if len(records) != header.get("total"):
        raise ConfigError(f"{path} has {len(records)} replies, but was written with {header.get('total')}")
    return Run(header["settings"], records)
