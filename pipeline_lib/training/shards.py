"""Pieces through `torch.distributed.checkpoint`.

Each tensor is stored flat, so the pieces of any plugin on any number of ranks are runs of the same array, and
whatever was written can be read in any other layout.
"""

import hashlib
import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from pipeline_lib.hashing import file_sha256
from pipeline_lib.parallel.pieces import Piece, Pieces
from pipeline_lib.training.shard_index import INDEX, read_shard_index
from pipeline_lib.training.weights import Shapes

warnings.filterwarnings("ignore", "torch.distributed is disabled")  # which is what `no_dist` asks for


def write_shards(pieces: Pieces, folder: Path, group: Any) -> dict[str, str]:
    """Every rank of `group` calls this; without one, this process alone. Returns the hashes of this rank's files."""
    writer, files = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0), _HashingFiles()
    writer.fs = files
    try:
        dcp.save({}, storage_writer=writer, planner=_Saving(pieces), process_group=group, no_dist=group is None)
    except dcp.CheckpointException as error:
        raise _cause(error) from None
    if files.hashes.pop(f"{INDEX}.tmp", None):
        files.hashes[INDEX] = file_sha256(folder / INDEX)
    return files.hashes


class ShardReader:
    """Each rank reads what it needs by itself."""

    def __init__(self, folder: Path) -> None:
        self._reader = _Reader(folder)

    def part(self, prefix: str, shapes: Shapes) -> "ShardPart":
        inner = {key.removeprefix(prefix): tuple(shape) for key, shape in shapes.items() if key.startswith(prefix)}
        return ShardPart(self._reader, prefix, inner)


class ShardPart:
    """The tensors whose keys begin alike."""

    def __init__(self, reader: dcp.FileSystemReader, prefix: str, shapes: Shapes) -> None:
        self._reader, self._prefix, self.shapes = reader, prefix, shapes

    def fill(self, pieces: Pieces) -> None:
        wanted = {self._prefix + name: piece for name, piece in pieces.items() if len(piece.values)}
        try:
            dcp.load({}, storage_reader=self._reader, planner=_Loading(wanted), no_dist=True)
        except dcp.CheckpointException as error:
            raise _cause(error) from None


def _chunk(piece: Piece) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size([piece.start]), piece.values.size())


def _cause(error: dcp.CheckpointException) -> BaseException:
    """The first failed rank's own error, which all ranks learn of."""
    return next(iter(error.failures.values()))[0]


class _Saving(dcp.DefaultSavePlanner):
    def __init__(self, pieces: Pieces) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces = pieces

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for key, piece in self._pieces.items():
            data = TensorWriteData(_chunk(piece), TensorProperties(piece.values.dtype), torch.Size([piece.whole_size]))
            items.append(dcp.WriteItem(MetadataIndex(key, [piece.start]), WriteItemType.SHARD, tensor_data=data))
        self.plan = dcp.SavePlan(items)
        return self.plan

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        return self._pieces[write_item.index.fqn].values


class _Loading(dcp.DefaultLoadPlanner):
    def __init__(self, pieces: Pieces) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces = pieces

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        stored: dict[str, Any] = self.metadata.state_dict_metadata
        reads = [
            create_read_items_for_chunk_list(key, stored[key], [_chunk(each)]) for key, each in self._pieces.items()
        ]
        return dcp.LoadPlan([item for items in reads for item in items])

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._pieces[index.fqn].values


class _Reader(dcp.FileSystemReader):
    """Its own would unpickle the index with no care, and again for every load."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._index = read_shard_index(folder)

    def read_metadata(self, *arguments: Any, **options: Any) -> Metadata:
        return self._index


class _HashingFiles(FileSystem):
    """Hashes bytes on their way to the disk, and lets a full disk show as such: `torch.save` would hide it."""

    def __init__(self) -> None:
        self.hashes: dict[str, str] = {}

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Iterator[Any]:
        stream = _HashingFile(path, mode)
        try:
            with stream:
                yield stream
        except Exception as error:
            cause = stream.error or error
            if isinstance(cause, OSError):
                raise OSError(cause.errno, cause.strerror, str(Path(path).parents[1])) from None
            raise
        self.hashes[Path(path).name] = stream.sha256.hexdigest()


class _HashingFile(io.FileIO):
    def __init__(self, path: str | os.PathLike[str], mode: str) -> None:
        super().__init__(path, mode)
        self.sha256 = hashlib.sha256()
        self.error: OSError | None = None

    def write(self, content: Any) -> int:
        rest = memoryview(content).cast("B")
        self.sha256.update(rest)
        size = len(rest)
        try:
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
            raise
        return size
