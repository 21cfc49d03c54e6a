"""Files that lie in the cells of a Parquet file, as in Hugging Face's datasets. One is named `column/row-name`."""

import functools
import re
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline_lib import limits
from pipeline_lib.errors import first_line
from pipeline_lib.hashing import signature

_MEMBER = re.compile(r"(.+)/(\d+)(?:-[^/]*)?", re.ASCII | re.DOTALL)


def member_name(column: str, row: int, path: str) -> str:
    """`path` is what the row calls its file, if anything. Only people read that part."""
    name = PurePosixPath(path.replace("\\", "/")).name
    return f"{column}/{row:06}" + f"-{name}" * bool(name)


def bytes_column(schema: pa.Schema, column: str) -> str | None:
    """The column itself, or its field `bytes`. None if it cannot hold files."""
    if schema.get_field_index(column) < 0:
        return None
    kind = schema.field(column).type
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        column, kind = f"{column}.bytes", kind.field("bytes").type
    return column if pa.types.is_binary(kind) or pa.types.is_large_binary(kind) else None


def rows_with_bytes(file: pq.ParquetFile, column: str) -> np.ndarray:
    """bool, for each row. Raises `ValueError` if a row group is too large to be read whole."""
    leaf = bytes_column(file.schema_arrow, column)
    if leaf is None:
        return np.zeros(file.metadata.num_rows, bool)
    place = [each.path for each in file.schema].index(leaf)
    filled = [np.zeros(0, bool)]
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        chunk = group.column(place)
        if chunk.total_uncompressed_size > limits.ROW_GROUP_BYTES:
            raise ValueError(
                f"a row group holds over {limits.ROW_GROUP_BYTES:,} bytes of files. Write it with row_group_size=10"
            )
        empty = chunk.statistics.null_count if chunk.is_stats_set else None
        if empty in (0, group.num_rows):  # So a scan that has nothing to do reads no file.
            filled.append(np.full(group.num_rows, empty == 0))
        else:
            filled.append(pc.is_valid(_cells(file, leaf, number)).to_numpy())
    return np.concatenate(filled)


def read_embedded(path: str, member: str) -> bytes:
    missing = FileNotFoundError(2, "No such cell in the Parquet file", f"{path}/{member}")
    if not (found := _MEMBER.fullmatch(member)):
        raise missing
    column, row, state = found[1], int(found[2]), signature(path)
    try:
        starts = _row_group_starts(path, state)
        group = int(np.searchsorted(starts, row, "right")) - 1
        cells = _row_group(path, state, column, group) if row < starts[-1] else None
    except MemoryError:
        raise
    except (OSError, pa.ArrowException) as error:
        if getattr(error, "errno", None):
            raise
        raise OSError(5, f"its Parquet file is damaged: {first_line(error)}", f"{path}/{member}") from error
    if cells is None or (content := cells[row - int(starts[group])].as_py()) is None:
        raise missing
    return bytes(content)


@functools.lru_cache(maxsize=64)
def _row_group_starts(path: str, _signature: str) -> np.ndarray:
    metadata = pq.read_metadata(path)
    return np.cumsum([0, *(metadata.row_group(each).num_rows for each in range(metadata.num_row_groups))])


@functools.lru_cache(maxsize=1)
def _row_group(path: str, _signature: str, column: str, group: int) -> pa.ChunkedArray | None:
    with pq.ParquetFile(path) as file:
        leaf = bytes_column(file.schema_arrow, column)
        return _cells(file, leaf, group) if leaf else None


def _cells(file: pq.ParquetFile, leaf: str, group: int) -> pa.ChunkedArray:
    return file.read_row_group(group, [leaf], use_threads=False).flatten().column(0)
