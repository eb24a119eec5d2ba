"""Splits a table's row into a row for each page of its PDF or TIFF."""

import logging
import re
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import groupby
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from vlm.batch.rows import digest_of, shortened, size_and_mtime
from vlm.batch.tables.images import Image, kind_of, name_of
from vlm.batch.tables.table import Record, Table, as_text, fold_name, temporary_database, unique_names, valid_unicode
from vlm.errors import ConfigError, RequestError
from vlm.media.documents import page_count
from vlm.media.pages import PageSelection, selected

logger = logging.getLogger(__name__)
Pages = str | int | Iterable[int]
_FILES_PER_LOG = 1000


class Piece(NamedTuple):
    """What one row of the job sees of a row of the table."""

    page: int | None = None  # if it is one page of one file
    selected: Mapping[int, int | str] = {}  # the "pages" of a request's part, by the file's place in the row
    problem: str | None = None
    paged: bool = False  # whether the row has a PDF or a TIFF of several pages


class Paging:
    """`pages` selects in every file. Without it, a table's own `page` column selects in each row."""

    def __init__(self, table: Table, pages: Pages | None, whole_files: bool) -> None:
        self._table, self._whole_files = table, whole_files
        self.given = pages is not None
        self._selection = None if pages is None else _parse_option(pages)
        own = [index for index, name in enumerate(table.columns) if fold_name(name) == "page"]
        self._own_column = own[0] if own else None
        self.column = unique_names(["page"], ["page", *table.columns] if own else [])[0]
        """The name of the column that the job adds."""
        self.first_page_only = False
        """As in the first release, whose jobs keep their rows."""
        self._counts = _PageCounts()

    def split(self, record: Record, files: Sequence[Image]) -> Iterator[Piece]:
        documents = {index: file for index, file in enumerate(files) if kind_of(file) in ("pdf", "tiff")}
        counts: dict[int, int | None] = {}  # None for a URL, which only the engine may fetch
        chosen: dict[int, int | str] = {}
        index = 0
        try:
            for index, file in documents.items():
                if isinstance(file, str):
                    counts[index] = None
                elif count := self._counts.of(file):
                    counts[index] = count
            if not counts or self.first_page_only:
                chosen = {index: 1 for index, count in counts.items() if count}
                yield Piece(selected=chosen, paged=bool(chosen))
                return
            selection = self._selection_for(record)
            for index, count in counts.items():
                numbers = selected(str(selection), count) if selection and count else range(1, (count or 0) + 1)
                if numbers and len(counts) == 1 and not self._whole_files:
                    yield from (Piece(number, {index: number}, paged=True) for number in numbers)
                    return
                if selection is not None:
                    chosen[index] = numbers[0] if len(numbers) == 1 else str(selection)
        except RequestError as error:
            problem = f"{name_of(files, index, self._table.folder)}: {error.cause}"
            yield Piece() if self.first_page_only else Piece(problem=problem, paged=True)
        else:
            yield Piece(selected=chosen, paged=bool(chosen) or any(counts.values()))

    def needs_column(self, record: Record, piece: Piece) -> bool:
        """Whether the output must say which page this is. It need not where the table's own cell does."""
        if self.first_page_only or self._whole_files or not piece.paged:
            return False
        return self._own_column is None or (piece.page is not None and self._own_cell(record) != str(piece.page))

    def _selection_for(self, record: Record) -> PageSelection | None:
        if self.given or not (cell := self._own_cell(record)):
            return self._selection
        try:
            return PageSelection.parse(cell)
        except RequestError:
            remedy = "rename that column" if self._whole_files else "pass --pages all"
            raise RequestError(
                f"the row's page is {shortened(cell, 40)!r}, not a number from 1 or a list such as 1-3,7; "
                f"if it is not meant to select pages, {remedy}"
            ) from None

    def _own_cell(self, record: Record) -> str:
        text = "" if self._own_column is None else as_text(record.cells[self._own_column]).strip()
        # pandas makes floats of a column of numbers that has gaps.
        return "" if text == "nan" else re.sub(r"^(\d+)\.0$", r"\1", text)


def _parse_option(pages: Any) -> PageSelection | None:
    if isinstance(pages, str) and pages.strip().lower() == "all":
        return None
    if isinstance(pages, Iterable) and not isinstance(pages, str):
        pages = ",".join(_as_ranges(pages))
    try:
        return PageSelection.parse(pages)
    except RequestError as error:
        raise ConfigError(f"--pages: {error.cause}") from None


def _as_ranges(pages: Iterable[Any]) -> Iterator[str]:
    """A run of numbers is one range, so that `range(1, 1001)` is within the limit on a selection's length."""
    for _, run in groupby(enumerate(pages), lambda at: int(at[1]) - at[0] if isinstance(at[1], Integral) else object()):
        first, *others = (page for _, page in run)
        yield f"{first}-{others[-1]}" if others else str(first)


class _PageCounts:
    """Counts each file's pages once, though a job reads its rows several times. On disk, so that memory stays flat."""

    def __init__(self) -> None:
        stack = ExitStack()
        self._database = stack.enter_context(temporary_database("counts (file PRIMARY KEY, pages, problem)"))
        weakref.finalize(self, stack.close)
        self._counted = 0

    def of(self, file: bytes | Path) -> int | None:
        """None for a TIFF of one page, and for a missing file, which the backend reports as it does an image."""
        stats = size_and_mtime(file)
        if isinstance(file, Path) and stats is None:
            return None
        key = digest_of(file, stats)
        found = self._database.execute("SELECT pages, problem FROM counts WHERE file = ?", (key,)).fetchone()
        if found is None:
            try:
                found = page_count(file), None
            except RequestError as error:
                found = None, valid_unicode(error.cause)
            self._database.execute("INSERT INTO counts VALUES (?, ?, ?)", (key, *found))
            self._counted += 1
            if self._counted % _FILES_PER_LOG == 0:
                logger.info("Counted the pages of %d files", self._counted)
        pages, problem = found
        if problem:
            raise RequestError(problem)
        return pages
