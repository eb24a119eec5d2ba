"""A prompt that names columns."""

import re
from collections.abc import Sequence
from pathlib import Path

from vlm.batch.tables.table import find_column
from vlm.errors import ConfigError
from vlm.user_files import read_text

_TOKEN = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
_HINT = "; write {{ and }} for literal braces"


class Template:
    def __init__(self, text: str | Path, what: str) -> None:
        self.text = read_text(text).strip() if isinstance(text, Path) else text
        if not isinstance(self.text, str) or not self.text.strip():
            raise ConfigError(f"the {what} must be text, and not empty")
        self._what = what
        self.names = [match[1] for match in _TOKEN.finditer(self.text) if match[1] is not None]

    def bind(self, columns: Sequence[str]) -> list[str | int]:
        """Literal text, and the numbers of the columns that go between."""
        pieces: list[str | int] = []
        end = 0
        for match in _TOKEN.finditer(self.text):
            pieces.append(self.text[end : match.start()])
            end = match.end()
            if match[1] is not None:
                pieces.append(find_column(match[1], columns, f"the {self._what}", _HINT))
            elif len(match[0]) == 2:
                pieces.append(match[0][0])
            else:
                raise ConfigError(f"the {self._what} has a lone {match[0]} at character {end}{_HINT}")
        return [*pieces, self.text[end:]]
