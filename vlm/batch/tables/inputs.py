"""Opens whatever a job's input is as a `Table`."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from vlm.batch.tables.delimited import open_delimited
from vlm.batch.tables.folder import open_file, open_folder
from vlm.batch.tables.images import kind_of_cell
from vlm.batch.tables.iterable import open_iterable
from vlm.batch.tables.kinds import kind_of_file
from vlm.batch.tables.table import Table, quote_names
from vlm.errors import ConfigError

DELIMITED = (".csv", ".tsv", ".tab", ".txt")
PARQUET = (".parquet", ".pq")


def open_table(
    input: Path | Iterable[Any],
    delimiter: str | None,
    encoding: str | None,
    expected: Collection[str],
    own_files: Collection[Path] = (),
    file_types: Collection[str] | None = None,
) -> Table:
    """`expected` names help to tell a CSV file's header from a title. A folder's table leaves out `own_files`."""
    if not isinstance(input, Path):
        if delimiter is not None or encoding is not None or file_types is not None:
            raise ConfigError("delimiter, encoding and file_types are for files and folders, not for rows from Python")
        return open_iterable(input)
    try:
        input.stat()
        suffix = input.suffix.lower() if input.is_file() else None
        if file_types is not None and not input.is_dir():
            raise ConfigError(f"--file-types is for a folder, and {input} is not one")
        if suffix in DELIMITED:
            table = open_delimited(input, delimiter, encoding, expected)
            if files := [name for name in table.columns if kind_of_cell(name)]:
                raise ConfigError(
                    f"{input} begins with the file {quote_names(files[:1])}; add a line that names the columns"
                )
            return table
        if not (input.is_dir() or suffix in PARQUET or kind_of_file(input)):
            raise ConfigError(
                f"the input {input} must be a folder, or a .csv, .tsv or .parquet file, or a PDF, an image or a video"
            )
        if delimiter is not None or encoding is not None:
            raise ConfigError(f"--delimiter and --encoding are for a CSV input, and {input} is not one")
        if input.is_dir():
            return open_folder(input, own_files, file_types)
    except OSError as error:
        raise ConfigError(f"cannot read the input {input}: {error.strerror}") from None
    if suffix not in PARQUET:
        return open_file(input)
    from vlm.batch.tables.parquet import open_parquet

    return open_parquet(input)
