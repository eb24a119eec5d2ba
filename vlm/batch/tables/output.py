"""The columns that a job adds to each row."""

import json
import logging
from collections.abc import Sequence
from typing import Any

from vlm.batch.rows import Outcome
from vlm.batch.tables.schema import field_kinds
from vlm.batch.tables.table import distinct

logger = logging.getLogger(__name__)

_FIXED = ["reply", "finish_reason", "error"]


class ReplyColumns:
    def __init__(self, schema: dict[str, Any] | None, input_columns: Sequence[str]) -> None:
        self._fields = {} if schema is None else field_kinds(schema)
        fixed = distinct(_FIXED, input_columns)
        self.names = [*distinct(list(self._fields), [*input_columns, *fixed]), *fixed]
        self.kinds = [*self._fields.values(), *("string" for _ in fixed)]
        for wanted, name in zip([*self._fields, *_FIXED], self.names, strict=True):
            if name != wanted:
                logger.info("there is already a column %r, so the new one is %r", wanted, name)

    def cells(self, outcome: Outcome) -> list[Any]:
        """With a schema, `reply` keeps the raw text whenever the fields do not hold all of it."""
        choice = (outcome.body.get("choices") or [{}])[0]
        text, finish_reason = outcome.text, choice.get("finish_reason")
        parsed = _parsed(text) if self._fields and finish_reason != "length" else {}
        held = {name: value for name, value in parsed.items() if _fits(value, self._fields.get(name))}
        whole = held and len(held) == len(parsed)
        return [*map(held.get, self._fields), None if whole else text, finish_reason, outcome.error]


def _parsed(text: str | None) -> dict[str, Any]:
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
