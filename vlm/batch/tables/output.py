"""The output table: the columns that a job adds to each row, and the CSV and JSONL writers."""

import csv
import json
import logging
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from vlm.batch.rows import Outcome
from vlm.batch.tables.table import as_json, as_text, unique_names

logger = logging.getLogger(__name__)
_REPLY_COLUMNS = ["reply", "finish_reason", "error"]
# Some spreadsheets trim a cell before they look at it, and some take full-width signs for the plain ones.
_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f\ufeff\u200b]*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?[0-9]*[.,]?[0-9]+(?:[eE][+-]?[0-9]+)?")
_LONGEST_BINARY = 64  # a hash or a UUID is written out, and an image is not
_EXCEL_CELL = 32_767
# JSON allows these in a string, but many readers end a line at them.
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")


class ReplyColumns:
    """The schema's properties, `reply`, `finish_reason`, `error` and any `reasoning`, renamed if a name is taken."""

    def __init__(self, schema: dict[str, Any] | None, input_columns: Sequence[str], reasoning: bool = False) -> None:
        self._fields = {} if schema is None else _property_types(schema)
        self._reasoning = reasoning
        fixed = unique_names(_REPLY_COLUMNS, input_columns)
        self.names = [*unique_names(list(self._fields), [*input_columns, *fixed]), *fixed]
        # It is named last, so that a schema's own "reasoning" has the same name with any model.
        optional = ["reasoning"] * reasoning
        self.names += unique_names(optional, [*input_columns, *self.names])
        self.kinds = [*self._fields.values(), *("string" for _ in fixed + optional)]
        for wanted, name in zip([*self._fields, *_REPLY_COLUMNS, *optional], self.names, strict=True):
            if name != wanted:
                logger.info("there is already a column %r, so the new one is %r", wanted, name)

    def cells(self, outcome: Outcome) -> list[Any]:
        """A row's cells. With a schema, `reply` keeps the raw text whenever the fields do not hold all of it."""
        choice = (outcome.body.get("choices") or [{}])[0]
        text, finish_reason = outcome.text, choice.get("finish_reason")
        parsed = _json_object(text) if self._fields and not outcome.cut_off else {}
        held = {name: value for name, value in parsed.items() if _fits(value, self._fields.get(name))}
        whole = held and len(held) == len(parsed)
        cells = [*map(held.get, self._fields), None if whole else text, finish_reason, outcome.error]
        return [*cells, outcome.reasoning] if self._reasoning else cells


def _json_object(text: str | None) -> dict[str, Any]:
    try:
        value = json.loads(text or "")
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _fits(value: Any, kind: str | None) -> bool:
    """Whether a typed column can hold the value exactly."""
    if kind is None or value is None:
        return kind is not None
    if kind == "integer":
        return type(value) is int and -(2**63) <= value < 2**63
    if kind == "number":
        return type(value) is float or (type(value) is int and abs(value) <= 2**53)
    return kind != "boolean" or type(value) is bool


def _property_types(schema: dict[str, Any]) -> dict[str, str]:
    """The properties of a reply, each with its JSON type, or "any" if it may have several."""
    kinds: dict[str, set[str]] = {}
    for branch in _branches(schema, schema):
        properties = branch.get("properties")
        for name, member in properties.items() if isinstance(properties, dict) else ():
            kinds.setdefault(name, set()).update(*map(_types, _branches(member, schema)))
    return {name: _single_type(types - {"null"}) for name, types in kinds.items()}


def _single_type(types: set[str]) -> str:
    return "number" if types == {"integer", "number"} else min(types) if len(types) == 1 else "any"


def _types(branch: dict[str, Any]) -> list[str]:
    types = branch.get("type", [])
    return list(map(str, types)) if isinstance(types, list) else [str(types)]


def _branches(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """The schema, and those that it refers to or combines."""
    found = [schema] if isinstance(schema, dict) else []
    for branch in found:
        groups = [group for key in ("allOf", "anyOf", "oneOf") if isinstance(group := branch.get(key), list)]
        for member in [_resolve_ref(branch.get("$ref"), root), *chain(*groups)]:
            if isinstance(member, dict) and not any(member is seen for seen in found):
                found.append(member)
    return found


def _resolve_ref(reference: Any, root: Any) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    for key in reference.split("/")[1:]:
        root = root.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root


def write_csv(path: Path, names: Sequence[str], rows: Iterable[Sequence[Any]], delimiter: str) -> None:
    # Without the byte order mark, Excel takes UTF-8 for the system's code page.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL)
        long_cells = 0
        for row in chain([names], rows):
            cells = [_escape_formula(as_text(cell, _abbreviate_bytes)) for cell in row]
            long_cells += sum(len(cell) > _EXCEL_CELL for cell in cells)
            writer.writerow(cells)
    if long_cells:
        logger.warning("%d cells are written whole, but exceed Excel's limit of %d characters", long_cells, _EXCEL_CELL)


def write_jsonl(path: Path, names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        for row in rows:
            line = json.dumps(dict(zip(names, as_json(row), strict=True)), ensure_ascii=False)
            file.write(_LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", line) + "\n")


def _escape_formula(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) and (len(text) > 64 or not _NUMBER.fullmatch(text)) else text


def _abbreviate_bytes(content: bytes) -> str:
    return as_text(content) if len(content) <= _LONGEST_BINARY else f"<{len(content)} bytes>"
