"""Parsers for the values of flags."""

import json
import re
from argparse import ArgumentTypeError
from decimal import Decimal
from typing import Any

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def size(text: str) -> int:
    """An integer, with an optional unit: 1k is 1000 and 1K is 1024."""
    if match := re.fullmatch(r"([+-]?\d[\d_]*(?:\.\d+)?)([kmgKMG]?)", text.strip()):
        value = Decimal(match[1]) * _UNITS[match[2]]
        if value == int(value):
            return int(value)
    raise ArgumentTypeError(f"{text!r} is not a whole number, such as 4096, 4K (4096) or 4k (4000)")


def positive(text: str) -> int:
    if (value := size(text)) < 1:
        raise ArgumentTypeError(f"{text!r} is less than 1")
    return value


def boolean(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ArgumentTypeError(f"{text!r} is not true or false")
    return word in ("true", "yes", "on", "1")


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def json_object(text: str) -> dict[str, Any]:
    """A JSON object, or the older `image=5,video=0`."""
    if re.fullmatch(r"\s*\w+\s*=[^,]+(,\s*\w+\s*=[^,]+)*", text):
        pairs = (pair.split("=", 1) for pair in text.split(","))
        return {key.strip(): json_or_text(value) for key, value in pairs}
    if not isinstance(value := json_or_text(text), dict):
        raise ArgumentTypeError(f"""{text!r} is not a JSON object, such as '{{"key": 5}}'""")
    return value
