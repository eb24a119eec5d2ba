"""A folder or a table as the source of a job."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from vlm.batch.rows import ROWS_VERSION, Body, Outcome, Row, digest_of, size_and_mtime
from vlm.batch.store import journal_path
from vlm.batch.tables.detection import detect_image_columns
from vlm.batch.tables.ids import RowIds, detect_id_column
from vlm.batch.tables.images import Image, holds_bytes, images_in, is_embedded, kind_of, name_image_in, part_for
from vlm.batch.tables.inputs import DELIMITED, PARQUET, open_table
from vlm.batch.tables.output import ReplyColumns, write_csv, write_jsonl
from vlm.batch.tables.pages import Pages, Paging, Piece
from vlm.batch.tables.request import Sampling, Schema, Template, request_fields
from vlm.batch.tables.table import Record, Table, as_text, find_column, fold_name, quote_names, size_of, valid_unicode
from vlm.errors import ConfigError, RequestError
from vlm.user_files import user_path

logger = logging.getLogger(__name__)
_OUTPUTS = (".csv", ".tsv", ".jsonl", ".ndjson", *PARQUET)
_USUAL_NAMES = ("id", "image", "path", "file", "filename", "url")  # help to tell a CSV file's header from a title
_SAMPLE_ROWS = 64


def table_source(
    input: str | os.PathLike[str] | Iterable[Mapping[str, Any]],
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
    pages: Pages | None = None,
    file_types: str | Sequence[str] | None = None,
    whole_files: bool = False,
) -> "TableSource":
    """Ask `prompt` of each row. Whatever is wrong with the job as a whole is a `ConfigError` here.

    A prompt that is a `Path` is read from that file. `image_columns=[]` says that there are no images.
    """
    origin = user_path(input).absolute() if isinstance(input, str | os.PathLike) else input
    output = user_path(output).absolute()
    if output.suffix.lower() not in _OUTPUTS:
        raise ConfigError(f"the output {output} must end in .csv, .tsv, .jsonl or .parquet")
    if output.suffix.lower() in PARQUET:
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
    file_types = [file_types] if isinstance(file_types, str) else file_types
    own_files = [output, journal_path(output), *files]
    table = open_table(origin, delimiter, encoding, set(map(fold_name, named)), own_files, file_types)
    if table.lists_files:
        if image_columns is not None and not image_columns:
            raise ConfigError("--no-images is for tables, and the input is a file or a folder of images")
        image_columns, id_column = image_columns or table.columns, id_column or table.columns[0]
    if pages is None and "pdf" in (file_types or ()):
        pages = "all"  # also in a job of the first release
    inputs = [origin, *files] if isinstance(origin, Path) else files
    return TableSource(table, inputs, output, templates, fields, image_columns, id_column, pages, whole_files)


class _Survey(NamedTuple):
    rows: int
    has_page_column: bool


class TableSource:
    """With `whole_files`, each row of the table is one request, which holds all of its selected pages."""

    def __init__(
        self,
        table: Table,
        inputs: list[Path],
        output: Path,
        templates: dict[str, Template],
        fields: dict[str, Any],
        image_columns: Sequence[str] | None,
        id_column: str | None,
        pages: Pages | None = None,
        whole_files: bool = False,
    ) -> None:
        self.inputs, self.output = inputs, output
        self._table, self._fields = table, fields
        self.columns = columns = table.columns
        self._paging = Paging(table, pages, whole_files)
        names = {fold_name(name) for template in templates.values() for name in template.names}
        self._page_in_prompt = not whole_files and fold_name(self._paging.column) in names
        known = [*columns, self._paging.column] if self._page_in_prompt else columns
        self._messages = {role: template.bind(known) for role, template in templates.items()}
        self._images = self._choose_images(image_columns)
        self._detected = image_columns is None and bool(self._images)
        id_index = detect_id_column(columns) if id_column is None else find_column(id_column, columns, "--id-column")
        self._row_ids = RowIds(table, id_index)
        self._has_reasoning = False
        self._schema = schema = fields.get("structured_outputs", {}).get("json")
        self.settings = {
            "prompt": templates["user"].text,
            "system_prompt": templates["system"].text if "system" in templates else None,
            "schema": schema,
            "image_columns": [columns[index] for index in self._images],
            ROWS_VERSION: 2,
            **fields,
        }
        if schema is not None:
            self.settings["structured_outputs"] = fields["structured_outputs"] | {"json": None}

    @property
    def skipped(self) -> int:
        return self._table.skipped.total()

    def expect_reasoning(self) -> None:
        self._has_reasoning = True

    def use_version_1_rows(self, settings: Body, stored: Body) -> Body:
        self._paging.first_page_only = not self._paging.given
        if self._detected and stored.get("image_columns") == []:
            logger.warning(
                "this job began without the files in %s, and goes on so; to send them, pass --overwrite",
                quote_names(settings["image_columns"]),
            )
            self._images = []
            return settings | {"image_columns": []}
        return settings

    def count(self) -> int:
        return self._survey.rows

    def rows(self) -> Iterator[Row]:
        for row_id, cells_digest, record in self._row_ids:
            images, problem = self._images_or_problem(record)
            digest = digest_of(cells_digest, problem, [size_and_mtime(image) for image in images])
            reword = partial(name_image_in, images=images, folder=self._table.folder)
            size, shown = size_of(record.cells), record
            for number, piece in enumerate(self._paging.split(record, [] if problem else images)):
                if number == 1:
                    shown = self._without_document(record)
                yield Row(
                    row_id if piece.page in (None, 1) else f"page {piece.page}:{row_id}",
                    digest if self._is_as_in_version_1(piece, images) else digest_of(digest, piece),
                    partial(self._body, record, images, piece, problem or piece.problem),
                    shown._replace(page=piece.page),
                    size=size,
                    reword=reword,
                )

    def write(self, results: Iterator[tuple[Row, Outcome]], path: Path) -> None:
        table = self._table
        page = [self._paging.column] if self._survey.has_page_column else []
        replies = ReplyColumns(self._schema, [*table.columns, *page], self._has_reasoning)
        added_names, kinds = [*page, *replies.names], ["integer"] * len(page) + replies.kinds
        rows = ((row.payload, [row.payload.page] * len(page) + replies.cells(outcome)) for row, outcome in results)
        names, flat = [*table.columns, *added_names], ([*record.cells, *added] for record, added in rows)
        suffix = self.output.suffix.lower()
        if suffix in PARQUET:
            from vlm.batch.tables.parquet import write_parquet

            write_parquet(path, table, added_names, kinds, rows, self._images if page else ())
        elif suffix in DELIMITED:
            # A spreadsheet that saves with semicolons does not split at commas.
            write_csv(path, names, flat, "\t" if suffix == ".tsv" else ";" if table.delimiter == ";" else ",")
        else:
            write_jsonl(path, names, flat)

    @cached_property
    def _survey(self) -> _Survey:
        """Counts the rows and their pages. Not done at once, since the journal says which rows the job has."""
        if not self._images and not self._page_in_prompt and not self._paging.given and self._table.length is not None:
            return _Survey(self._table.length, False)
        rows, paged, urls, has_column = 0, 0, 0, False
        for record in self._table.records():
            images, problem = self._images_or_problem(record)
            urls += any(isinstance(image, str) and kind_of(image) == "pdf" for image in images)
            for piece in self._paging.split(record, [] if problem else images):
                rows, paged = rows + 1, paged + piece.paged
                has_column = has_column or self._paging.needs_column(record, piece)
        if self._page_in_prompt and not paged:
            find_column(self._paging.column, self.columns, "the prompt", "; only PDFs and TIFFs have pages")
        if self._paging.first_page_only and paged:
            logger.warning(
                "this job was begun by a release that read only a file's first page, so it leaves out the later pages "
                "in %d rows; pass --pages all for a row for each page",
                paged,
            )
        if self._paging.given and not paged:
            logger.warning("there are no pages to select: no row has a PDF, or a TIFF of several pages")
        if urls:
            logger.warning("a PDF named by URL stays one row (%d here); use paths for a row for each page", urls)
        return _Survey(rows, has_column)

    def _is_as_in_version_1(self, piece: Piece, images: list[Image]) -> bool:
        """Whether the first release asked the same of the row, so that its answer holds. It read a TIFF's page 1."""
        first_of_tiff = piece.page == 1 and kind_of(images[min(piece.selected)]) == "tiff"
        return not piece.paged or self._paging.first_page_only or first_of_tiff

    def _without_document(self, record: Record) -> Record:
        """A document that the table itself holds is written once, and not again for each of its pages."""
        omitted = tuple(index for index in self._images if is_embedded(record.cells[index]))
        cells = [None if index in omitted else cell for index, cell in enumerate(record.cells)]
        return record._replace(cells=cells, omitted=omitted)

    def _choose_images(self, names: Sequence[str] | None) -> list[int]:
        columns = self._table.columns
        in_prompt = {piece for pieces in self._messages.values() for piece in pieces if isinstance(piece, int)}
        in_prompt.discard(len(columns))  # the page
        sample = [] if self._table.lists_files else list(islice(self._table.records(), _SAMPLE_ROWS))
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

    def _images_or_problem(self, record: Record) -> tuple[list[Image], str | None]:
        columns, folder = self._table.columns, self._table.folder
        try:
            images = [image for i in self._images for image in images_in(record.cells[i], columns[i], folder)]
        except RequestError as error:
            return [], record.problem or str(error)
        if self._images and not images:
            return [], record.problem or f"the row has no image in {quote_names(columns[i] for i in self._images)}"
        return images, record.problem

    def _body(self, record: Record, images: list[Image], piece: Piece, problem: str | None) -> Body:
        if problem:
            raise RequestError(valid_unicode(problem))
        cells = [*record.cells, piece.page]
        texts = {
            role: valid_unicode("".join(as_text(cells[p]) if isinstance(p, int) else p for p in pieces))
            for role, pieces in self._messages.items()
        }
        if not (images or texts["user"].strip()):
            raise RequestError("the row's prompt is empty")
        parts = [part_for(image, piece.selected.get(index)) for index, image in enumerate(images)]
        content = texts | {"user": [*parts, {"type": "text", "text": texts["user"]}]}
        return {"messages": [{"role": role, "content": value} for role, value in content.items()], **self._fields}
