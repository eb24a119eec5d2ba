"""A folder or a table as the source of a job."""

import hashlib
import logging
import os
import sqlite3
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

from vlm.batch.rows import Body, Outcome, Row, Source, digest_of, size_and_mtime
from vlm.batch.store import journal_path
from vlm.batch.tables.delimited import open_delimited
from vlm.batch.tables.detection import detect_image_columns
from vlm.batch.tables.images import (
    Image,
    holds_bytes,
    images_in,
    is_base64_image,
    is_image_name,
    name_image_in,
    open_folder,
)
from vlm.batch.tables.output import ReplyColumns, write_csv, write_jsonl
from vlm.batch.tables.request import Sampling, Schema, Template, request_fields
from vlm.batch.tables.table import (
    Record,
    Table,
    as_json,
    as_text,
    find_column,
    fold_name,
    quote_names,
    size_of,
    temporary_database,
    valid_unicode,
)
from vlm.errors import ConfigError, RequestError
from vlm.user_files import user_path

logger = logging.getLogger(__name__)
_DELIMITED = (".csv", ".tsv", ".tab", ".txt")
_PARQUET = (".parquet", ".pq")
_OUTPUTS = (".csv", ".tsv", ".jsonl", ".ndjson", *_PARQUET)
_USUAL_NAMES = ("id", "image", "path", "file", "filename", "url")  # help to tell a CSV file's header from a title
_SAMPLE_ROWS = 64


def table_source(
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    prompt: str | Path | None = None,
    schema: Schema | None = None,
    sampling_params: Sampling | None = None,
    *,
    system_prompt: str | Path | None = None,
    image_columns: str | Sequence[str] | None = None,
    id_column: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
) -> Source:
    """Ask `prompt` of each row. Whatever is wrong with the job as a whole is a `ConfigError` here.

    A prompt that is a `Path` is read from that file. `image_columns=[]` says that there are no images.
    """
    input, output = user_path(input).absolute(), user_path(output).absolute()
    if output.suffix.lower() not in _OUTPUTS:
        raise ConfigError(f"the output {output} must end in .csv, .tsv, .jsonl or .parquet")
    if output.suffix.lower() in _PARQUET:
        import vlm.batch.tables.parquet  # noqa: F401  (without pyarrow, fail before the work and not after it)
    if prompt is None:
        raise ConfigError("a folder or a table needs a prompt, such as --prompt 'Describe this image.'")
    templates = {} if system_prompt is None else {"system": Template(system_prompt, "system prompt")}
    templates["user"] = Template(prompt, "prompt")
    fields = request_fields(sampling_params, schema)
    if isinstance(image_columns, str):
        image_columns = [image_columns]
    named = [*templates["user"].names, *(image_columns or ()), id_column or "id", *_USUAL_NAMES]
    files = [file for file in (prompt, system_prompt, schema) if isinstance(file, Path)]
    table = _open(input, delimiter, encoding, set(map(fold_name, named)), [output, journal_path(output), *files])
    if input.is_dir():
        if image_columns is not None and not image_columns:
            raise ConfigError("--no-images is for tables, and the input is a folder of images")
        image_columns, id_column = image_columns or table.columns, id_column or table.columns[0]
    return _TableSource(table, [input, *files], output, templates, fields, image_columns, id_column)


def _open(
    path: Path, delimiter: str | None, encoding: str | None, expected: Collection[str], own_files: list[Path]
) -> Table:
    try:
        path.stat()
        if path.is_file() and path.suffix.lower() in _DELIMITED:
            table = open_delimited(path, delimiter, encoding, expected)
            if images := [name for name in table.columns if is_image_name(name) or is_base64_image(name)]:
                raise ConfigError(
                    f"{path} begins with the image {quote_names(images[:1])}; add a line that names the columns"
                )
            return table
        if not (path.is_dir() or (path.is_file() and path.suffix.lower() in _PARQUET)):
            raise ConfigError(f"the input {path} must be a folder, or a .csv, .tsv or .parquet file")
        if delimiter is not None or encoding is not None:
            raise ConfigError(f"--delimiter and --encoding are for a CSV input, and {path} is not one")
        if path.is_dir():
            return open_folder(path, own_files)
    except OSError as error:
        raise ConfigError(f"cannot read the input {path}: {error.strerror}") from None
    from vlm.batch.tables.parquet import open_parquet

    return open_parquet(path)


class _TableSource:
    def __init__(
        self,
        table: Table,
        inputs: list[Path],
        output: Path,
        templates: dict[str, Template],
        fields: dict[str, Any],
        image_columns: Sequence[str] | None,
        id_column: str | None,
    ) -> None:
        self.inputs, self.output = inputs, output
        self._table, self._fields = table, fields
        columns = table.columns
        self._messages = {role: template.bind(columns) for role, template in templates.items()}
        self._images = self._choose_images(image_columns)
        id_index = _detect_id_column(columns) if id_column is None else find_column(id_column, columns, "--id-column")
        self._row_ids = _RowIds(table, id_index)
        schema = fields.get("structured_outputs", {}).get("json")
        self._replies = ReplyColumns(schema, columns)
        self.settings = {
            "prompt": templates["user"].text,
            "system_prompt": templates["system"].text if "system" in templates else None,
            "schema": schema,
            "image_columns": [columns[index] for index in self._images],
            **fields,
        }
        if schema is not None:
            self.settings["structured_outputs"] = fields["structured_outputs"] | {"json": None}

    @property
    def skipped(self) -> int:
        return self._table.skipped.total()

    def count(self) -> int:
        return sum(1 for _ in self._table.records()) if self._table.length is None else self._table.length

    def rows(self) -> Iterator[Row]:
        for row_id, cells_digest, record in self._row_ids:
            problem, images = record.problem, []
            try:
                images = self._images_of(record)
            except RequestError as error:
                problem = problem or str(error)
            digest = digest_of(cells_digest, problem, [size_and_mtime(image) for image in images])
            body = partial(self._body, record, images, problem)
            reword = partial(name_image_in, images=images, folder=self._table.folder)
            yield Row(row_id, digest, body, record, size=size_of(record.cells), reword=reword)

    def write(self, results: Iterator[tuple[Row, Outcome]], path: Path) -> None:
        table, replies = self._table, self._replies
        rows = ((row.payload, replies.cells(outcome)) for row, outcome in results)
        names, flat = [*table.columns, *replies.names], ([*record.cells, *added] for record, added in rows)
        suffix = self.output.suffix.lower()
        if suffix in _PARQUET:
            from vlm.batch.tables.parquet import write_parquet

            write_parquet(path, table, replies.names, replies.kinds, rows)
        elif suffix in _DELIMITED:
            # A spreadsheet that saves with semicolons does not split at commas.
            write_csv(path, names, flat, "\t" if suffix == ".tsv" else ";" if table.delimiter == ";" else ",")
        else:
            write_jsonl(path, names, flat)

    def _choose_images(self, names: Sequence[str] | None) -> list[int]:
        columns = self._table.columns
        in_prompt = {piece for pieces in self._messages.values() for piece in pieces if isinstance(piece, int)}
        sample = [] if self.inputs[0].is_dir() else list(islice(self._table.records(), _SAMPLE_ROWS))
        for index in in_prompt:
            if any(holds_bytes(record.cells[index]) for record in sample):
                raise ConfigError(f"the prompt names {columns[index]!r}, which holds bytes; images come before it")
        if names is not None:
            return [find_column(name, columns, "--image-column") for name in names]
        found = detect_image_columns(self._table, sample, in_prompt)
        if sample and not (found or in_prompt):
            raise ConfigError(
                "every row would ask the same: no column looks like images, and the prompt names none as {name}; "
                f"the columns are {quote_names(columns)}; see --image-column and --no-images"
            )
        logger.info("image column: %s", quote_names(columns[index] for index in found) or "none")
        return found

    def _images_of(self, record: Record) -> list[Image]:
        columns, folder = self._table.columns, self._table.folder
        images = [image for index in self._images for image in images_in(record.cells[index], columns[index], folder)]
        if self._images and not images:
            raise RequestError(f"the row has no image in {quote_names(columns[index] for index in self._images)}")
        return images

    def _body(self, record: Record, images: list[Image], problem: str | None) -> Body:
        if problem:
            raise RequestError(valid_unicode(problem))
        texts = {
            role: valid_unicode("".join(as_text(record.cells[p]) if isinstance(p, int) else p for p in pieces))
            for role, pieces in self._messages.items()
        }
        if not (images or texts["user"].strip()):
            raise RequestError("the row's prompt is empty")
        parts = [{"type": "image_url", "image_url": {"url": image}} for image in images]
        content = texts | {"user": [*parts, {"type": "text", "text": texts["user"]}]}
        return {"messages": [{"role": role, "content": value} for role, value in content.items()], **self._fields}


class _RowIds:
    """Ids that hold when other rows come, go or move.

    A row is known by its id column. If that is empty, or shared with a different row, it is known by its cells.
    """

    def __init__(self, table: Table, id_column: int | None) -> None:
        self._table = table
        self._id_column = id_column

    def __iter__(self) -> Iterator[tuple[str, str, Record]]:
        """Each row's id, the digest of its cells, and the row."""
        count = "INSERT INTO seen VALUES (?, 1) ON CONFLICT (name) DO UPDATE SET copies = copies + 1 RETURNING copies"
        with temporary_database("seen (name TEXT PRIMARY KEY, copies)") as database:
            for record in self._table.records():
                digest, given = self._digest(record), self._given(record)
                name = f"id:{given}" if given and self._is_unambiguous(given) else f"row:{digest}"
                # Equal rows can stand in for each other, so it does not matter which of them gets which number.
                [(copy,)] = database.execute(count, (name,))
                yield name if copy == 1 else f"{copy}:{name}", digest, record

    def _digest(self, record: Record) -> str:
        """A digest of the cells. Neither the order of the columns nor a new, empty one changes it."""
        cells = zip(self._table.columns, record.cells, strict=True)
        return digest_of(sorted((name, as_json(cell, _sha256)) for name, cell in cells if cell not in ("", None)))

    def _given(self, record: Record) -> str:
        return "" if self._id_column is None else valid_unicode(as_text(record.cells[self._id_column], _sha256))

    def _is_unambiguous(self, given: str) -> bool:
        return not self._ids.execute("SELECT 1 FROM ids WHERE id = ? AND digest IS NULL", (given,)).fetchall()

    @cached_property
    def _ids(self) -> sqlite3.Connection:
        """A table of the given ids. The digest is NULL where different rows share one."""
        note = "INSERT INTO ids VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET digest = NULL WHERE digest != ?"
        with ExitStack() as stack:
            database = stack.enter_context(temporary_database("ids (id TEXT PRIMARY KEY, digest)"))
            for record in self._table.records():
                digest = self._digest(record)
                database.execute(note, (self._given(record), digest, digest))
            weakref.finalize(self, stack.pop_all().close)
        return database


def _detect_id_column(columns: list[str]) -> int | None:
    found = [index for index, name in enumerate(columns) if fold_name(name) in ("id", "custom id")]
    return found[0] if len(found) == 1 else None


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
