"""Parquet files, a few rows at a time. Only this module needs pyarrow."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vlm.batch.tables.table import Record, Table, as_text, size_of, unique_names, valid_unicode
from vlm.errors import ConfigError

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError:
    raise ConfigError("Parquet files need pyarrow: pip install pyarrow") from None

_READ_BYTES = 2**22
_GROUP_BYTES = 2**25
_GROUP_ROWS = 4096
_TYPES = {"integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_(), "binary": pa.binary()}


def open_parquet(path: Path) -> Table:
    with _opened(path) as file:
        schema, metadata = file.schema_arrow, file.metadata

    def records() -> Iterator[Record]:
        with _opened(path) as file:
            for number in range(file.num_row_groups):
                group = file.metadata.row_group(number)
                rows = min(256, 1 + _READ_BYTES * group.num_rows // (group.total_byte_size + 1))
                for batch in file.iter_batches(rows, row_groups=[number], use_threads=False):
                    for index, cells in enumerate(zip(*map(_values, batch.columns), strict=True)):
                        yield Record(cells, arrow=batch.slice(index, 1))

    return Table(unique_names(schema.names), records, path.parent, arrow_schema=schema, length=metadata.num_rows)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        # Unless it is given a buffer, pyarrow reads a whole row group at once.
        with path.open("rb") as raw, pq.ParquetFile(raw, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise ConfigError(f"cannot read {path} as Parquet: {error}") from None


def _values(column: Any) -> list[Any]:
    """An Arrow column as Python values, with text for those that Python cannot hold."""
    try:
        return column.to_pylist()
    except (ValueError, OverflowError):
        return [_value(scalar) for scalar in column]


def _value(scalar: Any) -> Any:
    try:
        return scalar.as_py()
    except UnicodeDecodeError:
        return scalar.as_buffer().to_pybytes().decode(errors="backslashreplace")
    except (ValueError, OverflowError):  # Python has no nanoseconds, and no year 10000
        if isinstance(scalar, pa.StructScalar):
            return {name: _value(item) for name, item in scalar.items()}
        if isinstance(scalar, pa.ListScalar):
            return _values(scalar.values)
        return scalar.cast(pa.string()).as_py()


def write_parquet(
    path: Path,
    table: Table,
    names: Sequence[str],
    kinds: Sequence[str],
    rows: Iterable[tuple[Record, list[Any]]],
    may_omit: Collection[int],
) -> None:
    """Write the output. `names` and `kinds` (JSON types) describe the columns that follow the table's own."""
    own_kinds = table.kinds or ["string"] * len(table.columns)
    own = pa.schema([("", _TYPES.get(kind, pa.string())) for kind in own_kinds])
    own = own if table.arrow_schema is None else table.arrow_schema
    fields = [
        field.with_name(valid_unicode(name)).with_nullable(field.nullable or index in may_omit)
        for index, (field, name) in enumerate(zip(own, table.columns, strict=True))
    ]
    fields += [pa.field(name, _TYPES.get(kind, pa.string())) for name, kind in zip(names, kinds, strict=True)]
    schema = pa.schema(fields, own.metadata)
    with path.open("wb") as raw, pq.ParquetWriter(raw, schema) as writer:
        for group in _row_groups(rows):
            records, added = zip(*group, strict=True)
            if table.arrow_schema is None:
                arrays = list(map(_array, zip(*(record.cells for record in records), strict=True), own_kinds))
            else:
                arrays = _arrow_columns(records)
            arrays += [_array(cells, kind) for cells, kind in zip(zip(*added, strict=True), kinds, strict=True)]
            writer.write_table(pa.Table.from_arrays(arrays, schema=schema))


def _arrow_columns(records: Sequence[Record]) -> list[Any]:
    table = pa.Table.from_batches([record.arrow for record in records])
    for index in {index for record in records for index in record.omitted}:
        null = pa.nulls(1, table.field(index).type)
        cells = [null if index in record.omitted else record.arrow.column(index) for record in records]
        table = table.set_column(index, table.field(index), pa.chunked_array(cells))
    return table.combine_chunks().columns


def _array(cells: Sequence[Any], kind: str) -> Any:
    if kind in _TYPES:
        return pa.array(cells, _TYPES[kind])
    return pa.array([None if cell is None else valid_unicode(as_text(cell)) for cell in cells], pa.string())


def _row_groups(rows: Iterable[tuple[Record, list[Any]]]) -> Iterator[list[tuple[Record, list[Any]]]]:
    group, size = [], 0
    for record, added in rows:
        group.append((record, added))
        size += size_of(record.cells) + size_of(added)
        if len(group) == _GROUP_ROWS or size > _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group
