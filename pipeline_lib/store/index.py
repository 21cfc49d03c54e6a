"""The sorted index of a folder of packs. A large one is kept in files, which processes map and do not load."""

import errno
import functools
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal, Self

import numpy as np

from pipeline_lib.console import warn
from pipeline_lib.errors import is_disk_full
from pipeline_lib.fileio import atomic, remove
from pipeline_lib.store.keys import key_order
from pipeline_lib.store.pack import ENTRY
from pipeline_lib.utils.hashing import digest

_DAMAGED = (FileNotFoundError, ValueError, EOFError)  # or missing


@dataclass(frozen=True)
class Index:
    packs: np.ndarray  # their file names
    keys: np.ndarray  # sorted; of equal keys, a good item comes before a failure
    entries: np.ndarray
    pack_numbers: np.ndarray

    @classmethod
    def of(cls, by_pack: dict[str, np.ndarray]) -> Self:
        """From each pack's entries. It empties the dict, to free their memory."""
        names = sorted(by_pack)
        numbers = np.repeat(np.arange(len(names), dtype=np.int32), [len(by_pack[name]) for name in names])
        entries = np.frombuffer(b"".join(by_pack[name].data for name in names), ENTRY)
        by_pack.clear()
        order = key_order(entries["key"], first=~entries["failed"])
        entries = entries.take(order)
        return cls(np.array(names, str), entries["key"].copy(), entries, numbers[order])


class SavedIndexes:
    """Packs never change, so an index is valid for as long as the folder lists the same names."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def has(self, names: list[str]) -> bool:
        return (self._folder / _name_for(names)).is_dir()

    def get(self, names: list[str], build: Callable[[], tuple[Index, bool]]) -> Index:
        """The index for these names. `build` makes it, and tells whether it may be saved: one process at a time."""
        from filelock import FileLock  # Slow to import, and most stores are small.

        shared = self._folder / _name_for(names)
        build = functools.cache(build)
        try:
            self._local.parent.mkdir(mode=0o700, exist_ok=True)
            self._local.mkdir(exist_ok=True)
            with FileLock(self._local / "lock"):
                return self._mapped(shared, build)
        except OSError as error:
            if not (is_disk_full(error) or error.errno in (errno.EROFS, errno.EACCES)):
                raise
            warn(
                f"{tempfile.gettempdir()} (TMPDIR) cannot take the index of {self._folder} ({error.strerror}), so each "
                "process holds its own in memory. Free some space there, or set TMPDIR to another folder."
            )
        with suppress(*_DAMAGED):
            return _load(shared, mmap_mode=None)
        return build()[0]

    def drop(self) -> None:
        _remove_indexes(self._folder)
        _remove_indexes(self._local)

    @property
    def _local(self) -> Path:
        """Processes map this machine's own copy. A mapped file that another NFS client deletes would crash them."""
        user = os.getuid() if hasattr(os, "getuid") else ""  # On Windows each user has a temporary folder.
        return Path(tempfile.gettempdir(), f"reelmill-indexes-{user}", digest(str(self._folder.resolve())))

    def _mapped(self, shared: Path, build: Callable[[], tuple[Index, bool]]) -> Index:
        """The processes of a machine share its pages, and touch only those of the keys that they look up."""
        local = self._local / shared.name
        with suppress(*_DAMAGED):
            return _load(local, mmap_mode="r")
        for older in self._local.glob(".*"):  # With what a killed process left.
            remove(older)
        with suppress(*_DAMAGED):
            with atomic(local) as partial:
                partial.mkdir()
                for file in shared.iterdir():
                    shutil.copyfile(file, partial / file.name)
            return _load(local, mmap_mode="r")
        index, may_be_saved = build()
        if not may_be_saved:
            return index
        with suppress(OSError):  # The store may be read-only or full.
            _remove_indexes(self._folder)
            _save(index, shared)
        _save(index, local)
        return _load(local, mmap_mode="r")


def _name_for(names: list[str]) -> str:
    return f".index-{digest(names)}"


def _remove_indexes(folder: Path) -> None:
    for each in folder.glob(".index-*"):
        remove(each)


def _load(folder: Path, mmap_mode: Literal["r"] | None) -> Index:
    return Index(*(np.asarray(np.load(folder / f"{each.name}.npy", mmap_mode)) for each in fields(Index)))


def _save(index: Index, folder: Path) -> None:
    """Through Python's own files, since NumPy's error for a full disk has no number."""
    with atomic(folder) as partial:
        partial.mkdir()
        for each in fields(index):
            array = getattr(index, each.name)
            with (partial / f"{each.name}.npy").open("wb") as file:
                np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
                file.write(array.data)
