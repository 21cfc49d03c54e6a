"""A folder of packs, seen as one map from key to item."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from pipeline_lib.console import say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import PARTIAL_SUFFIX
from pipeline_lib.store.pack import ENTRY, DamagedPack, PackWriter, read_index, read_item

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
    packs: list[Path]
    keys: np.ndarray  # sorted; of equal keys, a good item comes before a failure
    entries: np.ndarray
    pack_numbers: np.ndarray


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
        pack = index.packs[index.pack_numbers[place]]
        try:
            return read_item(pack, index.entries[place])
        except FileNotFoundError:  # Pruning moves what is in use to new packs.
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

    def writer(self, metadata: Mapping[str, object]) -> PackWriter:
        for path in abandoned(self.folder):
            path.unlink(missing_ok=True)
        return PackWriter(self.folder, metadata)

    def refresh(self) -> None:
        """See the packs that were closed since the index was read."""
        self.__dict__.pop("_index", None)

    @cached_property
    def _index(self) -> _Index:
        packs = []
        parts = []
        for pack, entries in self.packs():
            if entries is None:
                say(f"{pack} is damaged and is skipped, so its items count as missing. You can delete it.")
            else:
                packs.append(pack)
                parts.append(entries)
        entries = np.concatenate([np.empty(0, ENTRY), *parts])
        numbers = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        order = np.lexsort((entries["failed"], entries["key"]))
        return _Index(packs, entries["key"][order], entries[order], numbers[order])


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
