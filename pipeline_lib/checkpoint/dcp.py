"""Save and load flat shards with `torch.distributed.checkpoint` (DCP).

Each tensor is stored flat, so the shards of any plugin on any number of ranks are slices of the same array, and
whatever was written can be read in any other layout. The index is a pickle, perhaps a stranger's, so it may name only
an index's classes.
"""

import hashlib
import io
import os
import pickle
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import FileSystem, _StorageInfo
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from pipeline_lib.checkpoint.shard import FlatShard, FlatShards, Shapes
from pipeline_lib.errors import ReelmillError, first_line
from pipeline_lib.utils.hashing import file_sha256

INDEX = ".metadata"
_SHARD_FILE = re.compile(r"__\d+_\d+\.distcp")
_RECORDS = (
    metadata.ChunkStorageMetadata,
    metadata.Metadata,
    metadata.MetadataIndex,
    metadata.StorageMeta,
    metadata.TensorProperties,
    metadata.TensorStorageMetadata,
    _StorageInfo,
)


def _sealed(function: Any) -> Any:
    """A pickle can set attributes on whatever it names, so it gets a stand-in of its own."""
    return lambda *arguments: function(*arguments)


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        for record in _RECORDS:
            if (module, name) == (record.__module__, record.__name__):
                return type(name, (record,), {})  # Likewise.
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return vars(torch)[name]
        if (module, name) == ("torch.serialization", "_get_layout"):
            return _sealed(torch.serialization._get_layout)
        if (module, name) == (metadata.__name__, "_MEM_FORMAT_ENCODING"):
            return _sealed(metadata._MEM_FORMAT_ENCODING)
        if (module, name) == ("builtins", "getattr"):  # Early releases of Python 3.11 pickle that enum by name.
            return lambda enum, member: metadata._MEM_FORMAT_ENCODING[member]
        if module.partition(".")[0] == "pathlib" and name in ("PosixPath", "WindowsPath"):
            return _sealed(PurePosixPath)  # where it was first written, which nothing reads
        raise pickle.UnpicklingError(f"it names {module}.{name}")


def read_shard_index(folder: Path) -> metadata.Metadata:
    with (folder / INDEX).open("rb") as file:
        try:
            index = _IndexUnpickler(file).load()
            places = {_plain(key): place for key, place in index.storage_data.items()}
            if not all(_SHARD_FILE.fullmatch(place.relative_path) for place in places.values()):
                raise ValueError("it names a file that is no shard")
            return metadata.Metadata(index.state_dict_metadata, storage_data=places)
        except Exception as error:  # A pickle can raise anything.
            raise ReelmillError(
                f"{folder / INDEX} is not a checkpoint's index: {first_line(error)}. Nothing in it was run. "
                "Delete that checkpoint, or fetch it again."
            ) from error


def _plain(key: metadata.MetadataIndex) -> metadata.MetadataIndex:
    """Keys are equal only if their classes are."""
    return metadata.MetadataIndex(key.fqn, key.offset, key.index)


def write_checkpoint_shards(shards: FlatShards, folder: Path, group: Any) -> dict[str, Any]:
    """Every rank of `group` calls this; without one, this process alone.

    Returns, on the first rank, the `files` and `shapes` of the checkpoint's description.
    """
    own = _write_shards(shards, folder, group), {key: shard.shape for key, shard in shards.items()}
    reports = [own]
    if group:
        is_first = torch.distributed.get_rank() == 0
        reports *= torch.distributed.get_world_size()
        torch.distributed.gather_object(own, reports if is_first else None, 0, group)
    return {
        "files": {name: each for hashes, _ in reports for name, each in hashes.items()},
        "shapes": {key: shape for _, shapes in reports for key, shape in shapes.items()},
    }


def broadcast_from_first(value: Any, group: Any) -> Any:
    """The first rank's `value`, on every rank of `group`. Without a group, this process's."""
    box = [value]
    if group:
        torch.distributed.broadcast_object_list(box, 0, group)
    return box[0]


def _expect_one_process() -> None:
    """DCP warns of `no_dist`, which is asked for here. A lasting filter, since checkpoints are written in a thread."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled")


def _write_shards(shards: FlatShards, folder: Path, group: Any) -> dict[str, str]:
    """Returns the hashes of this rank's files."""
    _expect_one_process()
    writer, files = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0), _HashingFiles()
    writer.fs = files
    try:
        dcp.save({}, storage_writer=writer, planner=_Saving(shards), process_group=group, no_dist=group is None)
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

    def fill(self, shards: FlatShards) -> None:
        _expect_one_process()
        wanted = {self._prefix + name: shard for name, shard in shards.items() if len(shard.values)}
        try:
            dcp.load({}, storage_reader=self._reader, planner=_Loading(wanted), no_dist=True)
        except dcp.CheckpointException as error:
            raise _cause(error) from None


def _chunk(shard: FlatShard) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size([shard.start]), shard.values.size())


def _cause(error: dcp.CheckpointException) -> BaseException:
    """The first failed rank's own error, which all ranks learn of."""
    return next(iter(error.failures.values()))[0]


class _Saving(dcp.DefaultSavePlanner):
    def __init__(self, shards: FlatShards) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces = shards

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for key, shard in self._pieces.items():
            data = TensorWriteData(_chunk(shard), TensorProperties(shard.values.dtype), torch.Size([shard.whole_size]))
            items.append(dcp.WriteItem(MetadataIndex(key, [shard.start]), WriteItemType.SHARD, tensor_data=data))
        self.plan = dcp.SavePlan(items)
        return self.plan

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        return self._pieces[write_item.index.fqn].values


class _Loading(dcp.DefaultLoadPlanner):
    def __init__(self, shards: FlatShards) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces = shards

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
