"""A folder of packs, seen as one map from key to item."""

import errno
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from pipeline_lib.console import say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import PARTIAL_SUFFIX, remove
from pipeline_lib.store.index import Index, SavedIndexes
from pipeline_lib.store.keys import key_array, places_in
from pipeline_lib.store.pack import DamagedPack, PackWriter, items_in, read_index, read_item, stated_items

MANY_PACKS = 256  # From this many on, the index is kept in a file, and small packs are merged.
_MANY_ITEMS = 2**16  # From this many on, it is kept in a file too.
_ABANDONED_AFTER_S = 24 * 3600


class CacheMiss(ReelmillError):
    """An item is damaged or gone, and now counts as missing."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.what = what

    def __str__(self) -> str:
        return f"{self.what}. Run `dvc repro` to encode it again."


class PackStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def keys(self) -> list[str]:
        """The key of every item and failure held. One that was written twice appears twice."""
        return self._index.keys.astype(str).tolist()

    def lookup(self, keys: Iterable[str] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each key: is the item held, and is a failure to make it held instead."""
        index = self._index
        places, found = places_in(index.keys, key_array(keys))
        failed = index.entries["failed"][places] if len(index.keys) else found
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
        seen: set[str] = set()
        # Until no more appear: if pruning took one away meanwhile, it has written another before.
        while unseen := [each.name for each in self.in_disk_order() if each.name not in seen]:
            seen.update(unseen)
            for pack in map(self.folder.joinpath, unseen):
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

    def in_disk_order(self) -> list[os.DirEntry[str]]:
        """The packs by their inodes, in which order a file system reads and deletes many files the fastest."""
        with suppress(FileNotFoundError), os.scandir(self.folder) as listing:
            packs = (each for each in listing if each.name[0] != "." and each.name.endswith(".pack"))
            return sorted(packs, key=os.DirEntry.inode)
        return []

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

    def prepare_for_ranks(self) -> None:
        """Save the index if it is large, so that the processes that start next find it."""
        self.refresh()
        self.lookup([])

    def drop_saved_index(self) -> None:
        SavedIndexes(self.folder).drop()

    @cached_property
    def _index(self) -> Index:
        names = self._names()
        saved = SavedIndexes(self.folder)
        if len(names) < MANY_PACKS and not saved.has(names) and self._count_items(names) < _MANY_ITEMS:
            return self._read_packs()

        def build() -> tuple[Index, bool]:
            index = self._read_packs()
            # A damaged pack must be looked at again, as it may be restored.
            is_whole = index.packs.tolist() == [name for name in names if name.endswith(".pack")]
            return index, is_whole and self._names() == names

        return saved.get(names, build)

    def _count_items(self, names: list[str]) -> int:
        with suppress(FileNotFoundError):  # One was pruned just now.
            return sum(stated_items(self.folder / name) for name in names if name.endswith(".pack"))
        return 0

    def _names(self) -> list[str]:
        """Of the packs, and of the files that mark damage."""
        with suppress(FileNotFoundError):
            names = os.listdir(self.folder)  # noqa: PTH208
            return sorted(name for name in names if name[0] != "." and name.endswith((".pack", ".damaged")))
        return []

    def _read_packs(self) -> Index:
        by_pack = {}
        for pack, entries in self.packs():
            if entries is None:
                say(f"{pack} is damaged and is skipped, so its items count as missing. You can delete it.")
            else:
                by_pack[pack.name] = entries
        return Index.of(by_pack)


def mark_damage(pack: Path, entries: np.ndarray) -> int:
    """Read these items, and have each that is damaged count as missing. Returns how many were."""
    damaged = 0
    with pack.open("rb") as file:
        for key, payload, _ in items_in(file, entries):
            if payload is None:
                pack.with_suffix(f".{key}.damaged").touch()
                damaged += 1
    return damaged


def abandoned(folder: Path) -> Iterator[Path]:
    """The partial files that killed writers have left. A living writer touches its own far more often."""
    for path in folder.glob(f".*{PARTIAL_SUFFIX}"):
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_S:
                yield path
