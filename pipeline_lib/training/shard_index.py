"""Read a checkpoint's `.metadata`. It is a pickle, perhaps a stranger's, so it may name only an index's classes."""

import pickle
import re
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo

from pipeline_lib.errors import ReelmillError, first_line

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
