"""Files that lie in the cells of a Parquet file, as in Hugging Face's datasets. One is named `column/row-name`.

Statistics could tell which cells are empty, but pyarrow aborts the process if those are damaged.
"""

import errno
import functools
import re
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline_lib.errors import UnreadableCell, first_line
from pipeline_lib.utils import input_limits
from pipeline_lib.utils.archives import known_signature
from pipeline_lib.utils.object_storage import RemoteFile, is_url

_MEMBER = re.compile(r"(.+)/(\d+)(?:-[^/]*)?", re.ASCII | re.DOTALL)
_EMPTY = "its row holds no bytes, and no path of a file that is there; fetch it, or remove its row"


def member_name(column: str, row: int, path: str) -> str:
    """The name of a cell's file. `path` is what the row calls it, if anything; only people read that part."""
    name = PurePosixPath(path.replace("\\", "/")).name
    if name:
        return f"{column}/{row:06}-{name}"
    return f"{column}/{row:06}"


def bytes_column(schema: pa.Schema, column: str) -> str | None:
    """Where a column's files are: in the column itself, or in its field `bytes`. None if it cannot hold files."""
    if schema.get_field_index(column) < 0:
        return None
    kind = schema.field(column).type
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        column = f"{column}.bytes"
        kind = kind.field("bytes").type
    return column if kind in (pa.binary(), pa.large_binary(), pa.binary_view()) else None


def embedded_size(path: str, member: str) -> int:
    """The bytes of a cell's file; 0 if it is empty or cannot be read. This reads the cell's row group."""
    try:
        return len(read_embedded(path, member))
    except UnreadableCell:
        return 0


def read_embedded(path: str, member: str) -> bytes:
    name = f"{path}/{member}"
    state = known_signature(path)
    content = None
    try:
        starts, sizes = _row_groups(path, state)
        found = _MEMBER.fullmatch(member)
        if found and int(found[2]) < starts[-1]:
            row = int(found[2])
            group = int(np.searchsorted(starts, row, "right")) - 1
            if sizes[group] > input_limits.ROW_GROUP_BYTES:
                limit = input_limits.ROW_GROUP_BYTES
                cause = f"its row group is over {limit:,} bytes; write the file with row_group_size=10"
                raise UnreadableCell(errno.EFBIG, cause, name)
            cells = _cells(path, state, found[1], group)
            content = None if cells is None else cells[row - int(starts[group])].as_py()
    except MemoryError:
        raise
    except (OSError, ValueError, IndexError, pa.ArrowException) as error:
        if getattr(error, "errno", None):
            raise
        cause = f"its Parquet file is damaged ({first_line(error)}); fetch it again"
        raise UnreadableCell(errno.EIO, cause, name) from error
    if content is None:
        raise UnreadableCell(errno.ENOENT, _EMPTY, name)
    return bytes(content)


@functools.lru_cache(maxsize=64)
def _row_groups(path: str, _signature: str) -> tuple[np.ndarray, list[int]]:
    """The first row of each row group, followed by the number of rows; and the bytes of each group."""
    metadata = pq.read_metadata(_readable(path))
    groups = [metadata.row_group(each) for each in range(metadata.num_row_groups)]
    return np.cumsum([0, *(each.num_rows for each in groups)]), [each.total_byte_size for each in groups]


@functools.lru_cache(maxsize=2)  # for a column of videos and one of images
def _cells(path: str, _signature: str, column: str, group: int) -> pa.ChunkedArray | None:
    with pq.ParquetFile(_readable(path)) as file:
        leaf = bytes_column(file.schema_arrow, column)
        return file.read_row_group(group, [leaf], use_threads=False).flatten().column(0) if leaf else None


def _readable(path: str) -> str | RemoteFile:
    """pyarrow would open a URL by itself, with other credentials and no retries."""
    return RemoteFile(path) if is_url(path) else path
