"""Read footage in place, also where it is not one file on disk.

A file inside a tar or a Parquet file has the path of that, and its name within. A folder of frames has its own.
"""

import functools
import hashlib
import io
import os
import posixpath
import re
import stat
import statistics
import tarfile
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

from pipeline_lib.utils.hashing import digest, file_sha256, signature, stat_signature

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif")
_CONTAINER = re.compile(r"\.(tar|parquet)(?=/)", re.IGNORECASE)
_MAX_STEPS = 4  # from one frame's number to the next; a few may have been dropped
_NUMBER = re.compile(r"(\d+)", re.ASCII)


@dataclass(frozen=True)
class Archive:
    members: dict[str, tuple[int, int]]  # name -> offset and size, of the regular files
    problem: str = ""  # why it could not be read to its end


def read_archive(path: str | Path) -> Archive:
    return _read_archive(str(path), signature(path))


@functools.lru_cache(maxsize=8)
def _read_archive(path: str, _signature: str) -> Archive:
    members = {}
    size = os.stat(path).st_size  # noqa: PTH116
    try:
        with tarfile.open(path, "r:") as archive:
            for member in archive:
                if member.isreg() and not member.issparse() and member.offset_data + member.size <= size:
                    members[posixpath.normpath(member.name).lstrip("/")] = member.offset_data, member.size
            # tarfile takes a damaged header for the end. A true end is a block of zeros.
            with Path(path).open("rb") as file:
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
        if os.path.isfile(archive := path[: match.end()]):  # noqa: PTH113
            return archive, path[match.end() + 1 :]
    return path, ""


def open_source(path: str | Path, buffering: int = -1) -> BinaryIO:
    """Open a source file for reading, on disk or within a tar or a Parquet file."""
    file, member = split_member(path)
    if not member:
        return open(file, "rb", buffering=buffering)  # noqa: PTH123
    if file.lower().endswith(".parquet"):
        from pipeline_lib.utils.parquet_cells import read_embedded  # Decoders need no Arrow otherwise.

        return io.BytesIO(read_embedded(file, member))
    if (place := read_archive(file).members.get(member)) is None:
        raise FileNotFoundError(2, "No such file in the tar", str(path))
    return io.BufferedReader(_Slice(file, *place))


def frame_files(folder: str | Path) -> list[Path]:
    """A folder's images, in the order of their numbers: 2 comes before 10."""

    def order(name: str) -> tuple[list[str | int], str]:
        return [int(part) if place % 2 else part for place, part in enumerate(_NUMBER.split(name))], name

    names = (name for name in os.listdir(folder) if name[0] != "." and name.lower().endswith(PICTURE_SUFFIXES))  # noqa: PTH208
    # A named pipe would never be read to its end.
    return [file for name in sorted(names, key=order) if (file := Path(folder, name)).is_file()]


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
    file = Path(split_member(path)[0])
    return frame_files(file) if file.is_dir() else [file]


def disk_size(path: str | Path) -> int:
    return sum(each.stat().st_size for each in disk_files(path))


def source_signature(path: str | Path) -> str:
    """A text that changes when a source file does, wherever that is stored."""
    found = os.stat(split_member(path)[0])  # noqa: PTH116
    if stat.S_ISDIR(found.st_mode):
        return digest("frames", [(os.fsencode(each.name).hex(), signature(each)) for each in frame_files(path)])
    return stat_signature(found)


def source_sha256(path: str | Path) -> str:
    if Path(path).is_dir():
        return hashlib.sha256(" ".join(["frames", *map(file_sha256, frame_files(path))]).encode()).hexdigest()
    file: Any
    with open_source(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class _Slice(io.RawIOBase):
    def __init__(self, path: str, offset: int, size: int) -> None:
        self._file = io.FileIO(path)
        self._offset = offset
        self._size = size
        self._position = 0

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._offset + self._position)
        read = self._file.readinto(memoryview(buffer)[: max(0, self._size - self._position)]) or 0
        self._position += read
        return read

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()
