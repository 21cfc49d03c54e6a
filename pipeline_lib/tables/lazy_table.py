"""Tables that are larger than memory: Arrow reads them from Parquet a row group at a time, and spills to disk.

A stage keeps a few numbers for each row, decides from them which rows go where, and streams the texts past.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import chain, count, pairwise
from typing import IO, Any, TypeAlias, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline_lib.errors import ReelmillError, first_line, naming
from pipeline_lib.utils.arrays import cuts_between, is_sorted

BATCH_ROWS = 2**17
_PLACE = "_place"

Names = Iterable[str] | None
"""Of columns. None is all of them."""


class _RowGroups:
    """An open Parquet file."""

    def __init__(self, file: pq.ParquetFile, name: object) -> None:
        self._file = file
        self._name = name
        sizes = [file.metadata.row_group(each).num_rows for each in range(file.num_row_groups)]
        self._starts = np.cumsum([0, *sizes])

    def gather(self, schema: pa.Schema, rows: np.ndarray, cuts: Sequence[int]) -> Iterator[pa.Table]:
        """For each pair of `cuts`, those of `rows`, which may be in any order."""
        if is_sorted(rows):  # So are none.
            return self._in_file_order(schema, (rows[first:stop] for first, stop in pairwise(cuts)))
        order = np.argsort(rows)
        parts = [order[first : first + BATCH_ROWS] for first in range(0, len(order), BATCH_ROWS)]
        batches = self._in_file_order(schema, (rows[places] for places in parts))
        placed = (batch.append_column(_PLACE, pa.array(places)) for batch, places in zip(batches, parts, strict=True))
        return map(_in_place_order, [pa.concat_tables(placed)] if len(cuts) == 2 else _partitioned(placed, cuts))

    def _in_file_order(self, schema: pa.Schema, batches: Iterable[np.ndarray]) -> Iterator[pa.Table]:
        number = None
        group = schema.empty_table()
        for rows in batches:
            bounds = np.searchsorted(rows, self._starts)
            parts = []
            for wanted in np.flatnonzero(np.diff(bounds)).tolist():
                if wanted != number:
                    number = wanted
                    group = self._read(wanted, schema)
                within = rows[bounds[wanted] : bounds[wanted + 1]] - self._starts[wanted]
                is_a_range = (np.diff(within) == 1).all()
                parts.append(group.slice(within[0], len(within)) if is_a_range else group.take(within))
            yield pa.concat_tables(parts or [schema.empty_table()])

    def _read(self, number: int, schema: pa.Schema) -> pa.Table:
        try:
            return self._file.read_row_group(number, schema.names, use_threads=False).cast(schema)
        except (OSError, pa.ArrowInvalid) as error:
            raise unreadable(self._name, error) from error


def unreadable(name: object, error: Exception) -> ReelmillError:
    return ReelmillError(f"{name} cannot be read ({first_line(error)}). Run `dvc repro`.")


def _partitioned(batches: Iterator[pa.Table], cuts: Sequence[int]) -> Iterator[pa.Table]:
    """The rows whose places lie between each pair of `cuts`.

    Each batch is written to a temporary Arrow file in pieces, one for each part, and each part reads its own back.
    """
    first_batch = next(batches)
    pieces: list[list[int]] = [[] for _ in cuts[1:]]
    numbers = count()
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with _naming_temporary_folder(), tempfile.TemporaryFile() as file:
        with pa.ipc.new_file(file, first_batch.schema, options=options) as writer:
            for batch in chain([first_batch], batches):
                batch = batch.sort_by(_PLACE)
                bounds = np.searchsorted(batch[_PLACE].to_numpy(), cuts)
                for own, (first, stop) in zip(pieces, pairwise(bounds), strict=True):
                    for piece in batch[first:stop].to_batches():
                        writer.write_batch(piece)
                        own.append(next(numbers))
        reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
        for own in pieces:
            yield pa.Table.from_batches(map(reader.get_batch, own), reader.schema)


def _in_place_order(batch: pa.Table) -> pa.Table:
    return batch.take(np.argsort(batch[_PLACE].to_numpy())).drop_columns(_PLACE)


def _naming_temporary_folder() -> AbstractContextManager[None]:
    return naming(f"{tempfile.gettempdir()} (TMPDIR)")


@dataclass(frozen=True)
class LazyTable:
    """Rows whose columns stay on disk until they are asked for. It never changes; its methods give new tables."""

    # Each column is its values, one value for all rows, or the type of a column that is in the file.
    _columns: dict[str, pa.ChunkedArray | pa.Scalar | pa.DataType]
    _length: int
    _file: _RowGroups | None = None
    _rows: np.ndarray | None = None  # of the file; None for all

    @classmethod
    def in_memory(cls, table: pa.Table) -> "LazyTable":
        return cls(dict(zip(table.column_names, table.columns, strict=True)), len(table))

    @classmethod
    def on_disk(cls, file: pq.ParquetFile, schema: pa.Schema, name: object) -> "LazyTable":
        """These columns of a file, as these types. A file of one batch is read at once."""
        columns = dict(zip(schema.names, schema.types, strict=True))
        table = cls(columns, file.metadata.num_rows, _RowGroups(file, name))
        if len(table) > BATCH_ROWS:
            return table
        with file:
            return cls.in_memory(table.arrow())

    def __len__(self) -> int:
        return self._length

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def __getitem__(self, name: str) -> pd.Series:
        """A whole column."""
        return self.read([name])[name]

    def read(self, names: Names = None) -> pd.DataFrame:
        """Whole columns."""
        return to_frame(self.arrow(names))

    def arrow(self, names: Names = None) -> pa.Table:
        return pa.concat_tables(self.arrow_batches(names))

    def batches(self, names: Names = None, cuts: Sequence[int] | None = None) -> Iterator[pd.DataFrame]:
        """As `arrow_batches`. Each frame's index is its rows' numbers in this table."""
        first = 0
        for batch in self.arrow_batches(names, cuts):
            frame = to_frame(batch)
            frame.index = pd.RangeIndex(first, first + len(batch))
            first += len(batch)
            yield frame

    def arrow_batches(self, names: Names = None, cuts: Sequence[int] | None = None) -> Iterator[pa.Table]:
        """The rows between each pair of `cuts`, which go from 0 to the length. An empty table has one batch."""
        columns = {name: self._columns[name] for name in (self._columns if names is None else names)}
        cuts = self.cuts() if cuts is None else cuts
        in_file = pa.schema({name: each for name, each in columns.items() if isinstance(each, pa.DataType)})
        stored = None
        if self._file and in_file.names:
            stored = self._file.gather(in_file, np.arange(len(self)) if self._rows is None else self._rows, cuts)
        for first, stop in pairwise(cuts):
            values = dict(zip(in_file.names, next(stored).columns, strict=True)) if stored else {}
            for name, column in columns.items():
                if isinstance(column, pa.Scalar):
                    values[name] = pa.repeat(column, stop - first)
                elif isinstance(column, pa.ChunkedArray):
                    values[name] = column[first:stop]
            yield pa.table({name: values[name] for name in columns})

    def cuts(self, batches: float = 1) -> list[int]:
        """The bounds of parts that are each as long as this many batches."""
        return [*range(0, max(1, len(self)), max(1, int(batches * BATCH_ROWS))), len(self)]

    def cuts_between(self, groups: np.ndarray) -> list[int]:
        """The bounds of batches that keep together the rows with equal values in the sorted `groups`."""
        return cuts_between(groups, BATCH_ROWS)

    def parts(self, batches: float) -> Iterator["LazyTable"]:
        """Its rows in turn, as many at a time as this many batches have."""
        return (self.take(np.arange(first, stop)) for first, stop in pairwise(self.cuts(batches)))

    def compute(self, function: Callable[[pd.DataFrame], Any], names: Names) -> np.ndarray:
        """The arrays that `function` gives for each batch of these columns, end to end."""
        return np.concatenate([np.asarray(function(batch)) for batch in self.batches(names)])

    def has(self, name: str, *values: object) -> np.ndarray:
        """Whether each row has one of these values in a column."""
        wanted = pa.array(values, None if values else pa.string())
        return np.concatenate([pc.is_in(batch[name], wanted).to_numpy() for batch in self.arrow_batches([name])])

    def counts(self, *names: str) -> pd.Series:
        """The number of rows with each set of values in these columns, sorted by the values."""
        of_batches = [batch.groupby(list(names)).size() for batch in self.batches(names)]
        return pd.concat(of_batches).groupby(level=list(names)).sum()

    def hashes(self, *names: str) -> np.ndarray:
        """A uint64 for each row's values in these columns. Of ten million, two collide once in 400,000 tables."""
        return self.compute(lambda batch: pd.util.hash_pandas_object(batch, index=False), names)

    def distinct(self, *names: str) -> "LazyTable":
        """The first row for each of `hashes`."""
        return self.filter(~pd.Index(self.hashes(*names)).duplicated())

    def filter(self, mask: np.ndarray | pd.Series) -> "LazyTable":
        return self if mask.all() else self.take(np.flatnonzero(mask))

    def head(self, most: int) -> "LazyTable":
        return self.take(np.arange(min(most, len(self))))

    def take(self, rows: np.ndarray) -> "LazyTable":
        columns = {
            name: column.take(rows) if isinstance(column, pa.ChunkedArray) else column
            for name, column in self._columns.items()
        }
        return LazyTable(columns, len(rows), self._file, rows if self._rows is None else self._rows[rows])

    def select(self, names: Iterable[str]) -> "LazyTable":
        return replace(self, _columns={name: self._columns[name] for name in names})

    def assign(self, **columns: Any) -> "LazyTable":
        """With these columns in memory. Each is an array, or one value for all rows."""
        return replace(self, _columns=self._columns | {name: _as_column(each) for name, each in columns.items()})


def _as_column(values: Any) -> pa.ChunkedArray | pa.Scalar:
    if np.isscalar(values):
        return pa.scalar(values, pa.large_string() if isinstance(values, str) else None)
    array = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values)
    return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])


class Spill:
    """Makes a table from batches. Beyond one batch it goes to a temporary file, which not even a kill leaves behind."""

    def __init__(self, schema: pa.Schema) -> None:
        self._schema = schema
        self._waiting = [schema.empty_table()]
        self._waiting_rows = 0
        self._file: IO[bytes] | None = None
        self._writer: pq.ParquetWriter | None = None
        self.rows = 0

    def add(self, batch: pa.Table | pd.DataFrame) -> None:
        """The batch's other columns are left out."""
        if isinstance(batch, pd.DataFrame):
            batch = pa.Table.from_pandas(batch, self._schema, preserve_index=False, nthreads=1)
        self._waiting.append(batch.select(self._schema.names).cast(self._schema))
        self._waiting_rows += len(batch)
        self.rows += len(batch)
        if self.rows > BATCH_ROWS and 2 * self._waiting_rows >= BATCH_ROWS:
            self._write()

    def finish(self) -> LazyTable:
        if self.rows <= BATCH_ROWS:
            return LazyTable.in_memory(pa.concat_tables(self._waiting))
        self._write()
        assert self._writer and self._file
        with _naming_temporary_folder():
            self._writer.close()
            self._file.flush()
        return LazyTable.on_disk(pq.ParquetFile(self._file), self._schema, f"A file in {tempfile.gettempdir()}")

    def _write(self) -> None:
        with _naming_temporary_folder():
            if self._writer is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115 (It lasts as long as the table.)
                self._writer = pq.ParquetWriter(self._file, self._schema, compression="lz4", write_statistics=False)
            if self._waiting_rows:
                self._writer.write_table(pa.concat_tables(self._waiting), BATCH_ROWS)
        self._waiting = []
        self._waiting_rows = 0


def spilled(batches: Iterable[pa.Table | pd.DataFrame], schema: pa.Schema) -> LazyTable:
    spill = Spill(schema)
    for batch in batches:
        spill.add(batch)
    return spill.finish()


Rows: TypeAlias = pd.DataFrame | LazyTable
"""Stages pass a `LazyTable`. Those of release 1, and users' programs, pass a DataFrame."""

SameRows = TypeVar("SameRows", pd.DataFrame, LazyTable)


def lazy(rows: Rows) -> LazyTable:
    if isinstance(rows, LazyTable):
        return rows
    return LazyTable.in_memory(pa.Table.from_pandas(rows, preserve_index=False, nthreads=1))


def like(given: SameRows, result: LazyTable) -> SameRows:
    """The result as a DataFrame, if the caller gave one."""
    return result if isinstance(given, LazyTable) else result.read()


def to_frame(table: pa.Table) -> pd.DataFrame:
    """A DataFrame whose lists stay in Arrow's form: a million captions as Python objects take far more memory."""
    return table.to_pandas(
        types_mapper=lambda kind: pd.ArrowDtype(kind) if pa.types.is_list(kind) else None,
        split_blocks=True,
        use_threads=False,
    )


def records_of(rows: pd.DataFrame, schema: pa.Schema) -> list[dict[str, Any]]:
    """Each row as a dict of plain values, with None for NaN."""
    return list(pa.Table.from_pandas(rows, schema, preserve_index=False).to_pylist())


def table_of(records: list[dict[str, Any]], schema: pa.Schema) -> pd.DataFrame:
    return to_frame(pa.Table.from_pylist(records, schema))
