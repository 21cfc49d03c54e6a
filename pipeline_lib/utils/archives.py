"""Read footage in place, also where it is not one file on disk.

A file inside a tar or a Parquet file has the path of that, and its name within. A folder of frames has its own.
Any of them may be a URL.
"""

import functools
import hashlib
import io
import json
import os
import posixpath
import re
import stat
import statistics
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

from pipeline_lib.utils import object_storage
from pipeline_lib.utils.byte_range import ByteRange
from pipeline_lib.utils.hashing import digest, signature, stat_signature
from pipeline_lib.utils.object_storage import RemoteFile, as_path, is_url

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif")
SIDECAR_SUFFIXES = (".txt", ".caption", ".json")  # the first that is there counts
_CONTAINER = re.compile(r"\.(tar|parquet)(?=/)", re.IGNORECASE)
_SIDECAR_BYTES = 2**16  # A longer one is not cached when its tar is indexed.
_INDEXING_BYTES = 2**16  # One request then mostly has a clip's sidecars and the next header.
_MAX_STEPS = 4  # from one frame's number to the next; a few may have been dropped
_NUMBER = re.compile(r"(\d+)", re.ASCII)


@dataclass(frozen=True)
class Archive:
    members: dict[str, tuple[int, int]]  # name -> offset and size, of the regular files
    problem: str = ""  # why it could not be read to its end


def read_archive(path: str | Path) -> Archive:
    return _read_archive(str(path), known_signature(path))


def known_signature(path: str | Path) -> str:
    """Of a whole file. An object's is the one that this process saw last."""
    return object_storage.describe(path).signature if is_url(path) else signature(path)


@functools.lru_cache(maxsize=8)
def _read_archive(path: str, _signature: str) -> Archive:
    if not is_url(path):
        with Path(path).open("rb") as file:
            return _index_archive(file)
    members, problem = json.loads(object_storage.cached(path, "index", lambda: _index_remote_archive(path)))
    return Archive({name: tuple(place) for name, place in members.items()}, problem)


def _index_remote_archive(url: str) -> bytes:
    """Its index as JSON. The sidecars are cached on the way, as each would take a request of its own."""
    with object_storage.open_object(url, _INDEXING_BYTES) as file:

        def cache_sidecar(name: str, offset: int, size: int) -> None:
            if name.lower().endswith(SIDECAR_SUFFIXES) and size <= _SIDECAR_BYTES:
                file.seek(offset)
                object_storage.cached(url, object_storage.range_name(offset, size), lambda: file.read(size))

        archive = _index_archive(file, cache_sidecar)
    return json.dumps([archive.members, archive.problem]).encode()


def _index_archive(file: BinaryIO, on_member: Callable[[str, int, int], None] | None = None) -> Archive:
    members = {}
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                if member.isreg() and not member.issparse() and member.offset_data + member.size <= size:
                    members[posixpath.normpath(member.name).lstrip("/")] = member.offset_data, member.size
                    if on_member:
                        on_member(member.name, member.offset_data, member.size)
            # tarfile takes a damaged header for the end. A true end is a block of zeros.
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError
    except tarfile.TarError:
        if not members:
            return Archive({}, "it is not a plain tar; if it is compressed, decompress it")
        return Archive(members, f"it is cut short or damaged after file {len(members):,}; fetch it again")
    return Archive(members)


def split_member(path: str | Path) -> tuple[str, str]:
    """The file on disk, and the name within it: empty unless the path leads into a tar or a Parquet file."""
    path = str(path).replace(os.sep, "/")
    for match in _CONTAINER.finditer(path):
        archive = path[: match.end()]
        if as_path(archive).is_file() if is_url(path) else os.path.isfile(archive):  # noqa: PTH113
            return archive, path[match.end() + 1 :]
    return path, ""


def open_source(path: str | Path, buffering: int = -1) -> BinaryIO:
    """Open a source file for reading, on disk or within a tar or a Parquet file."""
    file, member = split_member(path)
    if not member and is_url(file):
        return _open_remote(file, file, 0, object_storage.describe(file).size)
    if not member:
        return open(file, "rb", buffering=buffering)  # noqa: PTH123
    if file.lower().endswith(".parquet"):
        from pipeline_lib.utils.parquet_cells import read_embedded  # Decoders need no Arrow otherwise.

        return io.BytesIO(read_embedded(file, member))
    if (place := read_archive(file).members.get(member)) is None:
        raise FileNotFoundError(2, "No such file in the tar", str(path))
    return _open_remote(file, member, *place) if is_url(file) else io.BufferedReader(_Slice(file, *place))


def _open_remote(url: str, name: str, offset: int, size: int) -> BinaryIO:
    raw = RemoteFile(url, offset, size, is_cached=name.lower().endswith(SIDECAR_SUFFIXES))
    return io.BufferedReader(raw, object_storage.BLOCK_BYTES)


def frame_files(folder: str | Path) -> list[Path]:
    """A folder's images, in the order of their numbers: 2 comes before 10."""

    def order(name: str) -> tuple[list[str | int], str]:
        return [int(part) if place % 2 else part for place, part in enumerate(_NUMBER.split(name))], name

    folder = as_path(folder)
    names = (each.name for each in folder.iterdir() if each.name[0] != "." and each.suffix.lower() in PICTURE_SUFFIXES)
    # A named pipe would never be read to its end.
    return [file for name in sorted(names, key=order) if (file := folder / name).is_file()]


def sequence_problem(names: list[str]) -> str:
    """Why images of these names are not the frames of one video. Empty if they are."""
    parts = [_NUMBER.split(name) for name in names]
    if odd := [name for name, each in zip(names, parts, strict=True) if each[::2] != parts[0][::2]]:
        return f"{names[0]} and {odd[0]} differ in more than a number"
    counters = [each for each in zip(*(each[1::2] for each in parts), strict=True) if len(set(each)) > 1]
    if len(counters) > 1:
        return "its pictures' names differ in more than one number"
    numbers = sorted(map(int, counters[0])) if counters else []
    steps = [after - before for before, after in pairwise(numbers)]
    if steps and max(steps) > _MAX_STEPS * max(1, statistics.median_low(steps)):
        return f"the pictures after number {numbers[steps.index(max(steps))]} are missing"
    return ""


def disk_files(path: str | Path) -> list[Path]:
    """The files on disk that hold a source file: itself, its tar or Parquet file, or its frames."""
    file = as_path(split_member(path)[0])
    return frame_files(file) if file.is_dir() else [file]


def disk_size(path: str | Path) -> int:
    return sum(each.stat().st_size for each in disk_files(path))


def source_signature(path: str | Path) -> str:
    """A text that changes when a source file does, wherever that is stored."""
    if is_url(path):
        return remote_signature(split_member(path)[0], afresh=True)
    found = os.stat(split_member(path)[0])  # noqa: PTH116
    if stat.S_ISDIR(found.st_mode):
        return digest("frames", [(os.fsencode(each.name).hex(), signature(each)) for each in frame_files(path)])
    return stat_signature(found)


def remote_signature(url: str, afresh: bool) -> str:
    """Of an object or a folder of frames. Unless `afresh`, a listing that was made already may answer."""
    found = object_storage.find(url)
    if found and found.is_folder:
        return digest("frames", [(each.name, object_storage.describe(each).signature) for each in frame_files(url)])
    return object_storage.describe(url, afresh).signature


def source_sha256(path: str | Path) -> str:
    if not split_member(path)[1] and as_path(path).is_dir():
        return hashlib.sha256(" ".join(["frames", *map(source_sha256, frame_files(path))]).encode()).hexdigest()
    file: Any
    with open_source(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class _Slice(ByteRange):
    def __init__(self, path: str, offset: int, size: int) -> None:
        self._file = io.FileIO(path)
        super().__init__(offset, size)

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._offset + self._position)
        read = self._file.readinto(memoryview(buffer)[: max(0, self._size - self._position)]) or 0
        self._position += read
        return read

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()
