"""The value of a cell as JSON and as text."""

import base64
import datetime
import json
import math
from collections.abc import Callable
from typing import Any


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def as_json(cell: Any, binary: Callable[[bytes], str] = _base64) -> Any:
    if cell is None or isinstance(cell, str | int) or (isinstance(cell, float) and math.isfinite(cell)):
        return cell
    if isinstance(cell, bytes):
        return binary(cell)
    if isinstance(cell, dict):
        return {key: as_json(item, binary) for key, item in cell.items()}
    if isinstance(cell, list | tuple):
        return [as_json(item, binary) for item in cell]
    return cell.isoformat() if isinstance(cell, datetime.date | datetime.time) else str(cell)


def as_text(cell: Any, binary: Callable[[bytes], str] = _base64) -> str:
    value = as_json(cell, binary)
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def valid_unicode(text: str) -> str:
    """Spell out the bytes of a file name or a cell that could not be decoded."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def size_of(cell: Any) -> int:
    if isinstance(cell, str | bytes):
        return len(cell)
    if isinstance(cell, dict | list | tuple):
        return sum(map(size_of, cell.values() if isinstance(cell, dict) else cell))
    return 8
