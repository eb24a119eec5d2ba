"""CSV and TSV files, as spreadsheets and people save them."""

import csv
import io
import logging
import re
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from vlm.batch.tables.table import Record, Table, fold_name, unique_names
from vlm.errors import ConfigError
from vlm.user_files import detect_encoding

logger = logging.getLogger(__name__)

_SAMPLE_ROWS = 50
_MAX_CELL = 2**25  # room for a data URL; also how far a quote that is never closed is followed
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)
_NO_ROW = re.compile(rf"{_SEP_LINE.pattern}|```\w*\s*", re.IGNORECASE)  # a table pasted from a chat has fences
_BINARY = {b"PK\x03\x04": "a workbook or ZIP file", b"\xd0\xcf\x11\xe0": "a workbook", b"\x1f\x8b": "a gzip file"}
_UNDECODED = re.compile("[\udc80-\udcff]")  # what "surrogateescape" makes of a bad byte
# Almost any bytes decode as Windows-1252. These are signs that the result would be garbled.
_NOT_WESTERN = re.compile(
    r"[\x80-\xff]{5}"  # a word in another script
    r"|[\x81\x8d\x8f\x90\x9d]"  # unassigned
    # Common UTF-8 sequences, but not those that a capital such as Ã or Å spells when punctuation follows it.
    r"|(?<![A-Z\xc0-\xde])[\xc2\xc3\xd0\xd1][\x80-\xbf]|[a-z][\xc4\xc5][\x80-\xbf]|\xe2[\x80\x82][\x80-\xbf]|\xf0\x9f"
    r"|(?<![A-Za-z])[\xe3-\xe7][\x80-\xbf]{2}"
)


class _Line(NamedTuple):
    number: int
    cells: list[str]
    problem: str | None = None

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


@dataclass(frozen=True)
class _File:
    path: Path
    encoding: str
    delimiter: str = ","
    spaced: bool = False  # typed as "a, b, c"

    def text(self) -> Iterator[str]:
        try:
            with self.path.open(encoding=self.encoding, errors="surrogateescape", newline="") as file:
                # Joined files have a byte order mark at each seam, and old tools end a file with Ctrl-Z.
                yield from (line.lstrip("\ufeff") for line in file if line != "\x1a")
        except UnicodeError as error:
            raise ConfigError(f"{self.path} is not valid {self.encoding}: {error}") from None

    def lines(self) -> Iterator[_Line]:
        """The rows that are not blank. A stray quote spoils its own line, and does not swallow those after it."""
        rest = enumerate(self.text(), 1)
        again: deque[tuple[int, str]] = deque()  # lines to parse again, after a stray quote ran over them
        taken: list[tuple[int, str]] = []  # the lines of the row being parsed

        def feed() -> Iterator[str]:
            while line := again.popleft() if again else next(rest, None):
                if taken or not _NO_ROW.fullmatch(line[1]):
                    taken.append(line)
                    yield line[1]

        while True:
            try:
                for cells in csv.reader(feed(), delimiter=self.delimiter, skipinitialspace=self.spaced, strict=True):
                    if (line := _Line(taken[0][0], cells)).filled:
                        yield line
                    taken.clear()
                return
            except csv.Error as error:
                number, text = taken[0]
                again.extendleft(reversed(taken[1:]))
                taken.clear()
                too_long = "field limit" in str(error)
                problem = "a quote that is not closed where its cell ends" + too_long * ", or a cell that is too long"
                yield _Line(number, text.rstrip("\r\n").split(self.delimiter), problem)

    def sample(self) -> list[_Line]:
        return list(islice(self.lines(), _SAMPLE_ROWS))


def open_delimited(path: Path, delimiter: str | None, encoding: str | None, expected: Collection[str]) -> Table:
    """Open a CSV or TSV file. A line with one of the `expected` names (see `fold_name`) is taken for the header."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL))
    file = _File(path, _encoding_of(path) if encoding is None else _checked_encoding(encoding))
    if delimiter is None:
        file = _detect_delimiter(file, expected)
    else:
        file = replace(file, delimiter=_parse_delimiter(delimiter))
    if not (sample := file.sample()):
        raise ConfigError(f"{path} is empty; its first line must name the columns")
    start = _header_index(sample, expected)
    header = sample[start]
    if start:
        logger.warning("%s: the lines above line %d are taken for a title, and left out", path, header.number)
    if len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:]):
        file = replace(file, spaced=True)
        sample = file.sample()
        header = sample[start]
    if problem := _problem(header, len(header.cells), file.encoding):
        raise ConfigError(f"{path}: the header, {problem}")
    names = [name.strip() for name in header.cells]
    while not names[-1] and not any("".join(line.cells[len(names) - 1 :]).strip() for line in sample[start:]):
        names.pop()
    columns = unique_names([name or f"column_{number}" for number, name in enumerate(names, 1)])

    def records() -> Iterator[Record]:
        for line in islice(file.lines(), start + 1, None):
            cells = line.cells[: len(columns)] + [""] * (len(columns) - len(line.cells))
            yield Record(cells, _problem(line, len(columns), file.encoding))

    return Table(columns, records, path.parent, file.delimiter)


def _encoding_of(path: Path) -> str:
    """The detected encoding. Refuses a file that is not text, or that it would garble."""
    with path.open("rb") as file:
        start = file.read(4096)
    for signature, kind in _BINARY.items():
        if start.startswith(signature):
            raise ConfigError(f"{path} is {kind}, not text; save it as UTF-8 text")
    # Bytes with zeros, as UTF-16 has, cannot be split into lines before they are decoded.
    encoding = detect_encoding(start if b"\0" in start else _first_non_ascii(path), otherwise="cp1252")
    remedy = "name its encoding with --encoding, or save it as UTF-8"
    if encoding is None or (encoding == "cp1252" and any(map(_NOT_WESTERN.search, _non_ascii_lines(path)))):
        raise ConfigError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text; {remedy}")
    if encoding == "cp1252":
        logger.warning("%s is not UTF-8, so it is read as Windows-1252; if that is wrong, %s", path, remedy)
    return encoding


def _first_non_ascii(path: Path) -> bytes:
    """The non-ASCII bytes of the first lines that have any. A damaged row further on then spoils only itself."""
    runs: list[str] = []
    for line in _non_ascii_lines(path):
        runs += re.findall(r"[\x80-\xff]+", line)
        if sum(map(len, runs)) > 2:  # two bytes may be valid UTF-8 by chance
            break
    return "".join(f"{run} " for run in runs).encode("latin-1")


def _non_ascii_lines(path: Path) -> Iterator[str]:
    """The lines that have a byte over 127, with one character for each byte."""
    with path.open(encoding="latin-1") as file:
        yield from (line for line in file if not line.isascii())


def _checked_encoding(name: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(), encoding=name).encoding
    except (LookupError, ValueError):
        raise ConfigError(f"unknown encoding {name!r}; some are utf-8, utf-16, cp1251 and shift_jis") from None


def _problem(line: _Line, width: int, encoding: str) -> str | None:
    problems = [line.problem] if line.problem else []
    if "".join(line.cells[width:]).strip():
        problems.append(f"{len(line.cells)} cells for {width} columns; the extra ones are {line.cells[width:]}")
    if any(_UNDECODED.search(cell) for cell in line.cells if not cell.isascii()):
        problems.append(f"bytes that are not {encoding}")
    return f"line {line.number} has {', and '.join(problems)}" if problems else None


def _parse_delimiter(delimiter: str) -> str:
    delimiter = "\t" if delimiter.lower() in ("tab", "\\t") else delimiter
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ConfigError(f"the delimiter must be 'tab' or one character other than a quote, not {delimiter!r}")
    return delimiter


def _detect_delimiter(file: _File, expected: Collection[str]) -> _File:
    if declared := _SEP_LINE.fullmatch(next(file.text(), "")):
        return replace(file, delimiter=_parse_delimiter(declared[1]))

    def fit(candidate: _File) -> tuple[float, int, int]:
        """How many of the rows are as wide as the header, how many names are expected ones, and the width."""
        if not (sample := candidate.sample()):
            return 0, 0, 0
        header, *rows = sample[_header_index(sample, expected) :]
        if header.problem or len(header.cells) == 1:
            return 0, 0, 0
        even = sum(len(row.cells) == len(header.cells) and not row.problem for row in rows)
        known = sum(fold_name(name) in expected for name in header.cells)
        return (even + 1) / (len(rows) + 1), known, len(header.cells)

    delimiters = "\t,;|" if file.path.suffix.lower() in (".tsv", ".tab") else ",;\t|"
    return max((replace(file, delimiter=delimiter) for delimiter in delimiters), key=fit)


def _header_index(sample: list[_Line], expected: Collection[str]) -> int:
    """Where the header is. Lines of one cell are a title if the rest are wider and they name no expected column."""
    for index, line in enumerate(sample):
        if line.filled > 1 or not line.cells[0].strip():
            rest = sample[index:]
            return index if len(rest) > 1 and sum(row.filled > 1 for row in rest) >= 0.8 * len(rest) else 0
        if fold_name(line.cells[0]) in expected:
            return index
    return 0
