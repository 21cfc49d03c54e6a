"""The pack file: items, then their index, then JSON metadata, then a footer. See docs/store.md."""

import json
import math
import os
import struct
import time
import uuid
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import BinaryIO, Self

import numpy as np

from pipeline_lib.errors import naming
from pipeline_lib.fileio import check_format, partial_path, publish

FORMAT_VERSION = 1
FULL_BYTES = 2**29
ENTRY = np.dtype([("key", "S32"), ("offset", "<u8"), ("size", "<u8"), ("crc", "<u4"), ("failed", "?")])
_ENTRY = struct.Struct("<32sQQI?")
_FOOTER = struct.Struct("<QQII8s")  # entries, metadata bytes, CRC-32 of index and metadata, version, magic
_MAGIC = b"REELPACK"


class DamagedPack(Exception):
    pass


def read_index(path: Path) -> tuple[np.ndarray, dict[str, object]]:
    """The entries and the metadata, without touching the items."""
    with path.open("rb") as file:
        return index_of(file, path)


def stated_items(path: Path) -> int:
    """How many items a pack's footer claims, unchecked."""
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _FOOTER.size))
        return int.from_bytes(file.read(8), "little")


def index_of(file: BinaryIO, name: object) -> tuple[np.ndarray, dict[str, object]]:
    body_size = file.seek(0, os.SEEK_END) - _FOOTER.size
    if body_size < 0:
        raise DamagedPack
    file.seek(body_size)
    entries, metadata_size, crc, version, magic = _FOOTER.unpack(file.read())
    if magic != _MAGIC:
        raise DamagedPack
    items_size = body_size - entries * ENTRY.itemsize - metadata_size
    file.seek(max(0, items_size))
    tail = file.read(body_size - items_size) if items_size >= 0 else None
    is_intact = tail is not None and zlib.crc32(tail) == crc
    if not is_intact:  # A later format has another checksum. With this one's, it is the number that is damaged.
        check_format(name, version, FORMAT_VERSION)
    if tail is None or not is_intact or version != FORMAT_VERSION:
        raise DamagedPack
    return _parsed(tail, entries, items_size)


def _parsed(tail: bytes, entries: int, items_size: int) -> tuple[np.ndarray, dict[str, object]]:
    """The entries and metadata, checked: a pulled pack may lie under a right checksum, and keys go into file names."""
    index = np.frombuffer(tail, ENTRY, entries)
    is_within = (index["offset"] <= items_size) & (index["size"] <= items_size - index["offset"])
    if index["key"].tobytes().translate(None, b"0123456789abcdef") or not is_within.all():
        raise DamagedPack
    try:
        return index, dict(json.loads(tail[index.nbytes :]))
    except (ValueError, TypeError, RecursionError) as error:
        raise DamagedPack from error


def read_item(path: Path, entry: np.void) -> bytes:
    with path.open("rb") as file:
        file.seek(int(entry["offset"]))
        payload = file.read(int(entry["size"]))
    if zlib.crc32(payload) != entry["crc"]:
        raise DamagedPack
    return payload


def write_index(file: BinaryIO, entries: np.ndarray, metadata: Mapping[str, object]) -> None:
    """End a pack whose items have been written."""
    text = json.dumps(dict(metadata)).encode()
    tail = entries.tobytes() + text
    file.write(tail)
    file.write(_FOOTER.pack(len(entries), len(text), zlib.crc32(tail), FORMAT_VERSION, _MAGIC))


def items_in(pack: BinaryIO, entries: np.ndarray) -> Iterator[tuple[str, bytes | None, bool]]:
    """Each entry's key, its item or None if that is damaged, and whether it is a failure."""
    for key, offset, size, crc, failed in _ENTRY.iter_unpack(entries.tobytes()):
        pack.seek(offset)
        payload = pack.read(size)
        yield key.decode(), payload if zlib.crc32(payload) == crc else None, failed


class PackWriter:
    """Closes a pack, and so makes its items visible, once it is large or old. It takes no lock."""

    def __init__(
        self, folder: Path, metadata: Mapping[str, object], max_bytes: int = FULL_BYTES, max_seconds: float = 30
    ) -> None:
        self._folder = folder
        self._metadata = dict(metadata)
        self._max_bytes = max_bytes
        self._max_seconds = max_seconds
        self._file: BinaryIO | None = None
        self._entries = bytearray()
        self._since = time.monotonic()

    def add(self, key: str, payload: bytes, *, failed: bool = False) -> None:
        """Append an item. With `failed`, the payload is the reason why the item cannot be made."""
        if self._file is None:
            self._file = partial_path(self._folder / "pack").open("wb")
        offset = self._file.tell()
        with naming(self._folder):
            self._file.write(payload)
        self._entries += _ENTRY.pack(key.encode(), offset, len(payload), zlib.crc32(payload), failed)
        if self._file.tell() >= self._max_bytes or time.monotonic() - self._since >= self._max_seconds:
            self.flush()

    def flush(self) -> None:
        file = self._file
        entries = self._entries
        self._file = None
        self._entries = bytearray()
        self._since = time.monotonic()
        if file is None:
            return
        try:
            with naming(self._folder), file:
                write_index(file, np.frombuffer(entries, ENTRY), self._metadata)
            publish(Path(file.name), self._folder / f"{uuid.uuid4().hex}.pack")
        finally:
            Path(file.name).unlink(missing_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.flush()  # After an error too: what was finished is good.


def copy_items(pack: Path, entries: np.ndarray, folder: Path) -> int:
    """Copy these entries' items into one new pack in `folder`. Returns how many were left out as damaged."""
    damaged = 0
    with (
        pack.open("rb") as file,
        PackWriter(folder, index_of(file, pack)[1], max_bytes=2**62, max_seconds=math.inf) as writer,
    ):
        for key, payload, failed in items_in(file, entries):
            if payload is None:
                damaged += 1
            else:
                writer.add(key, payload, failed=failed)
    return damaged
