"""A folder of packs, seen as one map from key to item."""

import errno
import getpass
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from pipeline_lib.console import say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import PARTIAL_SUFFIX, atomic, remove
from pipeline_lib.store.pack import ENTRY, DamagedPack, PackWriter, read_index, read_item
from pipeline_lib.utils.hashing import digest

MANY_PACKS = 256  # From this many on, the index is kept in a file, and small packs are merged.
_ABANDONED_AFTER_S = 24 * 3600


class CacheMiss(ReelmillError):
    """An item is damaged or gone, and now counts as missing."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.what = what

    def __str__(self) -> str:
        return f"{self.what}. Run `dvc repro` to encode it again."


@dataclass(frozen=True)
class _Index:
    packs: np.ndarray  # their file names
    keys: np.ndarray  # sorted; of equal keys, a good item comes before a failure
    entries: np.ndarray
    pack_numbers: np.ndarray

    @classmethod
    def mapped(cls, folder: Path) -> Self:
        """The processes of a machine share its pages, and touch only those of the keys that they look up."""
        return cls(*(np.load(folder / f"{each.name}.npy", mmap_mode="r") for each in fields(cls)))

    def save(self, folder: Path) -> None:
        with atomic(folder) as partial:
            partial.mkdir()
            for each in fields(self):
                np.save(partial / f"{each.name}.npy", getattr(self, each.name))


class PackStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def keys(self) -> list[str]:
        """The key of every item and failure held. One that was written twice appears twice."""
        return self._index.keys.astype(str).tolist()

    def lookup(self, keys: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """For each key: is the item held, and is a failure to make it held instead."""
        index = self._index
        wanted = np.array(keys, ENTRY["key"])
        if not len(index.keys):
            return np.zeros(len(wanted), bool), np.zeros(len(wanted), bool)
        places = np.searchsorted(index.keys, wanted).clip(max=len(index.keys) - 1)
        found = index.keys[places] == wanted
        failed = index.entries["failed"][places]
        return found & ~failed, found & failed

    def read(self, key: str) -> bytes:
        """The item, or the reason of a failure. A damaged item is marked so that it is made again."""
        index = self._index
        place = int(np.searchsorted(index.keys, key.encode()))
        if place == len(index.keys) or index.keys[place] != key.encode():
            if any(self.folder.glob(f"*.{key}.damaged")):  # Another process came upon it first.
                raise CacheMiss(f"Item {key} in {self.folder} is damaged")
            raise CacheMiss(f"{self.folder} lacks item {key}")
        pack = self.folder / str(index.packs[index.pack_numbers[place]])
        try:
            return read_item(pack, index.entries[place])
        except OSError as error:  # Pruning and merging move items to new packs.
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
            self.refresh()
            return self.read(key)
        except DamagedPack:
            # Damage seldom comes alone, and each find would interrupt a run.
            mark_damage(pack, index.entries[index.pack_numbers == index.pack_numbers[place]])
            raise CacheMiss(f"Item {key} in {pack} is damaged") from None

    def packs(self) -> Iterator[tuple[Path, np.ndarray | None]]:
        """Each pack with its entries that are not known to be damaged, or with None if its index is damaged."""
        damaged: dict[str, list[bytes]] = {}
        for marker in self.folder.glob("*.*.damaged"):
            name, key = marker.name.split(".")[:2]
            damaged.setdefault(name, []).append(key.encode())
        seen: set[Path] = set()
        # Until no more appear: if pruning took one away meanwhile, it has written another before.
        while unseen := sorted(set(self.folder.glob("[!.]*.pack")) - seen):
            seen.update(unseen)
            for pack in unseen:
                try:
                    entries, _ = read_index(pack)
                except DamagedPack:
                    yield pack, None
                except FileNotFoundError:
                    continue
                else:
                    if pack.stem in damaged:
                        entries = entries[~np.isin(entries["key"], damaged[pack.stem])]
                    yield pack, entries

    def marked_packs(self) -> set[str]:
        """The stems of the packs in which damage has been marked."""
        return {marker.name.partition(".")[0] for marker in self.folder.glob("*.*.damaged")}

    def writer(self, metadata: Mapping[str, object]) -> PackWriter:
        for path in abandoned(self.folder):
            remove(path)
        return PackWriter(self.folder, metadata)

    def refresh(self) -> None:
        """See the packs that were closed since the index was read."""
        self.__dict__.pop("_index", None)

    @cached_property
    def _index(self) -> _Index:
        """Packs never change, so an index is valid for as long as the folder lists the same names."""
        names = self._names()
        if len(names) < MANY_PACKS:
            return self._read_packs()
        saved = self.folder / f".index-{digest(names)}"
        with suppress(OSError, ValueError, EOFError):
            return self._mapped(saved)
        index = self._read_packs()
        # A damaged pack must be looked at again, as it may be restored. The store may be read-only or full.
        if index.packs.tolist() == [name for name in names if name.endswith(".pack")] and self._names() == names:
            with suppress(OSError, ValueError, EOFError):
                self.drop_saved_index()
                index.save(saved)
                return self._mapped(saved)
        return index

    def drop_saved_index(self) -> None:
        for each in (*self.folder.glob(".index-*"), *self._local_folder.glob(".index-*")):
            remove(each)

    def _mapped(self, saved: Path) -> _Index:
        """From this machine's own copy. A mapped file that another NFS client deletes would crash the process."""
        from filelock import FileLock  # Slow to import, and most stores have few packs.

        local = self._local_folder / saved.name
        self._local_folder.parent.mkdir(mode=0o700, exist_ok=True)
        self._local_folder.mkdir(exist_ok=True)
        with FileLock(self._local_folder / "lock"):
            if not local.is_dir():
                for older in self._local_folder.glob(".index-*"):
                    remove(older)
                with atomic(local) as partial:
                    shutil.copytree(saved, partial)
            return _Index.mapped(local)

    @property
    def _local_folder(self) -> Path:
        return Path(tempfile.gettempdir(), f"reelmill-indexes-{getpass.getuser()}", digest(str(self.folder.resolve())))

    def _names(self) -> list[str]:
        """Of the packs, and of the files that mark damage."""
        with suppress(FileNotFoundError):
            names = os.listdir(self.folder)  # noqa: PTH208
            return sorted(name for name in names if name[0] != "." and name.endswith((".pack", ".damaged")))
        return []

    def _read_packs(self) -> _Index:
        packs = []
        parts = []
        for pack, entries in self.packs():
            if entries is None:
                say(f"{pack} is damaged and is skipped, so its items count as missing. You can delete it.")
            else:
                packs.append(pack.name)
                parts.append(entries)
        entries = np.concatenate([np.empty(0, ENTRY), *parts])
        numbers = np.repeat(np.arange(len(parts), dtype=np.int32), [len(part) for part in parts])
        order = np.lexsort((entries["failed"], entries["key"]))
        return _Index(np.array(packs, str), entries["key"][order], entries[order], numbers[order])


def mark_damage(pack: Path, entries: np.ndarray) -> int:
    """Read these items, and have each that is damaged count as missing. Returns how many were."""
    damaged = 0
    for entry in entries:
        try:
            read_item(pack, entry)
        except DamagedPack:
            pack.with_suffix(f".{entry['key'].decode()}.damaged").touch()
            damaged += 1
    return damaged


def abandoned(folder: Path) -> Iterator[Path]:
    """The partial files that killed writers have left. A living writer touches its own far more often."""
    for path in folder.glob(f".*{PARTIAL_SUFFIX}"):
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_S:
                yield path
