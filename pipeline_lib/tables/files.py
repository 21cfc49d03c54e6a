"""Read and write the tables' files. Equal rows give equal bytes."""

from collections.abc import Collection
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline_lib.console import format_bytes
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import atomic, check_format, write_text
from pipeline_lib.tables.lazy_table import LazyTable, Rows, lazy, unreadable
from pipeline_lib.tables.queries import completed
from pipeline_lib.utils.hardware import ram_bytes

FORMAT_VERSION = 2
ROW_BYTES = 800  # of RAM, in the stage that takes the most; see docs/large-datasets.md
_VERSION_KEY = b"reelmill.format_version"


def write_table(path: Path, rows: Rows, schema: pa.Schema) -> None:
    table = lazy(completed(rows, schema) if isinstance(rows, LazyTable) else completed(rows, schema)[schema.names])
    schema = schema.with_metadata({_VERSION_KEY: str(FORMAT_VERSION)})
    with atomic(path) as partial, pq.ParquetWriter(partial, schema) as writer:
        for batch in filter(len, table.arrow_batches(schema.names)):
            columns = [_without_nan(column) for column in batch.cast(schema).columns]
            writer.write_table(pa.table(columns, schema).combine_chunks())


def _without_nan(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """pandas reads both NaN and null as NaN, so only one of them may be written."""
    return pc.if_else(pc.is_nan(column), None, column) if pa.types.is_floating(column.type) else column


def open_table(path: Path, schema: pa.Schema, of_any_size: bool = False) -> LazyTable:
    """A table of this or an earlier release, with the schema's columns and types.

    One that no stage is to work on, but that is only compared or searched, may be `of_any_size`.
    """
    try:
        file = pq.ParquetFile(path)
    except (OSError, pa.ArrowInvalid) as error:
        raise unreadable(path, error) from error
    version = (file.schema_arrow.metadata or {}).get(_VERSION_KEY, b"0").decode()
    check_format(path, FORMAT_VERSION if version == "1" else version, FORMAT_VERSION)
    if not of_any_size:
        check_row_count(file.metadata.num_rows, f"{path} has")
    stored = pa.schema(field for field in schema if field.name in file.schema_arrow.names)
    return completed(LazyTable.on_disk(file, stored, path), schema).select(schema.names)


def read_table(path: Path, schema: pa.Schema, leave_out: Collection[str] = ()) -> pd.DataFrame:
    """A whole table, in memory."""
    return open_table(path, pa.schema(field for field in schema if field.name not in leave_out)).read()


def is_own_table(schema: pa.Schema) -> bool:
    return _VERSION_KEY in (schema.metadata or {})


def most_rows() -> int:
    """That a table may have on this machine."""
    return ram_bytes() // ROW_BYTES


def check_row_count(rows: int, subject: str, fix: str = "split the footage among several projects") -> None:
    """Refuse a table that a later stage would run out of memory on. `subject` comes before the number of rows."""
    if rows > most_rows():
        raise ReelmillError(
            f"{subject} {rows:,} rows, and this machine's {format_bytes(ram_bytes())} of RAM hold {most_rows():,}. "
            f"Run `dvc repro` on one with {format_bytes(rows * ROW_BYTES)} or more, or {fix}."
        )


def write_csv(path: Path, numbers: pd.DataFrame) -> None:
    """Write a CSV for `dvc plots`, which reads no Parquet."""
    write_text(path, numbers.to_csv(index=False, float_format="%.6g", lineterminator="\n"))
