"""The sorted index of a folder of packs. A large one is kept in files, which processes map and do not load."""

import getpass
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np

from pipeline_lib.fileio import atomic, remove
from pipeline_lib.store.keys import key_order
from pipeline_lib.store.pack import ENTRY
from pipeline_lib.utils.hashing import digest

_UNUSABLE = (OSError, ValueError, EOFError)  # It is missing or damaged, or the store is read-only or full.


@dataclass(frozen=True)
class Index:
    packs: np.ndarray  # their file names
    keys: np.ndarray  # sorted; of equal keys, a good item comes before a failure
    entries: np.ndarray
    pack_numbers: np.ndarray

    @classmethod
    def of(cls, by_pack: dict[str, np.ndarray]) -> Self:
        """From each pack's entries. It empties the dict, to free their memory."""
        packs = np.array(list(by_pack), str)
        numbers = np.repeat(np.arange(len(packs), dtype=np.int32), [len(part) for part in by_pack.values()])
        entries = np.frombuffer(b"".join(part.data for part in by_pack.values()), ENTRY)
        by_pack.clear()
        order = key_order(entries["key"], first=~entries["failed"])
        entries = entries.take(order)
        return cls(packs, entries["key"].copy(), entries, numbers[order])


class SavedIndexes:
    """Packs never change, so an index is valid for as long as the folder lists the same names."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @property
    def _local(self) -> Path:
        """Processes map this machine's own copy. A mapped file that another NFS client deletes would crash them."""
        return Path(tempfile.gettempdir(), f"reelmill-indexes-{getpass.getuser()}", digest(str(self._folder.resolve())))

    def has(self, names: list[str]) -> bool:
        return self._path(names).is_dir()

    def get(self, names: list[str], build: Callable[[], tuple[Index, bool]]) -> Index:
        """The index for these names. `build` makes it, and tells whether it may be saved: one process at a time."""
        from filelock import FileLock  # Slow to import, and most stores are small.

        saved = self._path(names)
        index = None
        with suppress(*_UNUSABLE):
            self._local.parent.mkdir(mode=0o700, exist_ok=True)
            self._local.mkdir(exist_ok=True)
            with FileLock(self._local / "lock"):
                with suppress(*_UNUSABLE):
                    return self._mapped(saved)
                index, may_be_saved = build()
                if may_be_saved:
                    self.drop()
                    _save(index, saved)
                    return self._mapped(saved)
        return index or build()[0]

    def drop(self) -> None:
        for each in (*self._folder.glob(".index-*"), *self._local.glob(".index-*")):
            remove(each)

    def _path(self, names: list[str]) -> Path:
        return self._folder / f".index-{digest(names)}"

    def _mapped(self, saved: Path) -> Index:
        """The processes of a machine share its pages, and touch only those of the keys that they look up."""
        local = self._local / saved.name
        if not local.is_dir():
            for older in self._local.glob(".index-*"):
                remove(older)
            with atomic(local) as partial:
                shutil.copytree(saved, partial)
        return Index(*(np.asarray(np.load(local / f"{each.name}.npy", mmap_mode="r")) for each in fields(Index)))


def _save(index: Index, folder: Path) -> None:
    with atomic(folder) as partial:
        partial.mkdir()
        for each in fields(index):
            np.save(partial / f"{each.name}.npy", getattr(index, each.name))
