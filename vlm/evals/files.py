"""Reading JSON as people save it, and writing files whole."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlm.errors import ConfigError, VLMError
from vlm.user_files import read_text


def read_objects(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of a JSON list or of JSON Lines, each after its place for use in messages."""
    text, decoder, space = read_text(path), json.JSONDecoder(), re.compile(r"\S")
    position = number = 0
    while start := space.search(text, position):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise ConfigError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
        except (ValueError, RecursionError):
            raise ConfigError(f"{path} has a value that is too long or too deeply nested") from None
        for item in value if isinstance(value, list) else [value]:
            number += 1
            if not isinstance(item, dict):
                raise ConfigError(f"{path}, record {number}: not a JSON object")
            yield f"{path}, record {number}", item


def write_json(path: Path, value: Any) -> None:
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        temporary.write_text(json.dumps(value, indent=2) + "\n")
        temporary.replace(path)
    except OSError as error:
        temporary.unlink(missing_ok=True)
        raise VLMError(f"cannot write {path}: {error.strerror}") from None
